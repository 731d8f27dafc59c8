"""Keys that are equal where nodes compute the same from their operands, whatever the names."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence

import onnx_ir as ir

from shardwright.graph.nodes import all_values, bodies, captured, reads
from shardwright.graph.values import SMALL, MissingTensor, dims

_KIND = ir.AttributeType


def type_key(value: ir.Value | None) -> Hashable:
    """A value's element type and static sizes."""
    if value is None:
        return None
    if (sizes := dims(value)) is None:
        return value.dtype, None
    return value.dtype, tuple([s if isinstance(s, int) else None for s in sizes])


def tensor_key(tensor: ir.TensorProtocol) -> Hashable:
    """A tensor's contents, bit for bit. A large one is not read, and equals only itself."""
    dtype, shape = tensor.dtype, tensor.shape.numpy()  # A parsed tensor makes these anew each time.
    if dtype == ir.DataType.STRING:
        return shape, tuple(tensor.numpy().flat)
    small = math.prod(shape) * dtype.itemsize <= SMALL and type(tensor) is not MissingTensor
    return dtype, shape, tensor.tobytes() if small else id(tensor)


def node_key(node: ir.Node) -> Hashable:
    """A node's op, attributes and subgraphs, and the types of its operands and results."""
    subgraphs = bodies(node)
    # Subgraphs and what they capture are listed in the attributes' order, which then matters.
    attributes = node.attributes.items() if subgraphs else sorted(node.attributes.items())
    return (
        node.op_identifier(),
        tuple([(name, _attribute_key(attribute)) for name, attribute in attributes]),
        tuple([graph_key(body, captured(node)) for body in subgraphs]),
        tuple([type_key(value) for value in node.inputs]),
        tuple([type_key(value) if value.name else None for value in node.outputs]),
    )


def wiring_key(nodes: Sequence[ir.Node]) -> Hashable:
    """The nodes' keys, and which of them reads which one's result."""
    number = {value: i for i, value in enumerate(v for node in nodes for v in node.outputs)}
    return tuple([(node_key(n), tuple([number.get(v) for v in reads(n)])) for n in nodes])


def graph_key(graph: ir.Graph, outer: Sequence[ir.Value] = ()) -> Hashable:
    """All that a graph computes from its inputs and from the `outer` values that it captures."""
    number = {value: index for index, value in enumerate([*outer, *all_values(graph)])}
    weights = [value.const_value for value in graph.initializers.values()]
    return (
        tuple(map(type_key, graph.inputs)),
        tuple([None if tensor is None else tensor_key(tensor) for tensor in weights]),
        tuple([(node_key(node), tuple([number[v] for v in reads(node)])) for node in graph]),
        tuple([number[value] for value in graph.outputs]),
    )


def _attribute_key(attribute: ir.Attr) -> Hashable:
    if attribute.is_ref():
        return attribute.ref_attr_name
    match attribute.type:
        case _KIND.TENSOR:
            return tensor_key(attribute.value)
        case _KIND.TENSORS:
            return tuple(map(tensor_key, attribute.value))
        case _KIND.GRAPH | _KIND.GRAPHS:
            return None  # see `graph_key`
    return attribute.type, repr(attribute.value)  # as text, -0.0 is not 0.0, and NaN is NaN
