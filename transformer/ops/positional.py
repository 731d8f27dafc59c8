"""Ops whose elements depend on where they stand, so that a device must know its share's place."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from shardwright.graph.nodes import operand, setting
from shardwright.graph.values import ranked
from shardwright.ops.elementwise import same_shape
from shardwright.ops.factors import Entry, FactorRule, signature
from shardwright.ops.local import Local
from shardwright.ops.registry import factors, local_form
from shardwright.ops.statistics import as_result, is_float


@factors("Range")
def range_(node: ir.Node) -> FactorRule | None:
    # onnxruntime adds a float step again and again: no share could start with the same rounding.
    return None if is_float(node.outputs[0]) else signature(node, [], [[0]])


@local_form("Range")
def count_from_the_offset(local: Local) -> ir.Value:
    op = local.op
    start, step = (op.Cast(local.input(index), to=ir.DataType.INT64) for index in (0, 2))
    return as_result(local, op.Add(op.Mul(local.indices(0), step), start))


@factors("EyeLike")
def eye_like(node: ir.Node) -> FactorRule:
    return same_shape(node)


@local_form("EyeLike")
def mark_the_global_diagonal(local: Local) -> ir.Value:
    op = local.op
    rows = op.Add(local.coordinates(0), setting(local.node, "k", 0))
    return as_result(local, op.Equal(rows, local.coordinates(1)))


def _matrix_axes(node: ir.Node) -> tuple[int, int]:
    rank = len(ranked(node.inputs[0]))
    return rank - 2, rank - 1


@factors("Trilu")
def trilu(node: ir.Node) -> FactorRule:
    return same_shape(node, contiguous=_matrix_axes(node), linear=[(0,)])


@local_form("Trilu")
def move_the_diagonal(local: Local) -> Sequence[ir.Value]:
    row, column = map(local.offset, _matrix_axes(local.node))
    if row == column:
        return local.copy()
    k = local.device.size(row - column)
    if operand(local.node, 1) is not None:
        k = local.op.Add(local.input(1), k)
    return local.copy([local.input(0), k])


@factors("OneHot")
def one_hot(node: ir.Node) -> FactorRule:
    indices = range(len(ranked(node.inputs[0])))
    result: list[Entry] = list(indices)
    result.insert(setting(node, "axis", -1) % (len(indices) + 1), None)
    return signature(node, [indices], [result])
