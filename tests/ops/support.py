"""Splitting one dimension of a small model, at fixed sizes and at sizes that each call chooses."""

import re

from tests.splitting import assert_same_when_split
from tests.support import parse


def split(text, spec, devices=2, opset=20, *, sizes=({},), tolerance=1e-5, **weights):
    """Split the input `x` so over the axis `d`, and compare with the unsplit model."""
    model, shard = parse(text, opset, **weights), spec if isinstance(spec, dict) else {"x": spec}
    mesh = devices if isinstance(devices, dict) else {"d": devices}
    return assert_same_when_split(model, sizes=sizes, tolerance=tolerance, mesh=mesh, shard=shard)


def split_both_ways(text, spec, devices, lengths, opset=20, **options):
    """Split with `N` symbolic and run at every length; then with it fixed at the last one."""
    symbolic = split(text, spec, devices, opset, sizes=[{"N": n} for n in lengths], **options)
    return symbolic, split(
        re.sub(r"\bN\b", str(lengths[-1]), text), spec, devices, opset, **options
    )
