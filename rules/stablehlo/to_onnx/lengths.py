"""Sizes and offsets that are numbers where they can be, and otherwise computed in the graph."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import TypeAlias

import onnx_ir as ir

from shardwright.graph.values import contents, ranked
from shardwright.rules.stablehlo.to_onnx.emitter import I64, Emitter
from shardwright.sharding import sizes as sz
from shardwright.sharding.sizes import Size

Length: TypeAlias = "int | Computed"


class Computed:
    """An integer that only a call decides, held in an int64 vector of one element."""

    def __init__(self, op: Emitter, value: ir.Value) -> None:
        self.op, self.value = op, value
        known = contents(value)
        self.size: Size = sz.unknown(signed=True) if known is None else known.flat[0]

    def __add__(self, other: Length) -> Length:
        return self if other == 0 else _apply(self.op, "Add", self, other)

    def __mul__(self, other: Length) -> Length:
        return self if other == 1 else _apply(self.op, "Mul", self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __sub__(self, other: Length) -> Length:
        return self if other == 0 else _apply(self.op, "Sub", self, other)

    def __rsub__(self, other: Length) -> Length:
        return _apply(self.op, "Sub", other, self)

    def __floordiv__(self, other: Length) -> Length:
        """For lengths that are not negative."""
        return self if other == 1 else _apply(self.op, "Div", self, other)

    def __rfloordiv__(self, other: Length) -> Length:
        return _apply(self.op, "Div", other, self)

    def __eq__(self, other: object) -> bool:
        """Whether the two are provably equal on every call."""
        return self.size == (other.size if isinstance(other, Computed) else other)

    def __hash__(self) -> int:
        return hash(self.size)


def size_of(length: Length) -> Size:
    """What is known of a length."""
    return length if isinstance(length, int) else length.size


def _computed(op: Emitter, value: ir.Value) -> Length:
    length = Computed(op, value)
    return length.size if isinstance(length.size, int) else length


def _apply(op: Emitter, op_type: str, a: Length, b: Length) -> Length:
    return _computed(op, op.node(op_type, [vector(op, [a]), vector(op, [b])]).outputs[0])


def largest(op: Emitter, a: Length, b: Length) -> Length:
    """The larger of two lengths."""
    if sz.at_most(size_of(a), size_of(b)):
        return b
    return a if sz.at_most(size_of(b), size_of(a)) else _apply(op, "Max", a, b)


def smallest(op: Emitter, a: Length, b: Length) -> Length:
    """The smaller of two lengths."""
    if sz.at_most(size_of(a), size_of(b)):
        return a
    return b if sz.at_most(size_of(b), size_of(a)) else _apply(op, "Min", a, b)


def product(factors: Iterable[Length]) -> Length:
    """The product of lengths."""
    one: Length = 1
    return reduce(lambda a, b: a * b, factors, one)


def _from_source(op: Emitter, value: ir.Value, axis: int | None) -> Length:
    if axis is None:
        return _computed(op, op.Unsqueeze(op.cast(value, I64), axes=[0]))
    return _computed(op, op.Shape(value, start=axis, end=axis + 1))


def lengths(op: Emitter, x: ir.Value) -> list[Length]:
    """A tensor's shape."""
    return [
        size if isinstance(size, int) else _from_source(op, *op.sources.get(size, (x, axis)))
        for axis, size in enumerate(ranked(x))
    ]


def entries(op: Emitter, numbers: ir.Value) -> list[Length]:
    """The elements of a short integer vector, or a scalar as a list of one."""
    count, known = sz.evaluate(sz.product(ranked(numbers)), {}), contents(numbers)

    def entry(index: int) -> Length:
        size = None if known is None else known.flat[index]
        if isinstance(size, int):
            return size
        if size is not None and size in op.sources:
            return _from_source(op, *op.sources[size])
        if not ranked(numbers):
            return _from_source(op, numbers, None)
        return _computed(op, op.Slice(op.cast(numbers, I64), [index], [index + 1]))

    return [entry(index) for index in range(count)]


def vector(op: Emitter, items: Sequence[Length]) -> ir.Value:
    """Lengths as an int64 vector."""
    if all(isinstance(item, int) for item in items):
        return op.constant(list(items), dtype=I64)
    parts = [vector(op, [item]) if isinstance(item, int) else item.value for item in items]
    return parts[0] if len(parts) == 1 else op.Concat(*parts, axis=0)


def scalar(op: Emitter, length: Length, dtype: ir.DataType = I64) -> ir.Value:
    """A length as a scalar."""
    if isinstance(length, int):
        return op.constant(length, dtype=dtype)
    value, axis = op.sources.get(length.size, (None, 0))
    if value is None or axis is not None:
        value = op.Squeeze(length.value, axes=[0])
    return op.cast(value, dtype)
