"""Gathers and scatters. All their rules follow from one description, `IndexDims`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import onnx_ir as ir

from shardwright.graph.nodes import axis, operand, setting
from shardwright.graph.values import ranked
from shardwright.ops.factors import Entry, FactorRule, Label, signature
from shardwright.ops.index_dims import IndexDims, onnx_index_dims, range_components
from shardwright.ops.local import Local
from shardwright.ops.registry import factors, local_form

GATHERS = ("Gather", "GatherElements", "GatherND")
SCATTERS = ("Scatter", "ScatterElements", "ScatterND")

MASKABLE = {
    ir.DataType[name]
    for name in ("FLOAT", "FLOAT16", "BFLOAT16", "DOUBLE", "INT8", "UINT8", "INT32", "INT64")
}
"""The types for which onnxruntime has a Where, itself or in the float32 that it is run in."""


@dataclass(frozen=True)
class _Addressing:
    """A gather's or a scatter's factors. Factor `i` is dimension `i` of the operand."""

    described: IndexDims
    ranges: dict[int, int]
    """The components that spell out a batching dimension, each with that of the indices."""
    operand: list[Entry]
    indices: list[Entry]
    slices: list[Entry]
    addressed: list[int]
    """The factors in which the indices choose positions."""


def _addressing(node: ir.Node) -> _Addressing | None:
    data, positions = node.inputs[:2]
    if data is None or positions is None or (described := onnx_index_dims(node)) is None:
        return None
    ranges = range_components(described, data, positions) if node.op_type.endswith("ND") else {}
    batched = described.with_batching(ranges)
    sizes, outer = ranked(data), ranked(positions)
    entries: list[Entry] = list(range(len(sizes)))
    indices: list[Entry] = [
        None if d == described.index_vector_dim else f"index{d}" for d in range(len(outer))
    ]
    for own, along in batched.batching.items():
        entries[own] = indices[along] = own if sizes[own] == outer[along] else None
    sources = described.slice_sources(len(outer))
    slices = [own if along is None else indices[along] for own, along in sources]
    return _Addressing(described, ranges, entries, indices, slices, [*batched.start_index_map])


def localize(
    local: Local, indices: ir.Value, label: Label, elsewhere: ir.Value | int = 0
) -> tuple[ir.Value, ir.Value]:
    """Indices into this device's range of a contiguous factor, and whether each lies in it.

    One that lies on another device becomes `elsewhere`. One that is out of range stays so, and
    fails as it does in the source model.
    """
    op, size = local.op, local.device.size
    length = local.rule.size(label)
    whole, indices = size(length), op.Cast(indices, to=ir.DataType.INT64)
    indices = op.Where(op.Less(indices, 0), op.Add(indices, whole), indices)
    shifted = op.Sub(indices, local.device.offset(local.layout(label)))
    inside = op.And(op.Greater(shifted, -1), op.Less(shifted, size(local.length(label))))
    valid = op.And(op.Greater(indices, -1), op.Less(indices, whole))
    return op.Where(inside, shifted, op.Where(valid, elsewhere, size(length + 1))), inside


def _local_indices(
    local: Local, found: _Addressing, *, spare_row: bool
) -> tuple[ir.Value, list[ir.Value]]:
    """The indices into this device's share, and for each split component, which lie in it.

    The others point at the share's first row or, with `spare_row`, at one past its last.
    """
    op, indices, labels = local.op, local.input(1), found.described.start_index_map
    if not any(map(local.layout, labels)):
        return indices, []
    components, inside = [], []
    for position, label in enumerate(labels):
        component = indices
        if len(labels) > 1:
            component = op.Slice(indices, [position], [position + 1], [-1])
        if local.layout(label) and position in found.ranges:
            count = local.device.size(local.length(label))
            others = [d for d in range(len(found.indices)) if d != found.ranges[position]]
            component = op.Expand(
                op.Unsqueeze(op.Range(0, count, 1), axes=others), op.Shape(component)
            )
        elif local.layout(label):
            elsewhere = local.device.size(local.length(label) if spare_row else 0)
            component, mine = localize(local, component, label, elsewhere)
            inside.append(mine)
        components.append(component)
    return components[0] if len(labels) == 1 else op.Concat(*components, axis=-1), inside


@factors(*GATHERS)
def gather(node: ir.Node) -> FactorRule | None:
    if (found := _addressing(node)) is None:
        return None
    summed = found.addressed if node.outputs[0].dtype in MASKABLE else []
    operands = [found.operand, found.indices]
    return signature(
        node, operands, [found.slices], reduced=summed, contiguous=summed, linear=[(0,)]
    )


@local_form(*GATHERS)
def look_up_own_rows(local: Local) -> ir.Value | Sequence[ir.Value]:
    op, found = local.op, _addressing(local.node)
    assert found is not None
    indices, inside = _local_indices(local, found, spare_row=False)
    (rows,) = local.copy([local.input(0), indices])
    if not inside:
        return rows
    mine = reduce(op.And, inside)
    if found.described.index_vector_dim < len(found.indices):
        mine = op.Squeeze(mine, axes=[found.described.index_vector_dim])
    if found.described.offset_dims:
        mine = op.Unsqueeze(mine, axes=list(found.described.offset_dims))
    return op.Where(mine, rows, 0)


@factors(*SCATTERS)
def scatter(node: ir.Node) -> FactorRule | None:
    if (found := _addressing(node)) is None:
        return None
    dtype = node.outputs[0].dtype
    adds = setting(node, "reduction") == "add" and dtype in MASKABLE
    return signature(
        node,
        [found.operand, found.indices, found.slices],
        [found.operand],
        reduced=[entry for entry in found.indices if adds and isinstance(entry, str)],
        contiguous=found.addressed,
        # onnxruntime's threads would race to write strings to the spare row.
        whole=found.addressed if dtype == ir.DataType.STRING else [],
    )


def _with_spare_row(local: Local, data: ir.Value, along: int) -> ir.Value:
    """A share with one more row, which takes the writes that belong to other devices."""
    return local.op.Concat(data, local.op.Slice(data, [0], [1], [along]), axis=along)


@local_form(*SCATTERS)
def write_own_rows(local: Local) -> ir.Value:
    op, found, data = local.op, _addressing(local.node), local.input(0)
    assert found is not None and data.dtype is not None
    if not local.leads:
        data = local.device.full(op.Shape(data), 0, data.dtype)
    split = [along for along in found.addressed if local.layout(along)]
    for along in split:
        data = _with_spare_row(local, data, along)
    indices, _ = _local_indices(local, found, spare_row=True)
    (written,) = local.copy([data, indices, local.input(2)])
    return op.Slice(written, [0] * len(split), [-1] * len(split), split) if split else written


@factors("TensorScatter")
def tensor_scatter(node: ir.Node) -> FactorRule:
    cache, along = range(len(ranked(node.inputs[0]))), axis(node, default=-2)
    update = [None if d == along else d for d in cache]
    return signature(node, [cache, update, [0]], [cache], contiguous=[along])


@local_form("TensorScatter")
def write_own_positions(local: Local) -> ir.Value | Sequence[ir.Value]:
    op, node, update = local.op, local.node, local.input(1)
    if not local.layout(along := axis(node, default=-2)):
        return local.copy()
    rank, shape = len(ranked(node.inputs[0])), op.Shape(update)
    steps = op.Range(0, op.Gather(shape, along), 1)
    positions = op.Unsqueeze(steps, axes=[d for d in range(rank) if d != along])
    if operand(node, 2) is not None:
        positions = op.Add(positions, op.Unsqueeze(local.input(2), axes=list(range(1, rank))))
    if setting(node, "mode") == "circular":
        positions = op.Mod(positions, local.device.size(local.rule.size(along)))
    positions, _ = localize(local, positions, along, local.device.size(local.length(along)))
    cache = _with_spare_row(local, local.input(0), along)
    written = op.ScatterElements(cache, op.Expand(positions, shape), update, axis=along)
    return op.Slice(written, [0], [-1], [along])
