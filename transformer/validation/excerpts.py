"""Some nodes of a model as a model of their own, whose weights stay in the files that hold them."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from shardwright.formats.weights import CHUNK, StoredTensor, reference, write_tensor
from shardwright.graph.nodes import reads
from shardwright.graph.values import SMALL

GIVEN = "::given"
"""After a value's name: the input that its readers take in its place."""


def name_of(value: ir.Value) -> str:
    """A value's name; empty for an output that a node omits."""
    return value.name or ""


def results_of(nodes: Iterable[ir.Node]) -> list[str]:
    """The names of all that some nodes make."""
    return [value.name for node in nodes for value in node.outputs if value.name]


class Excerpts:
    """Writes parts of one model as messages for onnxruntime."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self._nodes: dict[ir.Node, onnx.NodeProto] = {}
        self._weights: dict[ir.Value, onnx.TensorProto] = {}
        self._spill: IO[bytes] | None = None

    def build(
        self,
        nodes: Sequence[ir.Node],
        outputs: Iterable[ir.Value],
        known: Mapping[str, Any],
        forced: Collection[str] = (),
        *,
        declared: bool = False,
    ) -> onnx.ModelProto:
        """The model of these nodes. What they read from others is an input, typed as in `known`.

        Readers of a `forced` value read an input named with `GIVEN` instead. With `declared`, the
        shapes that the source states are kept, for onnxruntime to hold it to.
        """
        proto = onnx.ModelProto(ir_version=max(self.model.ir_version, 4))
        for domain, version in self.model.opset_imports.items():
            proto.opset_import.add(domain=domain, version=version)
        graph, outputs = proto.graph, list(outputs)
        graph.name = "excerpt"
        made = {value for node in nodes for value in node.outputs}
        needed = dict.fromkeys(value for node in nodes for value in reads(node))
        for node in nodes:
            if node not in self._nodes:
                self._nodes[node] = ir.serde.serialize_node(node)
            graph.node.append(self._nodes[node])
            if forced:
                redirect(graph.node[-1], forced)
        for value in needed | dict.fromkeys(outputs):
            name = name_of(value)
            if name in forced and value in needed:
                graph.input.append(_typed(name + GIVEN, known[name + GIVEN]))
            elif value in made:
                continue
            elif value.is_initializer() and name not in known:
                graph.initializer.append(self._weight(value))
            elif value.is_graph_input() and (declared or not isinstance(known[name], np.ndarray)):
                graph.input.append(ir.serde.serialize_value(value))
            else:
                graph.input.append(_typed(name, known[name]))
        for value in outputs:
            keep = declared and value.type is not None
            graph.output.append(
                ir.serde.serialize_value(value) if keep else onnx.ValueInfoProto(name=value.name)
            )
        return proto

    def _weight(self, value: ir.Value) -> onnx.TensorProto:
        if value not in self._weights:
            assert value.const_value is not None
            self._weights[value] = ir.serde.serialize_tensor(self._by_reference(value.const_value))
            self._weights[value].name = name_of(value)
        return self._weights[value]

    def _by_reference(self, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if tensor.dtype == ir.DataType.STRING or tensor.nbytes <= SMALL:
            return tensor
        if isinstance(tensor, StoredTensor) and _still_there(tensor):
            return reference(tensor, _from_root(tensor.file.path), tensor.offset)
        if tensor.nbytes < CHUNK:
            return tensor
        if self._spill is None:
            self._spill = tempfile.NamedTemporaryFile(prefix="shardwright-")  # noqa: SIM115
        offset = self._spill.seek(self._spill.tell() + -self._spill.tell() % 64)
        write_tensor(tensor, self._spill)  # type: ignore[arg-type]
        self._spill.flush()
        return reference(tensor, _from_root(Path(self._spill.name)), offset)


def _still_there(tensor: StoredTensor) -> bool:
    file = tensor.file
    return file.path.exists() and os.path.samestat(file.path.stat(), os.fstat(file.descriptor))


def _from_root(path: Path) -> str:
    resolved = path.resolve()
    return str(resolved.relative_to(resolved.anchor))


def _typed(name: str, example: Any) -> onnx.ValueInfoProto:
    is_sequence = isinstance(example, list)
    element = example[0] if is_sequence and example else example
    dtype = element.dtype if isinstance(element, np.ndarray) else np.dtype(np.float32)
    kind = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(dtype), None)
    if is_sequence:
        kind = helper.make_sequence_type_proto(kind)
    elif example is None:
        kind = helper.make_optional_type_proto(kind)
    return helper.make_value_info(name, kind)


def redirect(node: onnx.NodeProto, forced: Collection[str]) -> None:
    """Make a node, and its subgraphs, read the given values in place of the computed ones."""
    for index, name in enumerate(node.input):
        if name in forced:
            node.input[index] = name + GIVEN
    for attribute in node.attribute:
        for inner in attribute.g.node:
            redirect(inner, forced)
