"""Ops that pick the best elements along a dimension. Devices exchange only their candidates."""

from __future__ import annotations

import math
from collections.abc import Sequence

import onnx_ir as ir

from shardwright.graph.nodes import axis, setting
from shardwright.graph.values import ranked
from shardwright.ops.elementwise import same_shape
from shardwright.ops.factors import FactorRule, signature
from shardwright.ops.local import Local, identity
from shardwright.ops.normalization import softmax_axes
from shardwright.ops.reduction import remaining
from shardwright.ops.registry import factors, local_form
from shardwright.ops.slicing import with_entry
from shardwright.ops.statistics import as_result, is_float, side_by_side, widened
from shardwright.sharding import sizes as sz
from shardwright.sharding.mesh import places
from shardwright.sharding.sizes import Size
from shardwright.sharding.tensor import Combiner


def _candidates(
    local: Local, values: ir.Value, indices: ir.Value, along: int, each: Size
) -> tuple[ir.Value, ir.Value]:
    """All devices' values and global indices, in order of index, so that ties fall as unsplit."""
    op, count = local.op, len(places(local.axes([along])))
    values, indices = side_by_side(local, values, along), side_by_side(local, indices, along)
    ordered, order = op.TopK(
        indices, local.device.sizes([count * each]), axis=along, largest=0, outputs=2
    )
    return op.GatherElements(values, order, axis=along), ordered


def _best_index(local: Local, op_type: str, along: int, last: int = 0) -> ir.Value:
    """ArgMax or ArgMin of the first operand over a split dimension, which is kept."""
    op, x = local.op, local.input(0)
    if is_float(x):  # onnxruntime passes over a NaN unless it is the very first element.
        x = widened(local, x)
        counts = op.Or(op.Equal(x, x), op.Equal(local.coordinates(along), 0))
        x = op.Where(counts, x, -math.inf if op_type == "ArgMax" else math.inf)
    settings = {"axis": along, "select_last_index": last or None}
    (own,) = op.node(op_type, [x], settings).outputs
    best, position = op.GatherElements(x, own, axis=along), op.Gather(local.indices(along), own)
    values, indices = _candidates(local, best, position, along, 1)
    return op.GatherElements(indices, op.node(op_type, [values], settings).outputs[0], axis=along)


@factors("ArgMax", "ArgMin")
def arg_best(node: ir.Node) -> FactorRule:
    along, axes = [axis(node)], range(len(ranked(node.inputs[0])))
    return signature(node, [axes], [remaining(node, along)], exchanged=along)


@local_form("ArgMax", "ArgMin")
def best_of_the_best(local: Local) -> ir.Value | Sequence[ir.Value]:
    node = local.node
    if not local.layout(along := axis(node)):
        return local.copy()
    index = _best_index(local, node.op_type, along, setting(node, "select_last_index", 0))
    return index if setting(node, "keepdims", 1) else local.op.Squeeze(index, axes=[along])


@factors("Hardmax")
def hardmax(node: ir.Node) -> FactorRule:
    axes = softmax_axes(node)
    return same_shape(node, exchanged=axes) if len(axes) == 1 else same_shape(node, whole=axes)


@local_form("Hardmax")
def mark_the_global_best(local: Local) -> ir.Value | Sequence[ir.Value]:
    along, op = softmax_axes(local.node)[0], local.op
    if not local.layout(along):
        return local.copy()
    return as_result(local, op.Equal(local.coordinates(along), _best_index(local, "ArgMax", along)))


@factors("TopK")
def top_k(node: ir.Node) -> FactorRule:
    rank, along = len(ranked(node.inputs[0])), axis(node, default=-1)
    k = ranked(node.outputs[0])[along]
    # Unsorted results come in an order that depends on all of the input.
    exchanged = [along] if setting(node, "sorted", 1) and sz.is_known(k) and k != 0 else []
    return signature(node, [range(rank)], [with_entry(rank, along, None)] * 2, exchanged=exchanged)


@local_form("TopK")
def top_of_the_tops(local: Local) -> Sequence[ir.Value]:
    along, op, device = axis(local.node, default=-1), local.op, local.device
    if not local.layout(along):
        return local.copy()
    x, positions, k = local.input(0), local.indices(along), local.shape()[along]
    best: Combiner = "max" if setting(local.node, "largest", 1) else "min"
    if not sz.at_most(k, local.length(along)):  # Fill up with candidates that lose every tie.
        assert x.dtype is not None
        shape = local.amended(op.Shape(x), {along: k})
        x = op.Concat(x, device.full(shape, identity(best, x.dtype), x.dtype), axis=along)
        last = identity("min", ir.DataType.INT64)
        positions = op.Concat(
            positions, device.full(device.sizes([k]), last, ir.DataType.INT64), axis=0
        )
    values, own = local.copy([x, local.input(1)])
    values = local.counted_once(values, [along], best)
    indices = local.counted_once(op.Gather(positions, own), [along], "min")
    values, indices = _candidates(local, values, indices, along, k)
    values, chosen = local.copy([values, local.input(1)])
    return [values, op.GatherElements(indices, chosen, axis=along)]
