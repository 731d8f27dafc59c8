"""Opening a model in onnxruntime, and passing it values of every type."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Mapping
from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from shardwright.errors import ShardwrightError
from shardwright.runtime.segments import complaint

Values = dict[str, Any]
"""Tensors, sequences and optionals, by name."""

_NARROW = re.compile(r"tensor\((bfloat16|float[468]\w+|u?int[24])\)")


class Level(Enum):
    """How much onnxruntime may change a graph."""

    PLAIN = "plain"
    DEFAULT = "default"
    PRECISE = "precise"
    """The default, less its habit of running dequantized products in 8 bits."""


class RunFailed(ShardwrightError):
    """A model did not accept a call."""


class LoadFailed(RunFailed):
    """A model did not load, so that no call can succeed."""


def _reason(error: Exception) -> str:
    return complaint(error)[:600].rstrip(".")


class Runner:
    """A session. A model given as bytes names its data files from the root of the file system."""

    def __init__(self, source: Path | bytes, level: Level = Level.PLAIN) -> None:
        options = ort.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = 1  # some ops differ from run to run on several
        options.enable_cpu_mem_arena = False
        if level is Level.PLAIN:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        elif level is Level.PRECISE:
            options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
        if isinstance(source, bytes):
            folder = "session.model_external_initializers_file_folder_path"
            options.add_session_config_entry(folder, Path.cwd().anchor)
        try:
            self._session = ort.InferenceSession(
                source, options, providers=["CPUExecutionProvider"], enable_fallback=False
            )
        except Exception as error:  # onnxruntime's errors share no other base
            raise LoadFailed(_reason(error)) from None
        accepted = (*self._session.get_inputs(), *self._session.get_overridable_initializers())
        self._inputs = {port.name for port in accepted}
        self.types: dict[str, str] = {port.name: port.type for port in self._session.get_outputs()}

    def run(self, feeds: Mapping[str, Any]) -> Values:
        """Every output. Feeds that the model does not take are left out."""
        narrow = [name for name, kind in self.types.items() if _NARROW.fullmatch(kind)]
        plain = [name for name in self.types if name not in narrow] if narrow else list(self.types)
        given = {name: _to_ort(value) for name, value in feeds.items() if name in self._inputs}
        try:
            results = (
                dict(zip(plain, self._session.run(plain, given), strict=True)) if plain else {}
            )
            if narrow:
                wrapped = {
                    name: ort.OrtValue.ortvalue_from_numpy(v) if isinstance(v, np.ndarray) else v
                    for name, v in given.items()
                }
                values = self._session.run_with_ort_values(narrow, wrapped)
                results.update(zip(narrow, map(_from_ort, values), strict=True))
        except Exception as error:
            raise RunFailed(_reason(error)) from None
        return {name: results[name] for name in self.types}


def _to_ort(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    if value.dtype.isbuiltin != 2:  # 2 marks the types that ml_dtypes adds to NumPy
        return np.asarray(value, order="C")
    tensor = ir.Tensor(value)
    wrapped = ort.OrtValue.ortvalue_from_shape_and_type(list(value.shape), int(tensor.dtype))
    if value.size:
        ctypes.memmove(wrapped.data_ptr(), tensor.tobytes(), tensor.nbytes)
    return wrapped


def _from_ort(value: ort.OrtValue) -> Any:
    dtype, shape = ir.DataType(value.element_type()), value.shape()
    if 0 in shape:
        return np.empty(shape, dtype.numpy())
    raw = np.frombuffer(ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes()), np.uint8)
    if dtype.bitwidth < 8:
        return ir.PackedTensor(raw, dtype, shape=shape).numpy()
    return raw.view(dtype.numpy()).reshape(shape)
