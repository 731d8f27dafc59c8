"""Gathers and scatters."""

from __future__ import annotations

import onnx_ir as ir

from shardwright.graph.nodes import setting
from shardwright.ops.index_dims import IndexDims, onnx_index_dims
from shardwright.rules.opsets.form import Blocked
from shardwright.rules.stablehlo.from_onnx.emitter import Hlo, dtype, rank, record, shape
from shardwright.rules.stablehlo.from_onnx.registry import raises, result_shape

_COMBINERS = {"add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}


def _addressing(
    node: ir.Node, h: Hlo, x: ir.Value, indices: ir.Value
) -> tuple[IndexDims, ir.Value]:
    """A node's dimension numbers, and indices that count from the front."""
    if (described := onnx_index_dims(node)) is None:
        raise Blocked("its indices do not fit its operand")
    sizes = [shape(x)[d] for d in described.start_index_map]
    lengths = h.constant(sizes[0] if len(sizes) == 1 else sizes, dtype(indices))
    indices = h.select(h.compare(indices, "LT", 0), h.add(indices, lengths), indices)
    if all(shape(x)[d] == shape(indices)[along] for d, along in described.batching.items()):
        return described, indices
    if described.index_vector_dim < rank(indices):
        raise Blocked("its operand and its indices differ in a batch dimension")
    # Indices that are shorter than the operand cannot be batched: spell their positions out.
    column = (*shape(indices), 1)
    positions = [h.iota(column, d, dtype(indices)) for d in described.indices_batching_dims]
    vectors = h.concatenate([*positions, h.reshape(indices, column)], rank(indices))
    return described.without_batching(), vectors


@raises("Gather", "GatherElements", "GatherND")
def gather(node: ir.Node, h: Hlo, x: ir.Value, indices: ir.Value) -> ir.Value:
    """`gather`, with batching dimensions."""
    if 0 in result_shape(node):
        return h.full(0, dtype(x), result_shape(node))
    described, indices = _addressing(node, h, x, indices)
    single = (*described.collapsed_dims, *described.operand_batching_dims)
    numbers = record(
        "gather",
        offset_dims=described.offset_dims,
        collapsed_slice_dims=described.collapsed_dims,
        operand_batching_dims=described.operand_batching_dims,
        start_indices_batching_dims=described.indices_batching_dims,
        start_index_map=described.start_index_map,
        index_vector_dim=described.index_vector_dim,
    )
    return h.emit(
        "gather",
        [x, indices],
        result_shape(node),
        dimension_numbers=numbers,
        slice_sizes=[1 if d in single else size for d, size in enumerate(shape(x))],
    )


@raises("ScatterElements", "ScatterND")
def scatter(node: ir.Node, h: Hlo, x: ir.Value, indices: ir.Value, updates: ir.Value) -> ir.Value:
    """`scatter`, with batching dimensions."""
    if 0 in shape(updates):
        return x
    described, indices = _addressing(node, h, x, indices)
    if (reduction := setting(node, "reduction", "none")) == "none":
        body = h.region([(dtype(x), ())] * 2, lambda _h, _old, new: [new])
    elif reduction in _COMBINERS:
        body = h.combiner(_COMBINERS[reduction], dtype(x))
    else:
        raise Blocked(f"the reduction {reduction} is not supported")
    numbers = record(
        "scatter",
        update_window_dims=described.offset_dims,
        inserted_window_dims=described.collapsed_dims,
        input_batching_dims=described.operand_batching_dims,
        scatter_indices_batching_dims=described.indices_batching_dims,
        scatter_dims_to_operand_dims=described.start_index_map,
        index_vector_dim=described.index_vector_dim,
    )
    operands = [x, indices, updates]
    return h.emit("scatter", operands, shape(x), scatter_dimension_numbers=numbers, regions=[body])
