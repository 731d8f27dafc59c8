"""Sorting with any comparator."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import onnx_ir as ir

from shardwright.formats.stablehlo.attributes import option
from shardwright.graph.nodes import bodies
from shardwright.rules.stablehlo.to_onnx.arrays import arrange, expand
from shardwright.rules.stablehlo.to_onnx.bits import total_order
from shardwright.rules.stablehlo.to_onnx.emitter import I32, Emitter, dtype_of, is_float, operands
from shardwright.rules.stablehlo.to_onnx.lengths import Length, lengths, vector
from shardwright.rules.stablehlo.to_onnx.registry import (
    apply,
    defined_by,
    lowered,
    lowers,
    source,
)


@dataclass(frozen=True)
class _Key:
    """A value of the comparator that depends on its left operands alone, and its direction."""

    value: ir.Value
    is_descending: bool
    is_total: bool


def _contents(attribute: ir.Attr) -> object:
    is_tensor = attribute.type == ir.AttributeType.TENSOR
    return attribute.value.tobytes() if is_tensor else attribute.value


def _keys(region: ir.Graph) -> list[_Key] | None:
    """The keys, most significant first, if a comparator is a lexicographic order of some."""
    partners = dict(zip(region.inputs[::2], region.inputs[1::2], strict=True))

    @cache
    def mirror(left: ir.Value, right: ir.Value) -> bool:
        """Whether `right` is to the right operands what `left` is to the left ones."""
        left, right = source(left), source(right)
        a, b = left.producer(), right.producer()
        if a is None or b is None or a.graph is not region or b.graph is not region:
            return partners.get(left) is right or (left is right and left.graph is not region)
        forms = [
            (n.op_type, v.index(), v.dtype, {k: _contents(x) for k, x in n.attributes.items()})
            for n, v in ((a, left), (b, right))
        ]
        same = forms[0] == forms[1] and len(a.inputs) == len(b.inputs)
        return same and all(map(mirror, operands(a), operands(b)))

    def key(value: ir.Value) -> _Key | None:
        node = defined_by(value, "compare")
        if node is None or (direction := option(node, "comparison_direction")) not in ("LT", "GT"):
            return None
        (x, y), is_total = operands(node), option(node, "compare_type") == "TOTALORDER"
        if mirror(x, y):
            return _Key(x, direction == "GT", is_total)
        return _Key(y, direction == "LT", is_total) if mirror(y, x) else None

    keys, value = [], region.outputs[0]
    while either := defined_by(value, "or"):
        # a < b or (a == b and the rest)
        first, second = operands(either)
        less, both = defined_by(first, "compare"), defined_by(second, "and")
        tie = both and defined_by(operands(both)[0], "compare")
        if not (less and both and tie and (found := key(first))):
            return None
        if option(tie, "comparison_direction") != "EQ" or set(tie.inputs) != set(less.inputs):
            return None
        if (option(tie, "compare_type") == "TOTALORDER") != found.is_total:
            return None
        keys.append(found)
        value = operands(both)[1]
    return None if (last := key(value)) is None else [*keys, last]


def _order(op: Emitter, x: ir.Value, count: Length, axis: int, is_descending: bool) -> ir.Value:
    """The indices that sort. Equal elements keep their order."""
    settings = {"axis": axis, "largest": int(is_descending)}
    return op.TopK(op.ordered(x), vector(op, [count]), outputs=2, **settings)[1]


@lowers("sort")
def sort(node: ir.Node, op: Emitter, *xs: ir.Value) -> list[ir.Value]:
    """TopK on each key, always stable; a comparison of all pairs for an unusual comparator"""
    (region,) = bodies(node)
    shape = lengths(op, xs[0])
    axis = option(node, "dimension", -1) % len(shape)
    if (keys := _keys(region)) is None:
        columns = [(_ranks(op, region, xs, axis), False)]
    else:
        apply(op, region, [x for x in xs for _ in range(2)])
        columns = []
        for key in keys:
            x = expand(op, lowered(op, key.value), shape)
            columns.append(
                (total_order(op, x) if key.is_total and is_float(x) else x, key.is_descending)
            )
    order = None
    for x, is_descending in reversed(columns):
        x = x if order is None else op.GatherElements(x, order, axis=axis)
        moves = _order(op, x, shape[axis], axis, is_descending)
        moves.shape = xs[0].shape
        order = moves if order is None else op.GatherElements(order, moves, axis=axis)
    return [op.GatherElements(x, order, axis=axis) for x in xs]


def _ranks(op: Emitter, region: ir.Graph, xs: Sequence[ir.Value], axis: int) -> ir.Value:
    """For each element, how many come before it. Equivalent elements have equal counts."""
    shape = lengths(op, xs[0])
    own, other = [*range(len(shape))], len(shape)
    sides = [[other if a == axis else a for a in own], own]
    pairs = [*shape, shape[axis]]
    spread = [expand(op, arrange(op, x, side, [*own, other]), pairs) for x in xs for side in sides]
    (precedes,) = apply(op, region, spread)
    return op.ReduceSum(op.cast(precedes, I32), axes=[other], keepdims=0)


@lowers("chlo.top_k")
def top_k_op(node: ir.Node, op: Emitter, x: ir.Value) -> list[ir.Value]:
    """TopK"""
    return top_k(op, x, option(node, "k"), dtype_of(node.outputs[1]))


def top_k(op: Emitter, x: ir.Value, count: Length, index_type: ir.DataType) -> list[ir.Value]:
    """The greatest elements along the last axis, and their indices."""
    values, indices = op.TopK(op.ordered(x), vector(op, [count]), outputs=2)
    return [op.unordered(values, dtype_of(x)), op.cast(indices, index_type)]
