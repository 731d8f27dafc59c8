"""Which dimensions of a StableHLO op correspond: enough to annotate it, not to split it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_ir as ir

from shardwright.formats.stablehlo.attributes import option
from shardwright.formats.stablehlo.dialects import full_name
from shardwright.graph.values import dims, ranked
from shardwright.ops.factors import Entry, FactorRule, opaque, signature
from shardwright.ops.reshaping import regrouped
from shardwright.rules.stablehlo import lowering  # noqa: F401  # it fills LOWERINGS
from shardwright.rules.stablehlo.batching_dims import index_dims
from shardwright.rules.stablehlo.to_onnx.registry import LOWERINGS

_SAME_DIMENSIONS = (
    *("Identity", "sharding_constraint", "reshard", "concatenate", "pad", "reverse", "sort"),
    *("slice", "dynamic_slice", "real_dynamic_slice", "dynamic_update_slice", "reduce_window"),
)


def factor_rule(node: ir.Node) -> FactorRule:
    """A node's rule. A dimension whose size the op changes stays whole."""
    known = LOWERINGS.get(full_name(node))
    if node.outputs and all(dims(value) is not None for value in (*node.inputs, *node.outputs)):
        if node.op_type in _SAME_DIMENSIONS or (known and known.is_elementwise(node)):
            return _same_dimensions(node)
        if node.op_type in _RULES:
            return _RULES[node.op_type](node)
    return opaque(node, "it has no rule")


def _rank(value: ir.Value | None) -> int:
    return len(ranked(value))


def _same_dimensions(node: ir.Node) -> FactorRule:
    rank = _rank(node.outputs[0])
    operands = [range(rank) if _rank(value) == rank else None for value in node.inputs]
    return signature(node, operands, [range(rank)] * len(node.outputs))


def _broadcast(node: ir.Node) -> FactorRule:
    placed = option(node, "broadcast_dimensions", [])
    return signature(node, [placed], [range(_rank(node.outputs[0]))])


def _transpose(node: ir.Node) -> FactorRule:
    return signature(node, [range(_rank(node.inputs[0]))], [option(node, "permutation")])


def _reshape(node: ir.Node) -> FactorRule:
    source, target = ranked(node.inputs[0]), ranked(node.outputs[0])
    if 0 in source:
        return opaque(node, "it is empty")
    before, after, sizes = regrouped(source, target)
    unshared = [label for label in sizes if isinstance(label, str)]
    return signature(node, [before], [after], sizes=sizes, whole=unshared)


def _reduce(node: ir.Node) -> FactorRule:
    every, reduced, count = (
        range(_rank(node.inputs[0])),
        option(node, "dimensions"),
        len(node.outputs),
    )
    kept = [d for d in every if d not in reduced]
    return signature(node, [every] * count, [kept] * count, reduced=reduced)


def _dot(node: ir.Node) -> FactorRule:
    n = option(node, "dot_dimension_numbers")
    left = list(range(_rank(node.inputs[0])))
    shared = dict(zip(n.rhs_batching_dimensions, n.lhs_batching_dimensions, strict=True))
    shared.update(zip(n.rhs_contracting_dimensions, n.lhs_contracting_dimensions, strict=True))
    right = [shared.get(d, len(left) + d) for d in range(_rank(node.inputs[1]))]
    result = [*n.lhs_batching_dimensions, *(d for d in left + right if d not in shared.values())]
    return signature(node, [left, right], [result], reduced=n.lhs_contracting_dimensions)


def _convolution(node: ir.Node) -> FactorRule:
    n, every = option(node, "dimension_numbers"), range(_rank(node.outputs[0]))
    tensors = (
        {n.input_batch_dimension: "batch", n.input_feature_dimension: "in"},
        {n.kernel_output_feature_dimension: "out", n.kernel_input_feature_dimension: "in"},
        {n.output_batch_dimension: "batch", n.output_feature_dimension: "out"},
    )
    x, kernel, result = ([labels.get(d) for d in every] for labels in tensors)
    return signature(node, [x, kernel], [result], reduced=["in"])


def _indexed(node: ir.Node) -> FactorRule:
    """A gather or a scatter. The operand's dimensions that an index addresses stay whole."""
    described, count = index_dims(node), len(node.outputs)
    outer = range(_rank(node.inputs[count]))
    indices: list[Entry] = [None if d == described.index_vector_dim else f"i{d}" for d in outer]
    operand: list[Entry] = [
        f"i{described.batching[d]}" if d in described.batching else d
        for d in range(_rank(node.inputs[0]))
    ]
    slices = [
        f"i{of_indices}" if d is None else d
        for d, of_indices in described.slice_sources(len(outer))
    ]
    whole = described.start_index_map
    if node.op_type == "scatter":
        operands: list[Sequence[Entry]] = [*[operand] * count, indices, *[slices] * count]
        return signature(node, operands, [operand] * count, whole=whole)
    return signature(node, [operand, indices], [slices], whole=whole)


_RULES: dict[str, Callable[[ir.Node], FactorRule]] = {
    **dict.fromkeys(("broadcast_in_dim", "dynamic_broadcast_in_dim"), _broadcast),
    **dict.fromkeys(("reshape", "dynamic_reshape"), _reshape),
    **dict.fromkeys(("gather", "dynamic_gather", "scatter"), _indexed),
    "transpose": _transpose,
    "reduce": _reduce,
    "dot_general": _dot,
    "convolution": _convolution,
}
