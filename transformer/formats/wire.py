"""Passing over the weights inside an ONNX file, which protobuf would load whole, and twice."""

from __future__ import annotations

import mmap
from collections.abc import Iterator, Sequence
from typing import BinaryIO

import onnx
import onnx_ir as ir

from shardwright.formats.weights import write_tensor
from shardwright.graph.values import SMALL

INSIDE = "\0inside"
"""The location given to a tensor whose bytes are in the model file itself."""

# Field numbers in onnx.proto: ModelProto.graph, GraphProto.initializer, TensorProto.raw_data.
_GRAPH, _INITIALIZER, _RAW_DATA = _PATH = 7, 5, 9
_FIXED_WIDTHS = {1: 8, 5: 4}


def _varint(data: mmap.mmap, at: int) -> tuple[int, int]:
    number = 0
    for shift in range(0, 70, 7):
        byte, at = data[at], at + 1
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number, at
    raise ValueError("a number without an end")


def _large_fields(
    data: mmap.mmap, at: int, end: int, wanted: int
) -> Iterator[tuple[int, int, int]]:
    """Where each large field of that number starts, where its payload does, and where it ends."""
    while at < end:
        start = at
        tag, at = _varint(data, at)
        if (kind := tag & 7) == 2:
            length, at = _varint(data, at)
            at += length
            if tag >> 3 == wanted and length > SMALL and at <= end:
                yield start, at - length, at
        else:
            at = _varint(data, at)[1] if kind == 0 else at + _FIXED_WIDTHS[kind]
    if at > end:
        raise ValueError("a field runs past the end")


def _header(field: int, length: int) -> bytes:
    encoded = bytearray([field << 3 | 2])
    while length >= 0x80:
        encoded.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*encoded, length])


def _without_weights(data: mmap.mmap, at: int, end: int, path: Sequence[int]) -> bytes:
    pieces = []
    for start, payload, stop in _large_fields(data, at, end, path[0]):
        pieces.append(data[at:start])
        if path[1:]:
            inner = _without_weights(data, payload, stop, path[1:])
            pieces += [_header(path[0], len(inner)), inner]
        else:
            where = onnx.TensorProto(data_location=onnx.TensorProto.EXTERNAL)
            for key, text in (
                ("location", INSIDE),
                ("offset", payload),
                ("length", stop - payload),
            ):
                where.external_data.add(key=key, value=str(text))
            # A `data_location` later in the message would override ours.
            return b"".join([*pieces, data[stop:end], where.SerializeToString()])
        at = stop
    return b"".join([*pieces, data[at:end]])


def read_skeleton(descriptor: int) -> onnx.ModelProto:
    """The model in a file, with each large initializer turned into a reference to `INSIDE`."""
    with mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ) as data:
        return onnx.ModelProto.FromString(_without_weights(data, 0, len(data), _PATH))


def write_with_weights(
    proto: onnx.ModelProto, weights: Sequence[tuple[str, ir.TensorProtocol]], out: BinaryIO
) -> None:
    """Write a model, with these further initializers streamed into it. `proto` loses its graph."""
    graph = proto.graph.SerializeToString()
    proto.ClearField("graph")
    heads = []
    for name, tensor in weights:
        about = onnx.TensorProto(name=name, data_type=tensor.dtype, dims=tensor.shape.numpy())
        head = about.SerializeToString() + _header(_RAW_DATA, tensor.nbytes)
        heads.append(_header(_INITIALIZER, len(head) + tensor.nbytes) + head)
    length = len(graph) + sum(map(len, heads)) + sum(tensor.nbytes for _, tensor in weights)
    out.write(proto.SerializeToString() + _header(_GRAPH, length) + graph)
    for head, (_, tensor) in zip(heads, weights, strict=True):
        out.write(head)
        write_tensor(tensor, out)
