"""Statistics over split dimensions, for the local forms that exchange them.

Each function takes dimensions of a value, and keeps them with size 1. Dimension `i` is factor `i`
unless `labels` names the factors that those dimensions are made of.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np
import onnx_ir as ir

from shardwright.ops.factors import Label
from shardwright.ops.local import Local
from shardwright.sharding import sizes as sz
from shardwright.sharding.mesh import places


def is_float(value: ir.Value | None) -> bool:
    """Whether a value is known to hold floating-point numbers."""
    return value is not None and value.dtype is not None and value.dtype.is_floating_point()


def widened(local: Local, x: ir.Value) -> ir.Value:
    """Half-precision numbers as float32, in which statistics are taken."""
    narrow = x.dtype in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
    return local.op.Cast(x, to=ir.DataType.FLOAT) if narrow else x


def as_result(local: Local, x: ir.Value, index: int = 0) -> ir.Value:
    """A value in the type of one of the node's results."""
    dtype = local.node.outputs[index].dtype
    return x if dtype in (None, x.dtype) else local.op.Cast(x, to=dtype)


def weighted_by_share(local: Local, partial: ir.Value, labels: Collection[Label]) -> ir.Value:
    """The mean of this device's share, scaled so that the devices' sum is the mean of all."""
    if not (split := [label for label in labels if local.layout(label)]):
        return partial
    op = local.op
    # The mean of no elements is 0 in onnxruntime, which 0 / 0 would make NaN.
    count = sz.maximum(sz.product(map(local.rule.size, split)), 1)
    counts = sz.product(map(local.length, split)), count
    share, whole = (op.Cast(local.device.size(n), to=ir.DataType.DOUBLE) for n in counts)
    return op.Mul(partial, op.Cast(op.Div(share, whole), to=partial.dtype))


def total(local: Local, x: ir.Value, axes: Sequence[int]) -> ir.Value:
    """The sum."""
    return local.combine(local.op.ReduceSum(x, axes=list(axes)), axes, "sum")


def mean(
    local: Local, x: ir.Value, axes: Sequence[int], labels: Collection[Label] | None = None
) -> ir.Value:
    """The mean."""
    labels = axes if labels is None else labels
    own = local.op.ReduceMean(x, axes=list(axes))
    return local.combine(weighted_by_share(local, own, labels), labels, "sum")


def moments(
    local: Local, x: ir.Value, axes: Sequence[int], labels: Collection[Label] | None = None
) -> tuple[ir.Value, ir.Value, ir.Value]:
    """The mean, the deviations from it, and the variance; in two passes, so nothing cancels."""
    centre = mean(local, x, axes, labels)
    deviation = local.op.Sub(x, centre)
    return centre, deviation, mean(local, local.op.Mul(deviation, deviation), axes, labels)


def peak(local: Local, x: ir.Value, axes: Sequence[int]) -> ir.Value:
    """The maximum, made finite: what to subtract before an Exp."""
    op = local.op
    assert x.dtype is not None
    most = op.constant(np.finfo(x.dtype.numpy()).max, dtype=x.dtype)
    highest = local.combine(op.ReduceMax(x, axes=list(axes)), axes, "max")
    return op.Max(op.Min(highest, most), op.Neg(most))


def side_by_side(local: Local, x: ir.Value, along: int) -> ir.Value:
    """What the devices that share factor `along` have, joined along that dimension."""
    op, axes = local.op, local.axes([along])
    count = len(places(axes))
    each = op.Split(local.device.all_gather(x, axes), axis=0, split=[1] * count, outputs=count)
    return op.Squeeze(op.Concat(*each, axis=along + 1), axes=[0])
