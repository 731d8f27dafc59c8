"""Reading ONNX, with weights left in their files."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from shardwright.errors import ShardwrightError
from shardwright.formats.annotations.translating import deserialize, read_annotations
from shardwright.formats.soundness import (
    check_node_count,
    check_signatures,
    check_structure,
    too_deep,
)
from shardwright.formats.weights import BorrowedTensor, DataFile, StoredTensor
from shardwright.formats.wire import INSIDE, read_skeleton
from shardwright.graph.internals import attributes_of, listed
from shardwright.graph.nodes import all_graphs, stamp_versions
from shardwright.graph.values import MissingTensor

EXTERNAL = "shardwright.external"
"""Set in a main graph's `meta` if its weights came from a separate file."""
SOURCE_FILES = "shardwright.source_files"
"""In a main graph's `meta`: the model file that it came from, then its data files, resolved."""

_LOOKALIKES = {
    b"version https://git-lfs": "a Git LFS pointer. Fetch the file itself with `git lfs pull`",
    b"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint. Export it with torch.onnx.export",
    b"\x80\x02": "a pickle, such as a PyTorch checkpoint. Export it with torch.onnx.export",
    b"GGUF": "a GGUF file. Export the model to ONNX",
    b"{": "JSON. Give the model file, or for a manifest the folder that holds it",
    b"\x89HDF": "an HDF5 file, such as a Keras model. Export the model to ONNX",
    b"\x1f\x8b": "a gzip archive. Unpack it, and give the model inside",
    b"<": "a web page. Download the model file itself",
}


def read_onnx(path: Path) -> ir.Model:
    """The model in a binary ONNX file."""
    file = DataFile(path)
    try:
        proto = read_skeleton(file.descriptor)
    except (ValueError, KeyError, IndexError, DecodeError) as error:
        if "depth" in str(error).lower():
            raise too_deep(str(path)) from None
        proto = None
    if proto is None or not proto.HasField("graph"):
        raise ShardwrightError(f"{path} is {_what_instead(file)}.")
    return from_proto(proto, path, file)


def _what_instead(file: DataFile) -> str:
    head = os.pread(file.descriptor, 64, 0)
    if not head:
        return "empty. Download or export the model again"
    if head[8:10] == b'{"':
        return "a safetensors file, which has weights but no graph. Export the model to ONNX"
    other = (what for magic, what in _LOOKALIKES.items() if head.startswith(magic))
    return next(other, "not an ONNX model, or is cut short. Download or export it again")


def read_onnx_text(path: Path) -> ir.Model:
    """The model in a file of ONNX's text syntax."""
    try:
        proto = onnx.parser.parse_model(path.read_text(encoding="utf-8-sig"))
    except (onnx.parser.ParseError, UnicodeDecodeError) as error:
        raise ShardwrightError(f"{path} is not in ONNX's text syntax: {error}") from None
    return from_proto(proto, path)


def from_proto(
    proto: onnx.ModelProto, path: Path | None = None, file: DataFile | None = None
) -> ir.Model:
    """The IR of a model. Without a path, external data is looked for in the working folder."""
    where = str(path or "the model")
    check_node_count(len(proto.graph.node), where)
    for tensor in proto.graph.initializer if path else ():
        _check_length(tensor, where)
    if proto.graph.sparse_initializer:
        raise ShardwrightError(f"{where} has sparse initializers. Export it with dense weights.")
    try:
        model = deserialize(proto, owned=path is not None)
    except (ir.serde.SerdeError, ValueError) as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise ShardwrightError(f"{where} is not a valid ONNX model: {cause}") from error
    for value, declared in zip(model.graph.inputs, proto.graph.input, strict=True):
        if value.is_graph_output():  # onnx-ir lets the output's declaration replace the input's.
            ir.serde.deserialize_value_info_proto(declared, value)
    adopt(model, path, file)
    check_signatures(model, where)
    return model


def _check_length(tensor: onnx.TensorProto, where: str) -> None:
    """Refuse a weight inside the file that has fewer, or more, elements than its shape says."""
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        return
    count = math.prod(tensor.dims)
    try:
        dtype = ir.DataType(tensor.data_type)
        if tensor.HasField("raw_data"):
            right = len(tensor.raw_data) == -(-count * dtype.bitwidth // 8)
        else:
            listed = len(getattr(tensor, onnx.helper.tensor_dtype_to_field(dtype)))
            packed = dtype != ir.DataType.STRING and (dtype.bitwidth < 8 or "COMPLEX" in dtype.name)
            right = listed == count or (packed and 0 < listed <= 2 * count <= 8 * listed)
    except (ValueError, KeyError, TypeError):
        right = False
    if not right:
        raise ShardwrightError(
            f"{where}: the data of the weight {tensor.name!r} does not fit its type and its shape "
            f"{list(tensor.dims)}. Export the model again."
        )


def adopt(model: ir.Model, path: Path | None = None, file: DataFile | None = None) -> None:
    """Bring an IR model, in place, into the form that the rest of the library expects."""
    if "ai.onnx" in model.opset_imports:
        model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
    check_structure(model, str(path or "the model"))
    stamp_versions(model)
    if model.ir_version < 4:  # Every initializer had to be listed as an input then.
        inputs = [value for value in model.graph.inputs if not value.is_initializer()]
        model.graph.inputs.clear()
        model.graph.inputs.extend(inputs)
    files = {INSIDE: file} if file else {}

    def opened(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if path is None and isinstance(tensor, ir.serde.TensorProtoTensor):
            return BorrowedTensor(tensor)
        if type(tensor) is ir.serde.TensorProtoTensor or not isinstance(tensor, ir.ExternalTensor):
            return tensor
        if tensor.location != INSIDE:
            model.graph.meta[EXTERNAL] = True
        return _open(tensor, path or Path(tensor.base_dir) / "the model", files)

    replace_tensors(model, opened)
    read_annotations(model, str(path or "the model"))
    if path is not None:
        data = (opened.path for name, opened in files.items() if name != INSIDE)
        model.graph.meta[SOURCE_FILES] = (path.resolve(), *data)


def _open(tensor: ir.ExternalTensor, model: Path, files: dict[str, DataFile]) -> ir.TensorProtocol:
    location = os.fspath(tensor.location)
    about = f"{model}: the weight {tensor.name!r} is stored in {location!r}"
    if location not in files:
        # In the Hugging Face cache both files are links into one folder of blobs.
        folders = model.parent.resolve(), model.resolve().parent
        data = None if "\0" in location else (model.parent / location).resolve()
        if data is None or not any(map(data.is_relative_to, folders)):
            raise ShardwrightError(
                f"{about}, outside the model's folder. Put the data file beside the model."
            )
        if not data.is_file():
            return MissingTensor(tensor, f"{about}, which is missing. Put it beside the model.")
        files[location] = DataFile(data)
    file, offset = files[location], tensor.offset or 0
    if offset < 0 or tensor.nbytes < 0 or tensor.length not in (None, tensor.nbytes):
        raise ShardwrightError(
            f"{model}: the weight {tensor.name!r} needs {tensor.nbytes} bytes, but the file gives "
            f"it {tensor.length} at offset {offset}. Export the model again."
        )
    if offset + tensor.nbytes > file.size:
        return MissingTensor(tensor, f"{about}, which is cut short. Download or export it again.")
    return StoredTensor(file, offset, tensor)


def replace_tensors(
    model: ir.Model, change: Callable[[ir.TensorProtocol], ir.TensorProtocol]
) -> None:
    """Pass every initializer and tensor attribute through `change`."""
    for graph in all_graphs(model):
        for value in graph.initializers.values():
            if value.const_value is not None:
                value.const_value = change(value.const_value)
        for node in filter(attributes_of, listed(graph)):
            for attribute in list(attributes_of(node).values()):
                if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                    tensor = change(attribute.value)
                    if tensor is not attribute.value:
                        node.attributes.add(ir.AttrTensor(attribute.name, tensor))


def tensors(model: ir.Model) -> list[ir.TensorProtocol]:
    """Every initializer and tensor attribute, each once."""
    found: dict[int, ir.TensorProtocol] = {}
    replace_tensors(model, lambda tensor: found.setdefault(id(tensor), tensor))
    return list(found.values())


def require_weights(model: ir.Model) -> None:
    """Refuse a model whose data file is missing or short, before any long work."""
    for tensor in tensors(model):
        if isinstance(tensor, MissingTensor):
            raise ShardwrightError(tensor.problem)
