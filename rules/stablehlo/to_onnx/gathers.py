"""Reading at indices that are computed. A start that is out of range is clamped."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from shardwright.formats.stablehlo.attributes import option
from shardwright.graph.values import ranked
from shardwright.rules.stablehlo.to_onnx.arrays import arange, arrange, cut, expand, rank, reshape
from shardwright.rules.stablehlo.to_onnx.emitter import Emitter
from shardwright.rules.stablehlo.to_onnx.indices import Access, bounded, signed, stacked
from shardwright.rules.stablehlo.to_onnx.lengths import (
    Length,
    entries,
    largest,
    lengths,
    scalar,
    size_of,
    smallest,
)
from shardwright.rules.stablehlo.to_onnx.registry import lowers
from shardwright.sharding import sizes as sz


@lowers("gather", "dynamic_gather")
def gather_op(
    node: ir.Node, op: Emitter, x: ir.Value, indices: ir.Value, widths: ir.Value | None = None
) -> ir.Value:
    """Gather, GatherElements, or GatherND with `batch_dims`, on clamped indices"""
    n = option(node, "dimension_numbers")
    access = Access.of(
        op,
        indices,
        operand_rank=rank(x),
        vector_axis=n.index_vector_dim,
        indexed=n.start_index_map,
        batching=dict(zip(n.start_indices_batching_dims, n.operand_batching_dims, strict=True)),
        collapsed=n.collapsed_slice_dims,
        window_axes=n.offset_dims,
    )
    return gather(op, x, access, entries(op, widths) if widths else option(node, "slice_sizes"))


@lowers("torch_index_select")
def index_select(node: ir.Node, op: Emitter, x: ir.Value, indices: ir.Value) -> ir.Value:
    """As `gather`"""
    axis, batch = option(node, "dim") % rank(x), option(node, "batch_dims") % (rank(indices) + 1)
    own = rank(indices) - batch
    access = Access.of(
        op,
        indices,
        operand_rank=rank(x),
        vector_axis=rank(indices),
        indexed=[axis],
        batching={a: a for a in range(batch)},
        collapsed=[axis],
        window_axes=[*range(batch, axis), *range(axis + own, rank(x) - 1 + own)],
    )
    return gather(op, x, access, [1 if a == axis else n for a, n in enumerate(lengths(op, x))])


def gather(op: Emitter, x: ir.Value, access: Access, widths: Sequence[Length]) -> ir.Value:
    """The windows of these widths."""
    sizes = lengths(op, x)
    extents = {**dict(enumerate(widths)), **access.index_sizes}
    shape = [extents[label] for label in access.labels]
    if not access.index_sizes:
        return reshape(op, _window(op, x, access.starts, widths), shape)
    # A window as wide as its axis can only start at 0.
    indexed = [axis for axis in sorted(access.starts) if widths[axis] != sizes[axis]]
    fixed = [axis for axis in range(rank(x)) if axis not in (*indexed, *access.batching)]
    x = cut(op, x, {axis: (0, widths[axis], 1) for axis in fixed})
    free = [axis for axis in fixed if axis not in access.collapsed]
    labels = sorted([*indexed, *access.batching, *free])
    x = reshape(op, x, [widths[axis] if axis in free else sizes[axis] for axis in labels])
    if not indexed:
        return expand(op, arrange(op, x, labels, access.labels), shape)

    own = [label for label in access.index_sizes if label not in access.batching]
    own += [axis for axis in indexed if axis not in access.collapsed]

    def positions(axis: int, wanted: Sequence[int]) -> ir.Value:
        _, start = bounded(op, access.starts[axis], sizes[axis], widths[axis], from_end=True)
        return access.positions(op, axis, start, widths[axis], wanted)

    at = labels.index(indexed[0])
    if len(indexed) == 1 and not access.batching:
        y = op.Gather(x, positions(indexed[0], own), axis=at)
        labels[at : at + 1] = own
    elif len(indexed) == 1 and not free and len(own) <= 1:
        labels[at : at + 1] = own or indexed
        y = op.GatherElements(x, positions(indexed[0], labels), axis=at)
        labels = [label for label in labels if label in access.labels]
        y = reshape(op, y, [extents[label] for label in labels])
    else:
        grid = [*access.batching, *own]
        vectors = stacked(op, [positions(a, grid) for a in indexed], [extents[g] for g in grid])
        x = arrange(op, x, labels, [*access.batching, *indexed, *free])
        y, labels = op.GatherND(x, vectors, batch_dims=len(access.batching)), [*grid, *free]
    return arrange(op, y, labels, access.labels)


def _run(op: Emitter, x: ir.Value, axis: int, start: Length, width: Length) -> ir.Value:
    """Some elements in a row along an axis. Gather, unlike Slice, keeps the width known."""
    if isinstance(start, int) or sz.is_known(size_of(start)):
        return cut(op, x, {axis: (start, start + width, 1)})
    if width == 1:
        return op.Unsqueeze(op.Gather(x, scalar(op, start), axis=axis), axes=[axis])
    return op.Gather(x, op.Add(arange(op, width), scalar(op, start)), axis=axis)


def fitted(op: Emitter, start: ir.Value, length: Length, width: Length) -> Length:
    """The start of one window, moved so that the window fits."""
    (given,) = entries(op, signed(op, start))
    return smallest(op, largest(op, given, 0), length - width)


def _window(
    op: Emitter, x: ir.Value, starts: Mapping[int, ir.Value], widths: Sequence[Length]
) -> ir.Value:
    for axis, (length, width) in enumerate(zip(lengths(op, x), widths, strict=True)):
        if width != length:
            start = fitted(op, starts[axis], length, width) if axis in starts else 0
            x = _run(op, x, axis, start, width)
    return x


@lowers("dynamic_slice")
def dynamic_slice(node: ir.Node, op: Emitter, x: ir.Value, *starts: ir.Value) -> ir.Value:
    """Gather from a clamped start; Slice if that is known"""
    return _window(op, x, dict(enumerate(starts)), option(node, "slice_sizes"))


@lowers("real_dynamic_slice")
def real_dynamic_slice(node: ir.Node, op: Emitter, x: ir.Value, *bounds: ir.Value) -> ir.Value:
    """Slice, or Gather"""
    ranges = zip(*(entries(op, vector) for vector in bounds), ranked(node.outputs[0]), strict=True)
    for axis, (start, limit, step, declared) in enumerate(ranges):
        if step == 1:
            x = _run(op, x, axis, start, declared if isinstance(declared, int) else limit - start)
        else:
            x = cut(op, x, {axis: (start, limit, step)})
    return x
