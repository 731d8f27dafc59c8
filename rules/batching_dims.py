"""Turning ranges among a gather's or a scatter's indices into batching dimensions, and back."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from shardwright.graph.builder import Builder
from shardwright.graph.nodes import axis, producer, setting
from shardwright.graph.values import constant, dims, ranked
from shardwright.ops.index_dims import onnx_index_dims, range_components
from shardwright.rewriting.passes import rule_set
from shardwright.rewriting.rule import Replacement, decline, rule
from shardwright.rules.stablehlo.batching_dims import remove_iotas, spell_out_iotas

_UNKNOWN = decline("a rank, or the number of components in an index, is not known")
_REDUCIBLE = (ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.INT32, ir.DataType.INT64)
"""The types in which onnxruntime's ScatterElements has every reduction."""


def _components(indices: ir.Value, start: int, stop: int, op: Builder) -> ir.Value:
    """Some components of each index, taken from where they were made if that can be done."""
    if (array := constant(indices)) is not None:
        return op.constant(array[..., start:stop], like=indices)
    concat = producer(indices, "Concat")
    if concat and all(dims(piece) == (*ranked(indices)[:-1], 1) for piece in concat.inputs):
        first, *others = filter(None, concat.inputs[start:stop])
        return op.Concat(first, *others, axis=-1) if others else first
    return op.Slice(indices, starts=[start], ends=[stop], axes=[-1])


@rule("GatherND", "ScatterND")
def remove_ranges(node: ir.Node, op: Builder) -> Replacement:
    """Components that count along their own axis become batching dimensions."""
    data, indices, *updates = filter(None, node.inputs)
    if (described := onnx_index_dims(node)) is None:
        return _UNKNOWN
    addressed = described.start_index_map
    ranges = range_components(described, data, indices)
    own = {component for component, along in ranges.items() if along == addressed[component]}
    if not own or len(addressed) == 1:
        return decline("no component of its indices is provably a range along that very axis")
    # An index keeps at least one component.
    others = [c for c in range(len(addressed)) if c not in own] or [len(addressed) - 1]
    first = others[0]
    if first and not updates:
        rest = _components(indices, first, len(addressed), op)
        return op.GatherND(data, rest, batch_dims=addressed[first])
    reduction = setting(node, "reduction", "none")
    elementwise = not described.offset_dims and len(ranked(data)) == described.index_vector_dim
    reducible = reduction == "none" or (reduction != "mean" and data.dtype in _REDUCIBLE)
    if len(others) > 1 or not elementwise or not reducible:
        return decline("no standard op has these batching dimensions; partition uses them anyway")
    positions = op.Squeeze(_components(indices, first, first + 1, op), axes=[-1])
    if not updates:
        return op.GatherElements(data, positions, axis=addressed[first])
    reduction = None if reduction == "none" else reduction
    return op.ScatterElements(data, positions, *updates, axis=first, reduction=reduction)


def coordinates(like: ir.Value, axes: Sequence[int], op: Builder) -> list[ir.Value]:
    """For each of these axes, an int64 tensor of a value's shape that counts along it."""
    sizes = ranked(like)
    static = all(isinstance(size, int) for size in sizes)
    shape = op.constant(sizes) if static else op.Shape(like)
    made = []
    for along in axes:
        steps = op.Range(0, sizes[along] if static else op.Gather(shape, along), 1)
        others = [d for d in range(len(sizes)) if d != along]
        made.append(op.Expand(op.Unsqueeze(steps, axes=others) if others else steps, shape))
    return made


def with_ranges(indices: ir.Value, count: int, op: Builder) -> ir.Value:
    """Index vectors with a range along each of their first `count` dimensions put in front."""
    one = indices if ranked(indices)[-1] == 1 else op.Slice(indices, [0], [1], [-1])
    return op.Concat(*coordinates(one, range(count), op), indices, axis=-1)


@rule("GatherND")
def spell_out_batch_dims(node: ir.Node, op: Builder) -> Replacement:
    """`batch_dims` becomes ranges in front of the other components."""
    data, indices = filter(None, node.inputs)
    if not (count := setting(node, "batch_dims", 0)):
        return None
    if onnx_index_dims(node) is None:
        return _UNKNOWN
    return op.GatherND(data, with_ranges(indices, count, op))


@rule("GatherElements", "ScatterElements")
def spell_out_elements(node: ir.Node, op: Builder) -> Replacement:
    """Every dimension but `axis` becomes a range among the components of an index."""
    data, indices, *updates = filter(None, node.inputs)
    if (described := onnx_index_dims(node)) is None:
        return _UNKNOWN
    if not described.batching:
        return None
    if setting(node, "reduction", "none") != "none":
        return decline("onnxruntime's ScatterND loses updates to one element on several threads")
    column = op.Unsqueeze(indices, axes=[-1])
    if column.dtype != ir.DataType.INT64:
        column = op.Cast(column, to=ir.DataType.INT64)
    components = coordinates(column, described.indices_batching_dims, op)
    components.insert(axis(node), column)
    vectors = op.Concat(*components, axis=-1)
    return op.ScatterND(data, vectors, *updates) if updates else op.GatherND(data, vectors)


infer_batching_dims = rule_set(
    "infer-batching-dims",
    "Turn a range that is concatenated to a gather's or a scatter's indices into a batching "
    "dimension, where it provably runs along that very axis.",
    [remove_ranges, remove_iotas],
)

expand_batching_dims = rule_set(
    "expand-batching-dims",
    "Spell out the batching dimensions of gathers and scatters as ranges among their indices.",
    [spell_out_batch_dims, spell_out_elements, spell_out_iotas],
)
