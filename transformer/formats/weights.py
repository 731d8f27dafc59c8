"""Weights that stay in their file until they are needed, and then stream in bounded memory."""

from __future__ import annotations

import itertools
import math
import mmap
import os
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from shardwright.errors import ShardwrightError

CHUNK = 1 << 20
ALIGNMENT = 4096
"""Large tensors start on a page in a data file, so that they can be mapped."""

_MOST_OPEN = 128

Write = Callable[[bytes | memoryview], object]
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


class BorrowedTensor(ir.LazyTensor):
    """A tensor in the caller's ModelProto, which renaming or serializing this one leaves alone."""

    def __init__(self, tensor: ir.TensorProtocol) -> None:
        shape = ir.Shape(tensor.shape.numpy(), frozen=True)
        super().__init__(lambda: tensor, tensor.dtype, shape, name=tensor.name)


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
    _stream([(tensor, out.write)])


def write_tensors(
    targets: Sequence[tuple[Path, int, ir.TensorProtocol]], advance: Callable[[float], None]
) -> None:
    """Write each tensor at an offset in an existing file. A source of many shares is read once."""
    groups: dict[int, list[tuple[Path, int, ir.TensorProtocol]]] = {}
    for target in targets:
        groups.setdefault(id(_source(target[2])), []).append(target)

    def write(group: Sequence[tuple[Path, int, ir.TensorProtocol]]) -> int:
        with ExitStack() as stack:
            files = [stack.enter_context(path.open("r+b")) for path, _, _ in group]
            for file, (_, offset, _) in zip(files, group, strict=True):
                file.seek(offset)
            _stream([(t, file.write) for file, (_, _, t) in zip(files, group, strict=True)])
        return sum(tensor.nbytes for _, _, tensor in group)

    batches = [g[i : i + _MOST_OPEN] for g in groups.values() for i in range(0, len(g), _MOST_OPEN)]
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 4))
    try:
        for written in pool.map(write, batches):
            advance(written)
    finally:
        pool.shutdown(cancel_futures=True)


def sample(tensor: ir.TensorProtocol) -> bytes:
    """A few bytes from across a tensor's source, which other weights are unlikely to have."""
    source = _source(tensor)
    if isinstance(source, StoredTensor):
        starts = range(0, max(source.nbytes - 64, 1), source.nbytes // 4 + 1)
        return b"".join(os.pread(source.file.descriptor, 64, source.offset + at) for at in starts)
    computed = isinstance(source, ir.LazyTensor) and not isinstance(source, BorrowedTensor)
    return b"" if computed else source.numpy().flat[:256].tobytes()


def _source(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return tensor.source if isinstance(tensor, TensorShare) else tensor


def _stream(outputs: Sequence[tuple[ir.TensorProtocol, Write]]) -> None:
    """Write tensors that all have one source."""
    source = _source(outputs[0][0])
    shape = source.shape.numpy()
    chosen = [
        t.selection if isinstance(t, TensorShare) else [None] * len(shape) for t, _ in outputs
    ]
    cut = [axis + 1 for each in chosen for axis, index in enumerate(each) if index is not None]
    outer = max(cut, default=0)
    width = math.prod(shape[outer:]) * source.dtype.bitwidth
    if not isinstance(source, StoredTensor) or (outer and width % 8):
        for tensor, write in outputs:
            write(tensor.tobytes())
    elif source.size:
        # Seen as bytes, with all that follows the last cut dimension as one.
        sinks = [([*s[:outer], None], write) for s, (_, write) in zip(chosen, outputs, strict=True)]
        buffer = memoryview(np.empty(min(CHUNK, source.nbytes), np.uint8).data)
        _scatter(source.file, source.offset, [*shape[:outer], -(-width // 8)], sinks, buffer)


def _scatter(
    file: DataFile,
    offset: int,
    shape: Sequence[int],
    sinks: Sequence[tuple[Selection, Write]],
    buffer: memoryview,
) -> None:
    row = math.prod(shape[1:])
    step = max(len(buffer) // row, 1)
    for start in range(0, shape[0], step):
        count = min(step, shape[0] - start)
        wanted: list[tuple[Selection, Write]] = []
        for (rows, *rest), write in sinks:
            if rows is not None:
                rows = rows[slice(*rows.searchsorted([start, start + count]))] - start
            if rows is None or len(rows):
                wanted.append(([rows, *rest], write))
        if wanted and row > len(buffer):
            inner = [(selection[1:], write) for selection, write in wanted]
            _scatter(file, offset + start * row, shape[1:], inner, buffer)
        elif wanted:
            file.read_into(buffer[: count * row], offset + start * row)
            block = np.frombuffer(buffer, np.uint8, count * row).reshape(count, *shape[1:])
            for selection, write in wanted:
                write(np.ascontiguousarray(_select(block, selection)).reshape(-1).data)


def aligned(offset: int, tensor: ir.TensorProtocol) -> int:
    """Where a tensor starts in a data file that is full up to `offset`."""
    return offset + -offset % (ALIGNMENT if tensor.nbytes >= CHUNK else 64)


class DataWriter:
    """Appends tensors to a data file, each once."""

    def __init__(self, out: BinaryIO, location: str) -> None:
        self._out, self._location = out, location
        self._written: dict[int, tuple[ir.TensorProtocol, int]] = {}

    def add(self, tensor: ir.TensorProtocol) -> ir.ExternalTensor:
        """Write a tensor, and return the reference that a model file holds in its place."""
        if id(tensor) not in self._written:
            self._out.write(bytes(aligned(self._out.tell(), tensor) - self._out.tell()))
            self._written[id(tensor)] = tensor, self._out.tell()
            write_tensor(tensor, self._out)
        return reference(tensor, self._location, self._written[id(tensor)][1])


def reference(tensor: ir.TensorProtocol, location: str, offset: int) -> ir.ExternalTensor:
    """What a model file says of a tensor whose bytes are elsewhere."""
    shape = ir.Shape(tensor.shape.numpy())
    return ir.ExternalTensor(
        location, offset, tensor.nbytes, tensor.dtype, shape=shape, name=tensor.name or ""
    )
