"""What gather and scatter share: labels for their axes, and start indices kept within bounds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from shardwright.graph.nodes import axis as axis_of
from shardwright.graph.values import constant, contents, ranked
from shardwright.rules.stablehlo.to_onnx.arrays import (
    arange,
    arrange,
    cut,
    expand,
    rank,
    reshape,
    unexpanded,
)
from shardwright.rules.stablehlo.to_onnx.emitter import (
    I32,
    I64,
    U64,
    Emitter,
    dtype_of,
    limits,
    made_by,
    operands,
    uniform,
)
from shardwright.rules.stablehlo.to_onnx.lengths import Length, lengths, scalar, size_of
from shardwright.sharding import sizes as sz

_LARGEST_CHECKED = 1 << 20
"""Bytes of constant indices that are read, to spare a model their check on each call."""


@dataclass(frozen=True)
class Access:
    """Where a gather reads or a scatter writes.

    Axes have labels. The operand's are 0, 1, 2 and so on. An axis of the indices has the label of
    the operand's axis if it is a batching one, and otherwise a negative label of its own.
    """

    starts: Mapping[int, ir.Value]
    """For each indexed axis of the operand, where its windows start."""
    index_sizes: Mapping[int, Length]
    """The labels of the axes of each start, in order, and their sizes."""
    batching: Sequence[int]
    collapsed: Sequence[int]
    labels: Sequence[int]
    """Of the axes of a gather's result, or of a scatter's updates."""

    @classmethod
    def of(
        cls,
        op: Emitter,
        indices: ir.Value,
        *,
        operand_rank: int,
        vector_axis: int,
        indexed: Sequence[int],
        batching: Mapping[int, int],
        collapsed: Sequence[int],
        window_axes: Sequence[int],
    ) -> Access:
        """From dimension numbers. `batching` maps axes of the indices to axes of the operand."""
        sizes = lengths(op, indices)
        index_sizes = {batching.get(a, -1 - a): n for a, n in enumerate(sizes) if a != vector_axis}
        starts = {
            axis: reshape(op, _component(op, indices, vector_axis, i), list(index_sizes.values()))
            for i, axis in enumerate(indexed)
        }
        dropped = {*collapsed, *batching.values()}
        windows, others = (a for a in range(operand_rank) if a not in dropped), iter(index_sizes)
        count = len(window_axes) + len(index_sizes)
        labels = [next(windows if axis in window_axes else others) for axis in range(count)]
        return cls(starts, index_sizes, list(batching.values()), collapsed, labels)

    def positions(
        self, op: Emitter, axis: int, start: ir.Value, width: Length, labels: Sequence[int]
    ) -> ir.Value:
        """The indices along one axis of all windows' elements. They broadcast over `labels`."""
        start = arrange(op, start, list(self.index_sizes), labels)
        if axis in self.collapsed:
            return start
        offsets = arrange(op, arange(op, width, dtype_of(start)), [axis], labels)
        return start if width == 1 else op.Add(start, offsets)


def _component(op: Emitter, indices: ir.Value, axis: int, index: int) -> ir.Value:
    if axis == rank(indices):
        return indices
    joined = made_by(indices, "Concat")
    if joined and axis_of(joined) == axis and all(ranked(v)[axis] == 1 for v in operands(joined)):
        return operands(joined)[index]
    if (array := constant(indices, _LARGEST_CHECKED)) is not None:
        return op.constant(array.take([index], axis), like=indices)
    return cut(op, indices, {axis: (index, index + 1, 1)})


def signed(op: Emitter, index: ir.Value) -> ir.Value:
    """Indices in a type that ONNX takes. One too large for that stays out of range."""
    if index.dtype == U64:
        index = op.Min(index, limits(I64)[1])
    return index if index.dtype == I32 else op.cast(index, I64)


def clamped(op: Emitter, index: ir.Value, low: Length, high: Length) -> ir.Value:
    """Signed indices within bounds; the same value if they provably are."""
    source = unexpanded(index)
    if (array := constant(source, _LARGEST_CHECKED)) is not None and array.size:
        known = [int(array.min()), int(array.max())]
    else:
        known = [] if (elements := contents(source)) is None else list(elements.flat)
    if known and all(sz.at_most(size_of(low), n) and sz.at_most(n, size_of(high)) for n in known):
        return index
    if isinstance(high, int) and high > limits(dtype_of(index))[1]:
        index = op.cast(index, I64)
    return op.Clip(index, scalar(op, low, dtype_of(index)), scalar(op, high, dtype_of(index)))


def unwrapped(op: Emitter, index: ir.Value, length: Length) -> ir.Value | None:
    """`i`, if an index is `where(i < 0, i + length, i)`. ONNX counts from the end by itself."""
    inner = index
    while moved := made_by(inner, "Reshape", "Squeeze", "Unsqueeze"):
        inner = operands(moved)[0]
    if (choice := made_by(inner, "Where")) is None:
        return None
    condition, wrapped, raw = operands(choice)
    less, added = made_by(condition, "Less"), made_by(wrapped, "Add")
    if less is None or added is None or not less.inputs[0] is added.inputs[0] is raw:
        return None
    amount = contents(added.inputs[1])
    if uniform(operands(less)[1]) != 0 or amount is None or set(amount.flat) != {size_of(length)}:
        return None
    return reshape(op, expand(op, raw, lengths(op, inner)), lengths(op, index))


def bounded(
    op: Emitter, start: ir.Value, length: Length, width: Length, *, from_end: bool
) -> tuple[ir.Value, ir.Value]:
    """A window's start as it was given, and moved so that the window fits.

    If `from_end`, both may count from the end of the axis.
    """
    start = signed(op, start)
    if from_end and width == 1 and (raw := unwrapped(op, start, length)) is not None:
        return raw, clamped(op, raw, 0 - length, length - 1)
    return start, clamped(op, start, 0, length - width)


def stacked(op: Emitter, parts: Sequence[ir.Value], shape: Sequence[Length]) -> ir.Value:
    """The index vectors of GatherND and ScatterND, from components that broadcast to a shape."""
    columns = [reshape(op, expand(op, op.cast(x, I64), shape), [*shape, 1]) for x in parts]
    return columns[0] if len(columns) == 1 else op.Concat(*columns, axis=len(shape))
