"""Writing ONNX, with weights streamed from wherever they are."""

from __future__ import annotations

from pathlib import Path

import onnx
import onnx_ir as ir

from shardwright import progress
from shardwright.errors import ShardwrightError
from shardwright.formats.annotations.translating import write_annotations
from shardwright.formats.onnx_reader import EXTERNAL, replace_tensors, tensors
from shardwright.formats.weights import DataWriter
from shardwright.formats.wire import write_with_weights
from shardwright.graph.nodes import all_nodes
from shardwright.graph.values import DECLARED, SMALL, stored

LARGEST_FILE = 2**31 - 2**26
"""Bytes of weights that fit in one protobuf message, with room for the graph."""


def is_large(tensor: ir.TensorProtocol) -> bool:
    """Whether a tensor is streamed, and may live in a data file."""
    return tensor.dtype != ir.DataType.STRING and tensor.nbytes > SMALL


def write_onnx(model: ir.Model, path: Path, external_data: bool | None = None) -> None:
    """Write a model, which this consumes, with its weights inside or in `<name>.data`.

    Unless told, weights go outside if they came from outside, or would not fit.
    """
    weight = sum(tensor.nbytes for tensor in tensors(model) if is_large(tensor))
    if external_data is None:
        external_data = weight > LARGEST_FILE or bool(model.graph.meta.get(EXTERNAL))
    if not external_data and weight > LARGEST_FILE:
        raise ShardwrightError(
            f"{path.name} would hold {weight:,} bytes of weights, and one ONNX file holds 2 GB. "
            "Use external data."
        )
    _restore_interface(model)
    with progress.task(f"Writing {path.name}", weight) as advance, path.open("wb") as out:
        if external_data and weight:
            with path.with_name(f"{path.name}.data").open("wb") as data:
                writer = DataWriter(data, f"{path.name}.data")

                def moved(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
                    if not is_large(tensor):
                        return tensor
                    advance(tensor.nbytes)
                    return writer.add(tensor)

                replace_tensors(model, moved)
            out.write(ir.serde.serialize_model(model).SerializeToString())
            return
        weights = []
        for name, value in list(model.graph.initializers.items()):
            if value.const_value is not None and is_large(value.const_value):
                weights.append((name, value.const_value))
                model.graph.initializers.pop(name)
        write_with_weights(ir.serde.serialize_model(model), weights, out)


def write_onnx_text(model: ir.Model, path: Path) -> None:
    """Write a model, which this consumes, in ONNX's text syntax."""
    # The printer drops the defaults of a function's attributes, so each call spells them out.
    for node in all_nodes(model):
        if (called := model.functions.get(node.op_identifier())) is not None:
            for name, default in called.attributes.items():
                if default.value is not None and name not in node.attributes:
                    node.attributes.add(default)
    proto = to_proto(model)
    for function in proto.functions:
        function.attribute.extend(default.name for default in function.attribute_proto)
    path.write_text(onnx.printer.to_text(proto), encoding="utf-8")


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """A model, which this consumes, as one message with its weights inside."""
    if sum(tensor.nbytes for tensor in tensors(model) if is_large(tensor)) > LARGEST_FILE:
        raise ShardwrightError("the model's weights exceed 2 GB. Save it as a .onnx file.")
    _restore_interface(model)
    return ir.serde.serialize_model(model)


def _restore_interface(model: ir.Model) -> None:
    write_annotations(model)
    graph = model.graph
    graph.name = graph.name or "main"
    for value in graph.outputs:
        if value.shape is None:
            value.shape = value.meta.get(DECLARED)
    for node in graph if model.opset_imports.get("", 9) < 9 else ():
        # Before opset 9 the standard lets a Constant node hold only floats.
        tensor = stored(value := node.outputs[0])
        if (
            tensor is not None
            and not tensor.dtype.is_floating_point()
            and not value.is_graph_output()
        ):
            initializer = ir.val(value.name, tensor.dtype, tensor.shape.numpy(), const_value=tensor)
            value.replace_all_uses_with(initializer)
            graph.remove(node)
            graph.register_initializer(initializer)
    if model.ir_version < 4:
        graph.inputs.extend([v for v in graph.initializers.values() if not v.is_graph_input()])
