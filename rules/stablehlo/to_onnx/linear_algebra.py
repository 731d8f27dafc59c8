"""Triangular solves and Cholesky factors, one row or column in each trip of a loop."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from shardwright.formats.stablehlo.attributes import option
from shardwright.rules.stablehlo.to_onnx.arrays import arange, flip, rank, reshape, transpose
from shardwright.rules.stablehlo.to_onnx.emitter import Emitter
from shardwright.rules.stablehlo.to_onnx.lengths import lengths
from shardwright.rules.stablehlo.to_onnx.loops import Step, repeat
from shardwright.rules.stablehlo.to_onnx.registry import lowers, result_type


def _swapped(op: Emitter, x: ir.Value, condition: bool = True) -> ir.Value:
    *batch, rows, columns = range(rank(x))
    return transpose(op, x, [*batch, columns, rows]) if condition else x


def _by_rows(op: Emitter, matrix: ir.Value, step: Step) -> ir.Value:
    """A matrix like the given one, from a step that updates that one and gives a row."""
    *batch, count, width = lengths(op, matrix)
    _, rows = repeat(op, count, [matrix], step)
    rows = reshape(op, rows, [count, *batch, width])
    return transpose(op, rows, [*range(1, len(batch) + 1), 0, len(batch) + 1])


def _outer(op: Emitter, column: ir.Value, row: ir.Value) -> ir.Value:
    return op.Mul(op.Unsqueeze(column, axes=[-1]), op.Unsqueeze(row, axes=[-2]))


def _entry(op: Emitter, vector: ir.Value, index: ir.Value) -> ir.Value:
    return op.Gather(vector, op.Unsqueeze(index, axes=[0]), axis=-1)


@lowers("triangular_solve")
def triangular_solve(node: ir.Node, op: Emitter, a: ir.Value, b: ir.Value) -> ir.Value:
    """A Loop of forward substitution"""
    # Every case is a lower triangle on the left, transposed or with its order reversed.
    is_right = not option(node, "left_side")
    is_swapped = is_right != (option(node, "transpose_a") != "NO_TRANSPOSE")
    rows, columns = rank(a) - 2, rank(a) - 1
    backwards = [] if option(node, "lower") != is_swapped else [rows, columns]
    a = flip(op, _swapped(op, op.widened(a), is_swapped), backwards)
    b = flip(op, _swapped(op, op.widened(b), is_right), backwards[:1])

    def step(op: Emitter, index: ir.Value, state: Sequence[ir.Value]) -> list[ir.Value]:
        row, column = op.Gather(state[0], index, axis=rows), op.Gather(a, index, axis=columns)
        if not option(node, "unit_diagonal"):
            row = op.Div(row, _entry(op, column, index))
        # The other triangle reaches only rows that are already done.
        return [op.Sub(state[0], _outer(op, column, row)), row]

    solution = flip(op, _by_rows(op, b, step), backwards[:1])
    return op.cast(_swapped(op, solution, is_right), result_type(node))


@lowers("cholesky")
def cholesky(node: ir.Node, op: Emitter, a: ir.Value) -> ir.Value:
    """A Loop of rank-one updates"""
    is_lower = option(node, "lower", False)
    a = _swapped(op, op.widened(a), is_lower)
    places = arange(op, lengths(op, a)[-1])

    def step(op: Emitter, index: ir.Value, state: Sequence[ir.Value]) -> list[ir.Value]:
        row = op.Gather(state[0], index, axis=-2)
        row = op.Where(op.Less(places, index), 0, op.Div(row, op.Sqrt(_entry(op, row, index))))
        return [op.Sub(state[0], _outer(op, row, row)), row]

    return op.cast(_swapped(op, _by_rows(op, a, step), is_lower), result_type(node))
