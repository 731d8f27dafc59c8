"""Reshaping to sizes that are numbers where they can be, and read at run time where they cannot."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import reduce

import onnx_ir as ir

from shardwright.graph.builder import Builder
from shardwright.graph.values import ranked

Length = int | ir.Value
"""A size: a number, or an int64 vector of one element."""


def lengths(op: Builder, value: ir.Value) -> list[Length]:
    """A value's sizes. The caller removes the nodes of those that go unused."""
    sizes = ranked(value)
    shape = None if all(isinstance(size, int) for size in sizes) else op.Shape(value)
    return [n if isinstance(n, int) else op.Slice(shape, [d], [d + 1]) for d, n in enumerate(sizes)]


def multiplied(op: Builder, sizes: Sequence[Length]) -> Length:
    """The product of sizes."""
    number = math.prod(size for size in sizes if isinstance(size, int))
    if not (computed := [size for size in sizes if not isinstance(size, int)]):
        return number
    total = reduce(op.Mul, computed)
    return total if number == 1 else op.Mul(total, number)


def vector(op: Builder, sizes: Sequence[Length]) -> ir.Value:
    """Sizes, or vectors of them, as one int64 vector."""
    pieces: list[ir.Value] = []
    for static, run in itertools.groupby(sizes, key=lambda size: isinstance(size, int)):
        if static:
            pieces.append(op.constant(list(run), dtype=ir.DataType.INT64))
        else:
            pieces += (size for size in run if isinstance(size, ir.Value))
    if len(pieces) == 1:
        return pieces[0]
    return op.Concat(*pieces, axis=0) if pieces else op.constant([], dtype=ir.DataType.INT64)


def reshape(op: Builder, value: ir.Value, sizes: Sequence[Length]) -> ir.Value:
    """The value at those sizes. A lone one that is not a number is left for Reshape to work out."""
    numbers = [size for size in sizes if isinstance(size, int)]
    if len(sizes) - len(numbers) <= 1 and 0 not in numbers:
        return op.Reshape(value, vector(op, [n if isinstance(n, int) else -1 for n in sizes]))
    return op.Reshape(value, vector(op, sizes), allowzero=1 if op.opset >= 14 else None)
