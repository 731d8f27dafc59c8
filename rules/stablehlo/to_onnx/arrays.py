"""Moving elements around, with no op where none is needed and the plainest one otherwise."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from shardwright.graph.nodes import permutation
from shardwright.graph.values import SMALL, Dims, constant, dims, ranked, stored
from shardwright.rules.stablehlo.to_onnx.emitter import I64, Emitter, made_by, operands
from shardwright.rules.stablehlo.to_onnx.lengths import (
    Length,
    largest,
    lengths,
    product,
    scalar,
    size_of,
    smallest,
    vector,
)


def rank(x: ir.Value) -> int:
    """The number of a tensor's axes."""
    return len(ranked(x))


def _added_ones(short: Dims, long: Dims) -> list[int] | None:
    """The axes of size 1 by which one shape differs from another, if that is all."""
    added, matched = [], 0
    for axis, size in enumerate(long):
        if matched < len(short) and short[matched] == size:
            matched += 1
        elif size == 1:
            added.append(axis)
        else:
            return None
    return added if matched == len(short) else None


def reshape(op: Emitter, x: ir.Value, shape: Sequence[Length]) -> ir.Value:
    """The same elements in another shape."""
    target = tuple(map(size_of, shape))
    while dims(x) != target and (inner := made_by(x, "Reshape", "Squeeze", "Unsqueeze")):
        x = operands(inner)[0]
    source = dims(x)
    if source == target:
        return x
    dynamic = [axis for axis, size in enumerate(shape) if not isinstance(size, int)]
    if not dynamic and stored(x) is not None and (array := constant(x)) is not None:
        return op.constant(array.reshape([n for n in shape if isinstance(n, int)]), like=x)
    if source is not None and (axes := _added_ones(source, target)):
        return op.Unsqueeze(x, axes=axes)
    if source is not None and (axes := _added_ones(target, source)):
        return op.Squeeze(x, axes=axes)
    if len(dynamic) == 1 and 0 not in target:
        return op.Reshape(x, [size if isinstance(size, int) else -1 for size in shape])
    return op.Reshape(x, vector(op, shape), allowzero=1 if dynamic or 0 in target else None)


def transpose(op: Emitter, x: ir.Value, order: Sequence[int]) -> ir.Value:
    """Axes in another order."""
    if list(order) != sorted(order) and (inner := made_by(x, "Transpose")):
        x, order = operands(inner)[0], [permutation(inner)[axis] for axis in order]
    return x if list(order) == sorted(order) else op.Transpose(x, perm=list(order))


def arrange(
    op: Emitter, x: ir.Value, labels: Sequence[Hashable], wanted: Sequence[Hashable]
) -> ir.Value:
    """Put labelled axes in the wanted order, with an axis of size 1 for each label that x lacks."""
    present = [label for label in wanted if label in labels]
    x = transpose(op, x, [labels.index(label) for label in present])
    if len(present) == len(wanted):
        return x
    sizes = dict(zip(present, lengths(op, x), strict=True))
    return reshape(op, x, [sizes.get(label, 1) for label in wanted])


def merge(op: Emitter, x: ir.Value, groups: Sequence[Sequence[int]]) -> ir.Value:
    """One axis for each group of axes."""
    sizes = lengths(op, x)
    x = transpose(op, x, [axis for group in groups for axis in group])
    return reshape(op, x, [product(sizes[axis] for axis in group) for group in groups])


def unexpanded(x: ir.Value) -> ir.Value:
    """What a value is a broadcast of; or the value itself."""
    while inner := made_by(x, "Expand"):
        x = operands(inner)[0]
    return x


def expand(op: Emitter, x: ir.Value, shape: Sequence[Length]) -> ir.Value:
    """Broadcast to a shape, which is that of the result in full."""
    if dims(x) == tuple(map(size_of, shape)):
        return x
    return op.Expand(unexpanded(x), vector(op, shape))


def cut(op: Emitter, x: ir.Value, ranges: Mapping[int, tuple[Length, Length, Length]]) -> ir.Value:
    """Slice some axes, each by a start, a limit and a step."""
    sizes = ranked(x)
    kept = {
        axis: bounds
        for axis, bounds in ranges.items()
        if tuple(map(size_of, bounds)) != (0, sizes[axis], 1)
    }
    if not kept:
        return x
    starts, ends, steps = zip(*kept.values(), strict=True)
    strides = None if all(step == 1 for step in steps) else vector(op, steps)
    return op.Slice(x, vector(op, starts), vector(op, ends), vector(op, list(kept)), steps=strides)


def flip(op: Emitter, x: ir.Value, axes: Iterable[int]) -> ir.Value:
    """Reverse some axes."""
    return cut(op, x, dict.fromkeys(axes, (-1, np.iinfo(np.int64).min, -1)))


def pad(
    op: Emitter,
    x: ir.Value,
    value: ir.Value,
    edges: Sequence[Sequence[Length]],
    interior: Sequence[Length] = (),
) -> ir.Value:
    """Put a scalar between the elements of each axis, then before and after. Less than 0 crops."""
    lows, highs = [low for low, _ in edges], [high for _, high in edges]
    for axis, gap in enumerate(interior):
        if gap == 0:
            continue
        sizes = lengths(op, x)
        before, count, after = sizes[:axis], sizes[axis], sizes[axis + 1 :]
        column = reshape(op, x, [*before, count, 1, *after])
        gaps = [(0, gap if i == axis + 1 else 0) for i in range(len(sizes) + 1)]
        x = reshape(op, pad(op, column, value, gaps), [*before, count * (gap + 1), *after])
        highs[axis] -= gap * smallest(op, count, 1)
    added = [largest(op, amount, 0) for amount in (*lows, *highs)]
    if any(amount != 0 for amount in added):
        x = op.Pad(x, vector(op, added), value)
    if added == [*lows, *highs]:
        return x
    ranges = {
        axis: (0 - smallest(op, low, 0), largest(op, size + smallest(op, high, 0), 0), 1)
        for axis, (size, low, high) in enumerate(zip(lengths(op, x), lows, highs, strict=True))
    }
    return cut(op, x, ranges)


def arange(op: Emitter, count: Length, dtype: ir.DataType = I64) -> ir.Value:
    """0, 1, 2 and so on."""
    if isinstance(count, int) and count * 8 <= SMALL:
        return op.constant(np.arange(count), dtype=dtype)
    return op.cast(op.Range(0, scalar(op, count), 1), dtype)
