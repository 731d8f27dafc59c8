"""Inputs and outputs that a user recorded: .npz files, and ONNX's test_data_set folders."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from shardwright.arrays import read_arrays
from shardwright.errors import ShardwrightError, nearest
from shardwright.files import PathLike
from shardwright.graph.values import describe
from shardwright.validation.comparing import is_float
from shardwright.validation.excerpts import name_of
from shardwright.validation.sessions import Values

Recording: TypeAlias = "PathLike | Mapping[str, Any]"
Recordings: TypeAlias = "Recording | Sequence[Recording]"
Side = Literal["input", "output"]


def read_recordings(
    source: Recordings, side: Side, ports: Sequence[ir.Value]
) -> list[tuple[str, Values]]:
    """Each set of values with a label. Folders are read in the order of their names."""
    if isinstance(source, Mapping):
        return [(f"the given {side}s", dict(source))]
    if isinstance(source, list | tuple) and source:
        sets = [each for item in source for each in read_recordings(item, side, ports)]
        return [
            (f"given set {i + 1}" if label.startswith("the given") and sets[1:] else label, values)
            for i, (label, values) in enumerate(sets)
        ]
    if not isinstance(source, str | os.PathLike):
        raise ShardwrightError(
            f"the {side}s must be a dictionary of arrays, a path, or a list of these."
        )
    path = Path(source)
    if not path.is_dir():
        return [(path.name, read_arrays(path))]
    if folders := _data_sets(path):
        return [(folder.name, _read_protos(folder, side, ports)) for folder in folders]
    if not (files := sorted(path.glob("*.npz"), key=_natural)):
        raise ShardwrightError(f"{path} holds no .npz file and no test_data_set folder.")
    return [(file.name, read_arrays(file)) for file in files]


def holds_inputs(source: Recordings | None) -> bool:
    """Whether recorded outputs are ONNX's test data, which has their inputs too."""
    if isinstance(source, list | tuple):
        return bool(source) and all(map(holds_inputs, source))
    return isinstance(source, str | os.PathLike) and bool(_data_sets(Path(source)))


def _data_sets(path: Path) -> list[Path]:
    """The folder itself if it is one of ONNX's sets of test data, or else those inside it."""
    if any(path.glob("input_*.pb")) or any(path.glob("output_*.pb")):
        return [path]
    return sorted(filter(Path.is_dir, path.glob("test_data_set_*")), key=_natural)


def _natural(path: Path) -> list[int | str]:
    return [int(p) if i % 2 else p for i, p in enumerate(re.split(r"([0-9]+)", path.name))]


def _read_protos(folder: Path, side: Side, ports: Sequence[ir.Value]) -> Values:
    files, values = sorted(folder.glob(f"{side}_*.pb"), key=_natural), {}
    if len(files) > len(ports):
        raise ShardwrightError(f"{folder} has {len(files)} {side}s, and the model {len(ports)}.")
    names = {port.name for port in ports}
    for file, port in zip(files, ports, strict=False):
        try:
            name, value = _read_proto(file.read_bytes(), port.type)
        except (OSError, DecodeError, ValueError, TypeError, KeyError) as error:
            raise ShardwrightError(f"cannot read {file}: {error}. Record it again.") from None
        values[name if name in names else name_of(port)] = value
    return values


def _read_proto(data: bytes, kind: ir.TypeProtocol | None) -> tuple[str, Any]:
    if isinstance(kind, ir.SequenceType):
        return "", numpy_helper.to_list(onnx.SequenceProto.FromString(data))
    if isinstance(kind, ir.OptionalType):
        return "", numpy_helper.to_optional(onnx.OptionalProto.FromString(data))
    tensor = onnx.TensorProto.FromString(data)
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        raise ValueError("its data is in another file")
    return tensor.name, numpy_helper.to_array(tensor)


def conformed(label: str, values: Values, side: Side, ports: Sequence[ir.Value]) -> Values:
    """Recorded values under the model's names and in its types. `arr_0` is the first port."""
    known = {name_of(port): port for port in ports}
    by_place = {f"arr_{index}": name for index, name in enumerate(known)}
    result = {}
    for key, value in values.items():
        name = key if key in known else by_place.get(key)
        if name is None:
            raise ShardwrightError(
                f"{label}: the model has no {side} {key!r}. {nearest(str(key), known)}"
            )
        result[name] = _conformed(label, value, known[name], side)
    return result


def _conformed(label: str, value: Any, port: ir.Value, side: Side) -> Any:
    if not isinstance(port.type, ir.TensorType):
        return value
    array, dtype = np.asarray(value), port.type.dtype.numpy()
    if array.dtype.kind == "V" and array.dtype.isbuiltin != 2 and array.itemsize == dtype.itemsize:
        array = array.view(dtype)  # An .npz file forgets the name of a type such as bfloat16.
    if (array.dtype.kind in "OUS") == (dtype.kind == "O") and array.dtype != dtype:
        with np.errstate(all="ignore"):
            cast = (array.astype(str) if dtype.kind == "O" else array).astype(dtype)
        if dtype.kind == "O" or (is_float(dtype) and is_float(array.dtype)):
            array = cast
        elif side == "input" or not (is_float(dtype) or is_float(array.dtype)):
            array = cast if np.array_equal(cast, array) else array
    fits = port.shape is None or (
        len(port.shape) == array.ndim
        and all(
            not isinstance(d, int) or d in (n, -1)
            for d, n in zip(port.shape, array.shape, strict=True)
        )
    )
    if side == "input" and (array.dtype != dtype or not fits):
        raise ShardwrightError(
            f"{label}: the input {port.name!r} is {array.dtype.name}{list(array.shape)}, and the "
            f"model takes {describe(port)}."
        )
    return array
