"""Weights that stay in their file until they are needed, and then stream in bounded memory."""

from __future__ import annotations

import itertools
import math
import mmap
import os
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from shardwright.errors import ShardwrightError

CHUNK = 1 << 20
ALIGNMENT = 4096
"""Large tensors start on a page in a data file, so that they can be mapped."""

Selection = Sequence[NDArray[np.int64] | None]
"""For each dimension, the increasing positions to keep, or None for all."""


class DataFile:
    """An open file of weights. It stays readable if its name is later replaced or removed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        self.size = os.fstat(self.descriptor).st_size

    def read_into(self, buffer: memoryview, offset: int) -> None:
        """Fill the buffer from that position."""
        while buffer:
            if not (count := os.preadv(self.descriptor, [buffer], offset)):
                raise ShardwrightError(f"{self.path} became shorter while it was being read.")
            buffer, offset = buffer[count:], offset + count


class StoredTensor(ir.LazyTensor):
    """A tensor in a file. Its array is a map of the file, released with the array."""

    def __init__(self, file: DataFile, offset: int, like: ir.TensorProtocol) -> None:
        dtype, shape = like.dtype, ir.Shape(like.shape.numpy(), frozen=True)
        length = like.nbytes

        def mapped() -> ir.TensorProtocol:
            skip = offset % mmap.ALLOCATIONGRANULARITY
            raw = np.empty(0, np.uint8)
            if length:
                view = mmap.mmap(
                    file.descriptor, skip + length, offset=offset - skip, access=mmap.ACCESS_READ
                )
                raw = np.frombuffer(view, np.uint8, length, skip)
            if dtype.bitwidth < 8:
                return ir.PackedTensor(raw, dtype, shape=shape)
            return ir.Tensor(raw.view(dtype.numpy()).reshape(shape.numpy()), dtype)

        super().__init__(mapped, dtype, shape, name=like.name, doc_string=like.doc_string)
        self.file, self.offset = file, offset


class TensorShare(ir.LazyTensor):
    """Some positions of each dimension of another tensor."""

    def __init__(self, source: ir.TensorProtocol, selection: Selection) -> None:
        kept = zip(source.shape.numpy(), selection, strict=True)
        shape = ir.Shape([size if index is None else len(index) for size, index in kept])

        def selected() -> ir.TensorProtocol:
            array = _select(source.numpy(), selection)
            if source.dtype == ir.DataType.STRING:
                return ir.StringTensor(array)
            return ir.Tensor(np.ascontiguousarray(array).reshape(array.shape), source.dtype)

        super().__init__(selected, source.dtype, shape, name=source.name)
        self.source, self.selection = source, selection


def _select(array: NDArray[Any], selection: Selection) -> NDArray[Any]:
    for axis, index in enumerate(selection):
        if index is None:
            continue
        runs = [array[(slice(None),) * axis + (slice(a, b),)] for a, b in _runs(index)[:17]]
        if len(runs) == 1:
            array = runs[0]
        else:
            array = np.concatenate(runs, axis) if 1 < len(runs) < 17 else array.take(index, axis)
    return array


def _runs(index: NDArray[np.int64]) -> list[tuple[int, int]]:
    """Increasing positions as ranges."""
    if len(index) == 0 or index[-1] - index[0] == len(index) - 1:
        return [(int(index[0]), int(index[-1]) + 1)] if len(index) else []
    edges = [0, *(np.flatnonzero(np.diff(index) != 1) + 1), len(index)]
    return [(int(index[a]), int(index[b - 1]) + 1) for a, b in itertools.pairwise(edges)]


def write_tensor(tensor: ir.TensorProtocol, out: BinaryIO) -> None:
    """Write a tensor's bytes. A stored tensor, or a share of one, passes through a small buffer."""
    source: ir.TensorProtocol = tensor
    selection: Selection = ()
    if isinstance(tensor, TensorShare):
        source, selection = tensor.source, tensor.selection
    if not isinstance(source, StoredTensor):
        out.write(tensor.tobytes())
    elif source is tensor:
        _copy(source.file, source.offset, source.nbytes, out)
    elif tensor.size:
        view = _as_bytes(source, selection)
        if view is None:
            out.write(tensor.tobytes())
        else:
            for block in _blocks(source.file, source.offset, *view, memoryview(bytearray(CHUNK))):
                out.write(block)


def _copy(file: DataFile, offset: int, length: int, out: BinaryIO) -> None:
    buffer = memoryview(bytearray(min(length, CHUNK)))
    for start in range(0, length, CHUNK):
        block = buffer[: min(CHUNK, length - start)]
        file.read_into(block, offset + start)
        out.write(block)


def _as_bytes(source: StoredTensor, selection: Selection) -> tuple[list[int], Selection] | None:
    """The tensor as an array of bytes with the same selection, unless that would cut a byte."""
    last = max((i for i, index in enumerate(selection) if index is not None), default=0)
    shape = source.shape.numpy()
    width = math.prod(shape[last + 1 :]) * source.dtype.bitwidth
    if width % 8:
        return None
    return [*shape[: last + 1], width // 8], [*selection[: last + 1], None]


def _blocks(
    file: DataFile, offset: int, shape: list[int], selection: Selection, buffer: memoryview
) -> Iterator[memoryview]:
    row = math.prod(shape[1:])
    runs = [(0, shape[0])] if selection[0] is None else _runs(selection[0])
    if row > CHUNK:
        for index in itertools.chain(*itertools.starmap(range, runs)):
            yield from _blocks(file, offset + index * row, shape[1:], selection[1:], buffer)
        return
    for first, last in runs:
        for start in range(first, last, CHUNK // row):
            block = buffer[: min(CHUNK // row, last - start) * row]
            file.read_into(block, offset + start * row)
            rows = np.frombuffer(block, np.uint8).reshape(-1, *shape[1:])
            yield np.ascontiguousarray(_select(rows, [None, *selection[1:]])).data


class DataWriter:
    """Appends tensors to a data file, each once."""

    def __init__(self, out: BinaryIO, location: str) -> None:
        self._out, self._location = out, location
        self._written: dict[int, tuple[ir.TensorProtocol, int]] = {}

    def add(self, tensor: ir.TensorProtocol) -> ir.ExternalTensor:
        """Write a tensor, and return the reference that a model file holds in its place."""
        if id(tensor) not in self._written:
            alignment = ALIGNMENT if tensor.nbytes >= CHUNK else 64
            self._out.write(bytes(-self._out.tell() % alignment))
            self._written[id(tensor)] = tensor, self._out.tell()
            write_tensor(tensor, self._out)
        return reference(tensor, self._location, self._written[id(tensor)][1])


def reference(tensor: ir.TensorProtocol, location: str, offset: int) -> ir.ExternalTensor:
    """What a model file says of a tensor whose bytes are elsewhere."""
    shape = ir.Shape(tensor.shape.numpy())
    return ir.ExternalTensor(
        location, offset, tensor.nbytes, tensor.dtype, shape=shape, name=tensor.name or ""
    )
