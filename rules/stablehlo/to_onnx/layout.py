"""Ops that make, move and cut tensors."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from shardwright.formats.stablehlo.attributes import option
from shardwright.formats.stablehlo.tensors import is_splat
from shardwright.graph.values import ranked
from shardwright.rules.stablehlo.to_onnx import arrays
from shardwright.rules.stablehlo.to_onnx.emitter import Emitter
from shardwright.rules.stablehlo.to_onnx.lengths import Length, entries, lengths, scalar
from shardwright.rules.stablehlo.to_onnx.registry import lowers, refuse, result_type


def result_shape(node: ir.Node, op: Emitter, given: ir.Value | None = None) -> list[Length]:
    """The shape that a node declares, with its dynamic sizes from the operand that gives them."""
    declared = ranked(node.outputs[0])
    static: list[Length] = [size for size in declared if isinstance(size, int)]
    if len(static) == len(declared):
        return static
    if given is None:
        refuse(node, "has a dynamic size that no operand gives. Use the op's dynamic form.")
    pairs = zip(declared, entries(op, given), strict=True)
    return [size if isinstance(size, int) else entry for size, entry in pairs]


@lowers("constant", "chlo.constant", "sdy.constant")
def constant(node: ir.Node, op: Emitter) -> ir.Value:
    """A Constant, or an initializer if it is large; Expand for one repeated element"""
    if (attribute := node.attributes["value"]).type != ir.AttributeType.TENSOR:
        refuse(node, "is not dense. Write its elements out.")
    tensor = attribute.value
    if isinstance(tensor, ir.Tensor) and is_splat(array := tensor.numpy()):
        return arrays.expand(op, op.constant(array.flat[0], dtype=tensor.dtype), array.shape)
    return op.constant(tensor)


@lowers("iota", "dynamic_iota")
def iota(node: ir.Node, op: Emitter, given: ir.Value | None = None) -> ir.Value:
    """Range and Expand"""
    shape, axis = result_shape(node, op, given), option(node, "iota_dimension")
    steps = arrays.arange(op, shape[axis], result_type(node))
    return arrays.expand(op, arrays.arrange(op, steps, [axis], range(len(shape))), shape)


@lowers("broadcast_in_dim", "dynamic_broadcast_in_dim")
def broadcast_in_dim(
    node: ir.Node, op: Emitter, x: ir.Value, given: ir.Value | None = None
) -> ir.Value:
    """Unsqueeze and Expand; no Expand before an op that broadcasts by itself"""
    shape, axes = result_shape(node, op, given), option(node, "broadcast_dimensions", [])
    x = arrays.unexpanded(x)
    if kept := arrays.rank(x):
        axes = axes[-kept:]
        # Leading axes of size 1 are implied, unless they are all that the op adds.
        adds_only_ones = [size for size in shape if size != 1] == [n for n in ranked(x) if n != 1]
        x = arrays.arrange(op, x, axes, range(0 if adds_only_ones else min(axes), len(shape)))
    return arrays.expand(op, x, shape)


@lowers("broadcast")
def broadcast(node: ir.Node, op: Emitter, x: ir.Value) -> ir.Value:
    """Expand"""
    return arrays.expand(op, x, [*option(node, "broadcast_sizes"), *lengths(op, x)])


@lowers("reshape", "dynamic_reshape")
def reshape(node: ir.Node, op: Emitter, x: ir.Value, given: ir.Value | None = None) -> ir.Value:
    """Reshape, Squeeze or Unsqueeze"""
    return arrays.reshape(op, x, result_shape(node, op, given))


@lowers("transpose")
def transpose(node: ir.Node, op: Emitter, x: ir.Value) -> ir.Value:
    """Transpose"""
    return arrays.transpose(op, x, option(node, "permutation"))


@lowers("reverse")
def reverse(node: ir.Node, op: Emitter, x: ir.Value) -> ir.Value:
    """Slice"""
    return arrays.flip(op, x, option(node, "dimensions"))


@lowers("concatenate")
def concatenate(node: ir.Node, op: Emitter, *xs: ir.Value) -> ir.Value:
    """Concat"""
    return xs[0] if len(xs) == 1 else op.Concat(*xs, axis=option(node, "dimension"))


@lowers("slice")
def static_slice(node: ir.Node, op: Emitter, x: ir.Value) -> ir.Value:
    """Slice"""
    starts, limits = option(node, "start_indices"), option(node, "limit_indices")
    ranges = zip(starts, limits, option(node, "strides"), strict=True)
    return arrays.cut(op, x, dict(enumerate(ranges)))


@lowers("pad", "dynamic_pad")
def pad(node: ir.Node, op: Emitter, x: ir.Value, value: ir.Value, *given: ir.Value) -> ir.Value:
    """Pad, with Reshape for interior padding and Slice for negative padding"""
    names = "edge_padding_low", "edge_padding_high", "interior_padding"
    low, high, interior = [entries(op, v) for v in given] or [option(node, n) for n in names]
    return arrays.pad(op, x, value, list(zip(low, high, strict=True)), interior)


@lowers("get_dimension_size")
def dimension_size(node: ir.Node, op: Emitter, x: ir.Value) -> ir.Value:
    """Shape"""
    return scalar(op, lengths(op, x)[option(node, "dimension")], result_type(node))


@lowers("set_dimension_size")
def set_dimension_size(node: ir.Node, op: Emitter, x: ir.Value, size: ir.Value) -> ir.Value:
    """Slice"""
    return arrays.cut(op, x, {option(node, "dimension"): (0, entries(op, size)[0], 1)})


@lowers(
    "optimization_barrier",
    *("sdy.sharding_constraint", "sdy.reshard", "sdy.propagation_barrier", "sdy.sharding_group"),
    "sdy.data_flow_edge",
)
def unchanged(node: ir.Node, op: Emitter, *xs: ir.Value) -> Sequence[ir.Value]:
    """Nothing"""
    return xs if node.outputs else ()
