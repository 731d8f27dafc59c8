"""Writing at indices that are computed.

onnxruntime's ScatterND races on repeated indices, so it is used only where there are none.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from shardwright.formats.stablehlo.attributes import option
from shardwright.graph.nodes import bodies
from shardwright.graph.values import ranked
from shardwright.rules.stablehlo.to_onnx.arrays import (
    arange,
    arrange,
    cut,
    expand,
    pad,
    rank,
    reshape,
    unexpanded,
)
from shardwright.rules.stablehlo.to_onnx.emitter import BOOL, I64, U8, Emitter, dtype_of, is_float
from shardwright.rules.stablehlo.to_onnx.gathers import fitted
from shardwright.rules.stablehlo.to_onnx.indices import Access, bounded, stacked
from shardwright.rules.stablehlo.to_onnx.lengths import Length, lengths, product, scalar
from shardwright.rules.stablehlo.to_onnx.loops import repeat
from shardwright.rules.stablehlo.to_onnx.reductions import as_arguments, combiner, identity
from shardwright.rules.stablehlo.to_onnx.registry import apply, lowers, source


@lowers("scatter")
def scatter(node: ir.Node, op: Emitter, *inputs: ir.Value) -> list[ir.Value]:
    """ScatterElements or ScatterND; a Loop for an unusual combiner on indices that may repeat. As
    in XLA, a window that is partly out of range is dropped whole"""
    (region,) = bodies(node)
    count, n = len(inputs) // 2, option(node, "scatter_dimension_numbers")
    xs = as_arguments(op, region, inputs[:count])
    updates = as_arguments(op, region, inputs[count + 1 :])
    if 0 in ranked(updates[0]):
        return xs
    access = Access.of(
        op,
        inputs[count],
        operand_rank=rank(xs[0]),
        vector_axis=n.index_vector_dim,
        indexed=n.scattered_dims_to_operand_dims,
        batching=dict(zip(n.scatter_indices_batching_dims, n.input_batching_dims, strict=True)),
        collapsed=n.inserted_window_dims,
        window_axes=n.update_window_dims,
    )
    sizes = lengths(op, xs[0])
    extents = dict.fromkeys(range(len(sizes)), 1) | dict(
        zip(access.labels, lengths(op, updates[0]), strict=True)
    )

    # The indexed axes become one axis, and so do the axes of the updates that run along it.
    indexed = sorted(access.starts)
    others = [axis for axis in range(len(sizes)) if axis not in indexed]
    at = sum(axis < min(indexed, default=0) for axis in others)
    before, after = others[:at], others[at:]
    own = [label for label in access.index_sizes if label not in access.batching]
    own += [axis for axis in indexed if axis not in access.collapsed]
    labels = [*before, *own, *after]

    def along_one_axis(x: ir.Value) -> ir.Value:
        """From `labels`, with the axes that are 1 before and after left so."""
        found = lengths(op, x)
        front, back = found[:at], found[at + len(own) :]
        middle = [extents[label] for label in own]
        return reshape(
            op, expand(op, x, [*front, *middle, *back]), [*front, product(middle), *back]
        )

    from_end = len(indexed) == 1 and combiner(region) is not None
    index, is_valid = _places(op, access, sizes, extents, labels, from_end)
    order = [*before, *indexed, *after]
    merged = [*(sizes[a] for a in before), product(sizes[a] for a in indexed)]
    merged += [sizes[a] for a in after]
    results = scatter_along(
        op,
        region,
        [reshape(op, arrange(op, x, sorted(order), order), merged) for x in xs],
        along_one_axis(index),
        is_valid and along_one_axis(is_valid),
        [along_one_axis(arrange(op, update, access.labels, labels)) for update in updates],
        axis=at,
        is_unique=option(node, "unique_indices", False) or product(extents[a] for a in own) == 1,
    )
    results = [reshape(op, result, [sizes[axis] for axis in order]) for result in results]
    return [arrange(op, result, order, sorted(order)) for result in results]


def _places(
    op: Emitter,
    access: Access,
    sizes: Sequence[Length],
    extents: dict[int, Length],
    labels: Sequence[int],
    from_end: bool,
) -> tuple[ir.Value, ir.Value | None]:
    """Each update's place among the indexed axes, and whether it is in range, if in doubt."""
    index = is_valid = None
    for axis, start in sorted(access.starts.items()):
        given, inside = bounded(op, start, sizes[axis], extents[axis], from_end=from_end)
        if inside is not given:
            fits = op.Equal(op.cast(given, dtype_of(inside)), inside)
            is_valid = fits if is_valid is None else op.And(is_valid, fits)
        place = access.positions(op, axis, inside, extents[axis], labels)
        if index is not None:
            place = op.Add(
                op.Mul(op.cast(index, I64), scalar(op, sizes[axis])), op.cast(place, I64)
            )
        index = place
    if index is None:
        index = arrange(op, scalar(op, 0), [], labels)
    return index, is_valid and arrange(op, is_valid, list(access.index_sizes), labels)


def scatter_along(
    op: Emitter,
    region: ir.Graph,
    xs: Sequence[ir.Value],
    index: ir.Value,
    is_valid: ir.Value | None,
    updates: Sequence[ir.Value],
    *,
    axis: int,
    is_unique: bool = False,
) -> list[ir.Value]:
    """Combine updates into tensors along one axis. `index` and `is_valid` broadcast to them."""
    if kind := combiner(region):
        return [_accumulate(op, kind, xs[0], index, is_valid, updates[0], axis)]
    length = lengths(op, xs[0])[axis]
    if is_valid is not None:
        # Updates that are out of range go to one more row, which is then cut off.
        edges = [(0, int(a == axis)) for a in range(rank(index))]
        xs = [pad(op, x, op.constant(0, like=x), edges) for x in xs]
        index = op.Where(is_valid, index, scalar(op, length, dtype_of(index)))

    def update(
        op: Emitter, xs: Sequence[ir.Value], index: ir.Value, news: Sequence[ir.Value]
    ) -> list[ir.Value]:
        places = expand(op, index, lengths(op, news[0]))
        olds = [op.GatherElements(x, places, axis=axis) for x in xs]
        pairs = zip(xs, apply(op, region, [*olds, *news]), strict=True)
        return [_write(op, x, index, new, axis, is_unique) for x, new in pairs]

    def step(op: Emitter, turn: ir.Value, xs: Sequence[ir.Value]) -> list[ir.Value]:
        one = op.Unsqueeze(turn, axes=[0])
        place, *news = (op.Gather(v, one, axis=axis) for v in (index, *updates))
        return update(op, xs, place, news)

    replaces = list(map(source, region.outputs)) == list(region.inputs)[len(xs) :]
    if replaces or is_unique:
        results = update(op, xs, index, updates)
    else:
        results = repeat(op, lengths(op, updates[0])[axis], xs, step)
    return [cut(op, result, {axis: (0, length, 1)}) for result in results]


def _write(
    op: Emitter, x: ir.Value, index: ir.Value, new: ir.Value, axis: int, is_unique: bool
) -> ir.Value:
    """Replace elements. Of those with the same index the last one stays, as in XLA."""
    shape = lengths(op, new)
    whole_rows = ranked(new)[1:] == ranked(x)[1:] and set(ranked(index)[1:]) == {1}
    if is_unique and axis == 0 and whole_rows:
        return op.ScatterND(x, reshape(op, op.cast(index, I64), [shape[0], 1]), new)
    return op.ScatterElements(x, expand(op, index, shape), new, axis=axis)


def _accumulate(
    op: Emitter,
    kind: str,
    x: ir.Value,
    index: ir.Value,
    is_valid: ir.Value | None,
    updates: ir.Value,
    axis: int,
) -> ir.Value:
    dtype, shape = dtype_of(x), lengths(op, updates)
    x, updates = (
        op.cast(v, U8) if dtype == BOOL else op.widened(v) for v in (x, unexpanded(updates))
    )
    if is_valid is not None:
        updates = op.Where(is_valid, updates, op.constant(identity(kind, dtype), like=updates))
    index = expand(op, index, shape)
    result = op.ScatterElements(x, index, expand(op, updates, shape), axis=axis, reduction=kind)
    if kind in ("max", "min") and is_float(x):
        # onnxruntime ignores an update that is NaN.
        nans = expand(op, op.Where(op.IsNaN(updates), np.nan, op.constant(-0.0, like=x)), shape)
        result = op.ScatterElements(result, index, nans, axis=axis, reduction="add")
    return op.cast(result, dtype)


@lowers("dynamic_update_slice")
def dynamic_update_slice(
    node: ir.Node, op: Emitter, x: ir.Value, update: ir.Value, *starts: ir.Value
) -> ir.Value:
    """ScatterND or ScatterElements, from a clamped start"""
    sizes, widths = lengths(op, x), lengths(op, update)
    moving = [axis for axis in range(len(sizes)) if sizes[axis] != widths[axis]]
    if not moving or 0 in widths:
        return x if moving else update

    def places(axis: int, labels: Sequence[int]) -> ir.Value:
        steps = arange(op, widths[axis])
        if axis in moving:
            start = fitted(op, starts[axis], sizes[axis], widths[axis])
            steps = op.Add(steps, scalar(op, start))
        return arrange(op, steps, [axis], labels)

    if len(moving) == 1:
        return _write(op, x, places(moving[0], range(len(sizes))), update, moving[0], True)
    leading = range(moving[-1] + 1)
    vectors = stacked(op, [places(axis, leading) for axis in leading], widths[: len(leading)])
    return op.ScatterND(x, vectors, update)
