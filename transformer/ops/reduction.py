"""Ops that reduce some dimensions away."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from shardwright.graph.nodes import setting
from shardwright.graph.values import ranked
from shardwright.ops.factors import Entry, FactorRule, signature
from shardwright.ops.local import Local
from shardwright.ops.registry import factors, local_form
from shardwright.sharding import sizes as sz
from shardwright.sharding.tensor import Combiner

_COMBINERS: dict[str, Combiner] = {
    "ReduceSum": "sum",
    "ReduceMean": "sum",
    "ReduceL1": "sum",
    "ReduceSumSquare": "sum",
    "ReduceMax": "max",
    "ReduceMin": "min",
    "ReduceProd": "product",
}


def reduced_axes(node: ir.Node) -> list[int]:
    """The dimensions that a Reduce op removes."""
    rank = len(ranked(node.inputs[0]))
    if axes := setting(node, "axes"):
        return sorted({index % rank for index in axes})
    return [] if setting(node, "noop_with_empty_axes", 0) else list(range(rank))


def remaining(node: ir.Node, axes: Sequence[int]) -> list[Entry]:
    """The factors of the result, when these dimensions of the first operand are reduced."""
    kept: list[Entry] = [None if i in axes else i for i in range(len(ranked(node.inputs[0])))]
    return kept if setting(node, "keepdims", 1) else [entry for entry in kept if entry is not None]


@factors(*_COMBINERS, "ReduceL2", "ReduceLogSum", "ReduceLogSumExp")
def reduce(node: ir.Node) -> FactorRule:
    axes, dtype = reduced_axes(node), node.outputs[0].dtype
    operands, results = [range(len(ranked(node.inputs[0])))], [remaining(node, axes)]
    rounds = node.op_type == "ReduceMean" and not (dtype and dtype.is_floating_point())
    if node.op_type not in _COMBINERS or rounds:
        return signature(node, operands, results)
    linear = [(0,)] if node.op_type in ("ReduceSum", "ReduceMean") else []
    combiner = _COMBINERS[node.op_type]
    return signature(node, operands, results, reduced=axes, combiner=combiner, linear=linear)


@local_form("ReduceMean")
def mean_weighted_by_its_share(local: Local) -> ir.Value:
    (mean,), op = local.copy(), local.op
    if not (split := [index for index in reduced_axes(local.node) if local.layout(index)]):
        return mean
    counts = sz.product(map(local.length, split)), sz.product(map(local.rule.size, split))
    share, whole = (op.Cast(local.device.size(count), to=ir.DataType.DOUBLE) for count in counts)
    return op.Mul(mean, op.Cast(op.Div(share, whole), to=local.node.outputs[0].dtype))
