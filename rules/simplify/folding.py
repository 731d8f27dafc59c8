"""Computing now what is the same on every call."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from shardwright.graph.builder import Builder
from shardwright.graph.internals import use_count
from shardwright.graph.nodes import bodies, is_random, permutation
from shardwright.graph.values import bits, constant, dims, nbytes, sharding_of, stored
from shardwright.rewriting.rule import ANY_OP, Replacement, rule
from shardwright.rules.inlining import paste
from shardwright.rules.simplify.evaluation import evaluate
from shardwright.rules.simplify.layout import RESHAPES

FREE_BYTES = 128
"""A result this small, such as a shape, takes no more room in a file than the node that made it."""
MOST_BYTES = 64 << 20
"""Operands up to this size are read to fold a node."""

# A quantized model keeps its pairs of these: they tell a back end what to run in integers.
_KEPT = frozenset({"Constant", "Identity", "QuantizeLinear", "DequantizeLinear"})
_SIZED_BY_DATA = frozenset({"NonZero", "Unique", "Compress"})


@rule(ANY_OP)
def fold_shapes(node: ir.Node, op: Builder) -> Replacement:
    """Shape arithmetic on static sizes becomes a constant."""
    result = node.outputs[0] if len(node.outputs) == 1 else None
    if result is None or not node.inputs or (array := constant(result)) is None:
        return None
    if array.nbytes > FREE_BYTES + _freed(node) or _is_annotated(node):
        return None
    return op.constant(array, dtype=result.dtype)


@rule("If")
def take_known_branch(node: ir.Node, op: Builder) -> Replacement:
    """An If on a constant becomes the branch that it takes."""
    condition = constant(node.inputs[0])
    if condition is None or condition.size != 1:
        return None
    branch = node.attributes["then_branch" if condition.item() else "else_branch"]
    return None if branch.is_ref() else paste(branch.as_graph(), [], op)


@rule(ANY_OP)
def fold_constants(node: ir.Node, op: Builder) -> Replacement:
    """A node of constants becomes its results, unless they are larger than what they free."""
    if node.op_type in _KEPT or not node.inputs:
        return None
    tensors = []
    for value in node.inputs:
        tensors.append(stored(value))
        if value is not None and tensors[-1] is None:
            return None
    if bodies(node) or is_random(node) or _is_annotated(node):
        return None
    if any(attribute.is_ref() for attribute in node.attributes.values()):
        return None
    room = max(_freed(node), FREE_BYTES)
    if (expected := _result_bytes(node)) is None or expected > room:
        return None
    if tensors[0] is not None and (moved := _rearranged(node, tensors[0])) is not None:
        return op.constant(moved)
    if sum(nbytes(value) for value in filter(None, node.inputs)) > MOST_BYTES:
        return None
    arrays = evaluate(node, tensors)
    if arrays is None or sum(array.nbytes for array in arrays if array is not None) > room:
        return None
    return [None if array is None else op.constant(ir.Tensor(array)) for array in arrays]


def _is_annotated(node: ir.Node) -> bool:
    return any(value is not None and sharding_of(value) is not None for value in node.inputs)


def _freed(node: ir.Node) -> int:
    """The bytes of the constants that only this node reads."""
    operands = {x for x in node.inputs if x is not None and use_count(x) <= len(node.inputs)}
    own = (x for x in operands if x.consumers() == (node,) and not x.is_graph_output())
    return sum(nbytes(value) for value in own if stored(value) is not None)


def _result_bytes(node: ir.Node) -> int | None:
    """The size of the results; 0 if computing them will tell at little cost; else None."""
    shapes = [dims(value) for value in node.outputs if value.name]
    if all(sizes is not None and all(isinstance(s, int) for s in sizes) for sizes in shapes):
        return sum(nbytes(value) for value in node.outputs if value.name)
    if node.op_type == "Range":
        start, limit, step = (float(np.sum(constant(x) or 0)) for x in node.inputs)
        count = (limit - start) / step if step else math.inf
        return int(count) * bits(node.outputs[0].dtype) // 8 if math.isfinite(count) else None
    return 0 if node.op_type in _SIZED_BY_DATA else None


def _rearranged(node: ir.Node, source: ir.TensorProtocol) -> ir.TensorProtocol | None:
    """A weight in another shape or order. It is read only when the model is written."""
    if node.op_type not in (*RESHAPES, "Transpose") or source.dtype == ir.DataType.STRING:
        return None
    shape = ir.Shape(node.outputs[0].shape or ())
    order = permutation(node) if node.op_type == "Transpose" else None
    if math.prod(shape.numpy()) != source.size:
        return None

    def read() -> ir.TensorProtocol:
        array = source.numpy() if order is None else source.numpy().transpose(order)
        return ir.Tensor(np.ascontiguousarray(array).reshape(shape.numpy()), source.dtype)

    return read() if source.nbytes <= 1 << 16 else ir.LazyTensor(read, source.dtype, shape)
