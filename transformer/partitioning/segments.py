"""A segment as an ONNX file, and the data file that a device's segments share."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field

import onnx
import onnx_ir as ir

from shardwright.formats.onnx_writer import is_large
from shardwright.formats.weights import aligned, reference
from shardwright.graph.nodes import bodies, nested_graphs
from shardwright.graph.values import bits
from shardwright.manifest import SHARDINGS_KEY, STAMP_LENGTH, WEIGHTS
from shardwright.partitioning.cutting import Cut, stored_tensor
from shardwright.partitioning.describing import type_name
from shardwright.partitioning.items import LocalProgram
from shardwright.partitioning.widening import as_written, widen_bfloat16
from shardwright.sharding.spec import format_spec
from shardwright.sharding.tensor import Sharding


@dataclass
class Weights:
    """The tensors of one device, and where the large ones will lie in its data file."""

    offsets: dict[ir.Value, tuple[int, ir.TensorProtocol]] = field(default_factory=dict)
    end: int = STAMP_LENGTH
    sizes: dict[ir.Value, int] = field(default_factory=dict)

    def copy(self) -> Weights:
        """The same tensors, for a device to add its own to."""
        return Weights(dict(self.offsets), self.end, dict(self.sizes))

    def add(self, value: ir.Value, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        """The tensor as a segment holds it: itself, or a reference to the data file."""
        self.sizes[value] = -(-tensor.size * bits(tensor.dtype) // 8)
        if not is_large(tensor):
            return tensor
        if value not in self.offsets:
            self.offsets[value] = aligned(self.end, tensor), tensor
            self.end = self.offsets[value][0] + tensor.nbytes
        return reference(tensor, WEIGHTS, self.offsets[value][0])


@dataclass
class Template:
    """A segment's model, with blanks for the initializers that are each device's own."""

    proto: onnx.ModelProto
    blanks: list[tuple[onnx.TensorProto, ir.Value]]

    def filled(self, own: Mapping[ir.Value, ir.TensorProtocol], weights: Weights) -> bytes:
        """The file of the device that has those tensors."""
        for blank, value in self.blanks:
            _store(blank, blank.name, weights.add(value, as_written(value, own[value])))
        return self.proto.SerializeToString()


def _store(initializer: onnx.TensorProto, name: str, tensor: ir.TensorProtocol) -> None:
    if tensor.dtype == ir.DataType.STRING:  # Strings have no bytes for a lazy tensor to give.
        tensor = ir.StringTensor(tensor.numpy())
    initializer.Clear()
    ir.serde.serialize_tensor_into(initializer, tensor)
    initializer.name = name


def segment_template(
    cut: Cut, program: LocalProgram, model: ir.Model, weights: Weights
) -> Template:
    """An ordinary model that computes one segment. What all devices store goes into `weights`."""
    proto = onnx.ModelProto(ir_version=max(model.ir_version, 4), producer_name="shardwright")
    graph = proto.graph
    graph.name = model.graph.name or "main"
    domains = {""}
    for node in cut.nodes:
        domains.add(node.domain)
        for body in bodies(node):
            domains.update(inner.domain for inner in body.all_nodes())
            _store_nested(body, weights)
        _add_node(graph, node)
        # onnxruntime cannot infer these shapes itself, and its fusions need them.
        if node.domain or any(value in program.sizes for value in node.inputs):
            for value in node.outputs:
                if value.name and value.type is not None and value not in cut.outputs:
                    ir.serde.serialize_value_into(graph.value_info.add(), value)
    for domain, version in model.opset_imports.items():
        if domain in domains:
            proto.opset_import.add(domain=domain, version=version)
    blanks = []
    for value in cut.stored:
        tensor = stored_tensor(value)
        assert tensor is not None
        tensor = as_written(value, tensor)
        if value in program.own:
            blanks.append((graph.initializer.add(name=value.name, data_type=tensor.dtype), value))
        else:
            _store(graph.initializer.add(), value.name or "", weights.add(value, tensor))
    for values, infos in ((cut.inputs, graph.input), (cut.outputs, graph.output)):
        for value in values:
            type_name(value.type, value.name)
            ir.serde.serialize_value_into(infos.add(), value)
    widen_bfloat16(graph)
    _carry_as_float(graph, program.shardings)
    named = [*cut.inputs, *cut.stored, *(value for node in cut.nodes for value in node.outputs)]
    split = ((value.name, program.shardings.get(value.name or "")) for value in named)
    specs = {name: format_spec(sharding) for name, sharding in split if sharding is not None}
    proto.metadata_props.add(key=SHARDINGS_KEY, value=json.dumps(specs))
    return Template(proto, blanks)


def _add_node(graph: onnx.GraphProto, node: ir.Node) -> None:
    added = graph.node.add(
        op_type=node.op_type,
        name=node.name,
        domain=node.domain or None,
        input=["" if value is None else value.name or "" for value in node.inputs],
        output=[value.name or "" for value in node.outputs],
    )
    for attribute in node.attributes.values():
        ir.serde.serialize_attribute_into(added.attribute.add(), attribute)
    while added.output and not added.output[-1]:
        added.output.pop()


def _store_nested(body: ir.Graph, weights: Weights) -> None:
    for graph in nested_graphs(body):
        for value in graph.initializers.values():
            if value.const_value is not None:
                value.const_value = weights.add(value, value.const_value)
        for node in graph:
            if node.op_type == "Constant" and "value" in node.attributes:
                tensor = weights.add(node.outputs[0], node.attributes["value"].as_tensor())
                node.attributes.add(ir.AttrTensor("value", tensor))


def _carry_as_float(graph: onnx.GraphProto, shardings: Mapping[str, Sharding]) -> None:
    """Types that NumPy lacks cannot enter or leave a session. float32 holds them exactly.

    Partial results in float16 travel so too: a part may overflow where the whole does not.
    """
    for info in (*graph.input, *graph.output):
        kind = info.type.tensor_type
        native = not kind.elem_type or ir.DataType(kind.elem_type).numpy().isbuiltin == 1
        partial = info.name in shardings and shardings[info.name].unreduced
        if native and not (partial and kind.elem_type == onnx.TensorProto.FLOAT16):
            continue
        inner = f"{info.name}.{ir.DataType(kind.elem_type).name.lower()}"
        _rename(graph, info.name, inner)
        if any(info is entering for entering in graph.input):
            cast = onnx.helper.make_node("Cast", [info.name], [inner], to=kind.elem_type)
            graph.node.insert(0, cast)
        else:
            cast = onnx.helper.make_node("Cast", [inner], [info.name], to=onnx.TensorProto.FLOAT)
            graph.node.append(cast)
        kind.elem_type = onnx.TensorProto.FLOAT


def _rename(graph: onnx.GraphProto, old: str, new: str) -> None:
    for tensor in graph.initializer:
        tensor.name = new if tensor.name == old else tensor.name
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [new if name == old else name for name in names]
        for attribute in node.attribute:
            for body in (attribute.g, *attribute.graphs):
                _rename(body, old, new)
