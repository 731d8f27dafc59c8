"""Ops that reduce some dimensions away, or accumulate along one."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from shardwright.graph.nodes import setting
from shardwright.graph.values import ranked
from shardwright.ops.elementwise import same_shape
from shardwright.ops.factors import Entry, FactorRule, signature
from shardwright.ops.local import Local
from shardwright.ops.registry import factors, local_form
from shardwright.ops.statistics import as_result, is_float, peak, total, weighted_by_share, widened
from shardwright.sharding.mesh import places
from shardwright.sharding.tensor import Combiner

_COMBINERS: dict[str, Combiner] = {
    "ReduceSum": "sum",
    "ReduceMean": "sum",
    "ReduceL1": "sum",
    "ReduceSumSquare": "sum",
    "ReduceMax": "max",
    "ReduceMin": "min",
    "ReduceProd": "product",
    "GlobalAveragePool": "sum",
    "GlobalMaxPool": "max",
}
_MEANS = ("ReduceMean", "GlobalAveragePool")
_OF_A_SUM = ("ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "GlobalLpPool")
"""Functions of a sum, which must be complete before they are applied."""


def reduced_axes(node: ir.Node) -> list[int]:
    """The dimensions that a Reduce op or a global pooling removes."""
    rank = len(ranked(node.inputs[0]))
    if node.op_type.startswith("Global"):
        return list(range(2, rank))
    if axes := setting(node, "axes"):
        return sorted({index % rank for index in axes})
    return [] if setting(node, "noop_with_empty_axes", 0) else list(range(rank))


def remaining(node: ir.Node, axes: Sequence[int]) -> list[Entry]:
    """The factors of the result, when these dimensions of the first operand are reduced."""
    kept: list[Entry] = [None if i in axes else i for i in range(len(ranked(node.inputs[0])))]
    return kept if setting(node, "keepdims", 1) else [entry for entry in kept if entry is not None]


@factors(*_COMBINERS, *_OF_A_SUM)
def reduce(node: ir.Node) -> FactorRule:
    axes, kind = reduced_axes(node), node.op_type
    operands, results = [range(len(ranked(node.inputs[0])))], [remaining(node, axes)]
    if kind in _MEANS + _OF_A_SUM and not is_float(node.outputs[0]):
        return signature(node, operands, results)  # Each device would round its part.
    if kind in _OF_A_SUM:
        return signature(node, operands, results, exchanged=axes)
    linear = [(0,)] if kind in ("ReduceSum", *_MEANS) else []
    combiner = _COMBINERS[kind]
    return signature(node, operands, results, reduced=axes, combiner=combiner, linear=linear)


@local_form(*_MEANS)
def mean_weighted_by_its_share(local: Local) -> ir.Value:
    return weighted_by_share(local, local.copy()[0], reduced_axes(local.node))


@local_form(*_OF_A_SUM)
def function_of_the_global_sum(local: Local) -> ir.Value | Sequence[ir.Value]:
    node, op = local.node, local.op
    if not local.axes(axes := reduced_axes(node)):
        return local.copy()
    x = widened(local, local.input(0))
    if node.op_type == "ReduceL2":
        result = op.Sqrt(total(local, op.Mul(x, x), axes))
    elif node.op_type == "ReduceLogSum":
        result = op.Log(total(local, x, axes))
    elif node.op_type == "ReduceLogSumExp":
        shift = peak(local, x, axes)
        result = op.Add(op.Log(total(local, op.Exp(op.Sub(x, shift)), axes)), shift)
    else:
        power = float(setting(node, "p", 2))
        result = op.Pow(total(local, op.Pow(op.Abs(x), power), axes), 1 / power)
    return as_result(
        local, result if setting(node, "keepdims", 1) else op.Squeeze(result, axes=axes)
    )


@factors("CumSum", "CumProd")
def cumulative(node: ir.Node) -> FactorRule:
    along = [_scanned_axis(node)]
    return same_shape(node, exchanged=along, contiguous=along)


def _scanned_axis(node: ir.Node) -> int:
    return int(np.ravel(setting(node, "axis"))[0]) % len(ranked(node.inputs[0]))


@local_form("CumSum", "CumProd")
def continue_from_earlier_shares(local: Local) -> ir.Value | Sequence[ir.Value]:
    along, op = _scanned_axis(local.node), local.op
    if not (layout := local.layout(along)):
        return local.copy()
    sums = local.node.op_type == "CumSum"
    fold, join = (op.ReduceSum, op.Add) if sums else (op.ReduceProd, op.Mul)
    x = widened(local, local.input(0))
    own = local.counted_once(fold(x, axes=[along]), [along], "sum" if sums else "product")
    starts = local.device.sizes([layout.offset(place) for place in places(sorted(layout.axes))])
    precedes = op.Greater if setting(local.node, "reverse", 0) else op.Less
    earlier = precedes(starts, local.device.offset(layout))
    totals = op.Compress(local.device.all_gather(own, layout.axes), earlier, axis=0)
    assert own.dtype is not None
    neutral = op.Unsqueeze(local.device.full(op.Shape(own), int(not sums), own.dtype), axes=[0])
    carried = fold(op.Concat(neutral, totals, axis=0), axes=[0], keepdims=0)
    return as_result(local, join(local.copy([x, local.input(1)])[0], carried))
