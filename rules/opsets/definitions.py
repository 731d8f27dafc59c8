"""Expanding an op into the function body by which the standard defines it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx
import onnx_ir as ir

from shardwright.graph.builder import Builder
from shardwright.graph.nodes import operand, opset, schema
from shardwright.graph.shapes.inference import infer_node
from shardwright.rules.inlining import paste


def expand_definition(node: ir.Node, op: Builder) -> Sequence[ir.Value | None] | None:
    """Build the standard's body for a node, at the opset that the body is written in."""
    definition = schema(node.op_type, opset(node))
    if definition is None or (proto := _body(node, definition)) is None:
        return None
    wanted = {name: old for name, old in zip(proto.output, node.outputs, strict=False) if old.name}
    proto.output[:] = wanted  # a body defines only the optional results that the node asks for
    function = ir.serde.deserialize_function(proto)
    settings = {
        name: ir.serde.deserialize_attribute(attribute.default_value)
        for name, attribute in definition.attributes.items()
        if attribute.default_value.type
    }
    settings.update(node.attributes)
    for inner in function.all_nodes():
        inner.version = function.opset_imports.get("", definition.since_version)
        inner.name = f"{node.name or node.op_type}/{inner.op_type}"
        for value in inner.outputs:
            value.name = value.name and f"{node.outputs[0].name}/{value.name}"
    first = len(op.nodes)
    operands = [operand(node, index) for index in range(len(function.inputs))]
    results = dict(zip(wanted.values(), paste(function.graph, operands, op, settings), strict=True))
    for inner in op.nodes[first:]:
        infer_node(inner)
    return [results.get(old) for old in node.outputs]


def _body(node: ir.Node, definition: Any) -> onnx.FunctionProto | None:
    """The oldest body, which has the least to be converted in its turn."""
    generated = b""
    if versions := definition.context_dependent_function_opset_versions:
        try:
            generated = definition.get_context_dependent_function_with_opset_version(
                min(versions),
                ir.serde.serialize_node(node).SerializeToString(),
                [_type_proto(value).SerializeToString() for value in node.inputs],
            )
        except (RuntimeError, ValueError, onnx.shape_inference.InferenceError):
            return None  # the standard has no body for these types or settings
    elif versions := definition.function_opset_versions:
        generated = definition.get_function_with_opset_version(min(versions))
    return onnx.FunctionProto.FromString(generated) if generated else None


def _type_proto(value: ir.Value | None) -> onnx.TypeProto:
    return onnx.TypeProto() if value is None else ir.serde.serialize_value(value).type
