"""Converts the ONNX standard's node tests, with shardwright and with onnx's version converter.

python -m tests.rules.opsets.standard_cases 13 17
"""

import sys
import warnings
from collections import Counter
from functools import cache

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases
from onnx.reference import ReferenceEvaluator

import shardwright as sw
from shardwright.api.models import load_with_shapes
from shardwright.formats.onnx_writer import to_proto
from shardwright.graph.nodes import RANDOM_OPS
from shardwright.rules.opsets import convert_opset
from tests.support import reference


@cache
def cases():
    """The cases that use the standard domain."""
    with warnings.catch_warnings(action="ignore"):
        found = collect_testcases(None)
    return [case for case in found if any(not o.domain for o in case.model.opset_import)]


def _plain(value):
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return None if value is None else np.asarray(value)


def _agree(got, want, case):
    if isinstance(want, list):
        return len(got) == len(want) and all(map(_agree, got, want, [case] * len(want)))
    if want is None or got is None:
        return want is got
    got = np.asarray(got)
    if got.shape != want.shape or want.dtype.kind in "OSUiub":
        return got.shape == want.shape and bool((got == want).all())
    return got.dtype == want.dtype and np.allclose(
        got.astype(np.float64), want.astype(np.float64), case.rtol, case.atol, equal_nan=True
    )


def _evaluate(model, feeds):
    with warnings.catch_warnings(action="ignore"):
        return ReferenceEvaluator(model).run(None, feeds)


def _outcome(run, model, case):
    inputs, expected = map(_plain, map(list, case.data_sets[0]))
    try:
        outputs = run(model, dict(zip([v.name for v in model.graph.input], inputs, strict=True)))
    except Exception:
        return "unloadable"
    return "right" if _agree(list(outputs), expected, case) else "wrong"


def _is_well_formed(model):
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return False
    return True


def ours(model, target):
    """The model at that opset, or None if it is refused."""
    try:
        converted = load_with_shapes(model)
        convert_opset(converted, target)
        return to_proto(converted)
    except sw.ShardwrightError:
        return None


def theirs(model, target):
    """The same, by `onnx.version_converter`."""
    try:
        return onnx.version_converter.convert_version(model, target)
    except Exception:
        return None


def judge(case, target, convert):
    """`right`, `refused`, `wrong`, `unloadable`, or `unjudged` if nothing runs even the original.

    onnxruntime judges every case that it gets right unconverted, and onnx.reference the others.
    """
    if (converted := convert(case.model, target)) is None:
        return "refused"
    if not _is_well_formed(converted) and _is_well_formed(case.model):
        return "unloadable"
    if any(node.op_type in RANDOM_OPS for node in case.model.graph.node):
        return "unjudged"  # Its draws are the expected ones only by chance.
    outcome = _outcome(reference, converted, case)
    if outcome == "right" or _outcome(reference, case.model, case) == "right":
        return outcome
    if _outcome(_evaluate, case.model, case) == "right":
        return _outcome(_evaluate, converted, case)
    return "unjudged"


if __name__ == "__main__":
    for target in map(int, sys.argv[1:]):
        for convert in ours, theirs:
            outcomes = {case.name: judge(case, target, convert) for case in cases()}
            print(target, convert.__name__, dict(Counter(outcomes.values())), flush=True)
            if convert is ours:
                print({k: v for k, v in outcomes.items() if v in ("wrong", "unloadable")})
