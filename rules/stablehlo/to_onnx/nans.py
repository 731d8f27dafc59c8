"""Giving maxima and minima StableHLO's NaN and infinities, which onnxruntime's kernels lose.

These rules run last, since most such nodes are gone once a softmax is recognized.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from shardwright.graph.builder import Builder
from shardwright.graph.nodes import producer, setting
from shardwright.rewriting.rule import rule
from shardwright.rules.stablehlo.to_onnx.emitter import BOOL, F32, U8, is_float, operands


@rule("ReduceMax", "ReduceMin", once=True)
def keep_nan_in_reduction(node: ir.Node, op: Builder) -> ir.Value | None:
    """The extreme of numbers among which is a NaN is NaN."""
    x, axes = operands(node)
    if not is_float(x):
        return None
    nans = op.ReduceMax(op.Cast(op.IsNaN(x), to=int(U8)), axes, keepdims=setting(node, "keepdims"))
    return op.Where(op.Cast(nans, to=int(BOOL)), np.nan, op.copy(node).outputs[0])


@rule("MaxPool", once=True)
def keep_nan_in_pool(node: ir.Node, op: Builder) -> ir.Value | None:
    """A window with a NaN gives NaN, and a window of -inf gives -inf.

    The ops are those that onnxruntime runs in its blocked layout for convolutions.
    """
    (x,) = operands(node)
    if x.dtype != F32:
        return None
    settings = {name: setting(node, name) for name in node.attributes}
    if set(settings["dilations"]) == {1}:
        del settings["dilations"]
        moved = producer(x, "Transpose")
        if producer(operands(moved)[0] if moved else x, "Relu"):
            one_or_nan = op.HardSigmoid(op.AveragePool(x, **settings), alpha=1.0, beta=1.0)
            return op.Mul(op.copy(node).outputs[0], one_or_nan)
    # 0 for -inf, NaN for NaN and otherwise 1. MaxPool gives the least finite number for -inf.
    marks = op.HardSigmoid(x, alpha=0.5, beta=float(F32.max))
    return op.Div(
        op.copy(node).outputs[0], op.Ceil(op.AveragePool(marks, count_include_pad=1, **settings))
    )


RULES = (keep_nan_in_reduction, keep_nan_in_pool)
