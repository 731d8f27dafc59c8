"""MLIR's types and dense elements, to and from the IR's."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from shardwright.errors import ShardwrightError
from shardwright.formats.stablehlo.bindings import mlir
from shardwright.formats.stablehlo.dialects import TYPE

_T = ir.DataType
DTYPES = {
    "i1": _T.BOOL,
    **{f"i{bits}": ir.DataType[f"INT{bits}"] for bits in (2, 4, 8, 16, 32, 64)},
    **{f"ui{bits}": ir.DataType[f"UINT{bits}"] for bits in (2, 4, 8, 16, 32, 64)},
    "f4E2M1FN": _T.FLOAT4E2M1,
    "f8E4M3FN": _T.FLOAT8E4M3FN,
    "f8E4M3FNUZ": _T.FLOAT8E4M3FNUZ,
    "f8E5M2": _T.FLOAT8E5M2,
    "f8E5M2FNUZ": _T.FLOAT8E5M2FNUZ,
    "f8E8M0FNU": _T.FLOAT8E8M0,
    "bf16": _T.BFLOAT16,
    "f16": _T.FLOAT16,
    "f32": _T.FLOAT,
    "f64": _T.DOUBLE,
    "complex<f32>": _T.COMPLEX64,
    "complex<f64>": _T.COMPLEX128,
}
_ELEMENT_NAMES = {dtype: name for name, dtype in DTYPES.items()}

_BLOB_HEADER = 4
"""Bytes before a resource's data, which give its alignment."""


def set_type(value: ir.Value, kind: Any) -> None:
    """Give a value an MLIR type."""
    dtype = None
    if isinstance(kind, mlir.RankedTensorType):
        dtype = DTYPES.get(str(kind.element_type))
        value.shape = ir.Shape([size if size >= 0 else None for size in kind.shape])
    if dtype is not None:
        value.type = ir.TensorType(dtype)
    if dtype is None or kind.encoding is not None:
        value.meta[TYPE] = str(kind)


def tensor_type(dtype: ir.DataType, shape: Any) -> str:
    """The text of a tensor type. Any size that is not an int is dynamic."""
    if dtype not in _ELEMENT_NAMES:
        raise ShardwrightError(f"StableHLO has no {dtype.name.lower()} tensors.")
    sizes = "".join(f"{size}x" if isinstance(size, int) else "?x" for size in shape)
    return f"tensor<{sizes}{_ELEMENT_NAMES[dtype]}>"


def type_text(value: ir.Value) -> str:
    """The text of a value's MLIR type."""
    if TYPE in value.meta:
        return str(value.meta[TYPE])
    if value.dtype is None or value.shape is None:
        raise ShardwrightError(f"the type of {value.name!r} is not known, and StableHLO needs it.")
    return tensor_type(value.dtype, value.shape)


def read_elements(dense: Any, kind: Any, printed: Callable[[], str]) -> ir.Tensor[Any] | None:
    """The tensor in a dense attribute, if the IR has its dtype. A splat takes no memory.

    The bindings give a buffer only for NumPy's own real types. For the others, `printed` gives the
    attribute's text.
    """
    if (dtype := DTYPES.get(str(kind.element_type))) is None:
        return None
    shape, native = tuple(kind.shape), dtype.numpy()
    if native.kind in "biuf" and native.isbuiltin == 1:
        return ir.Tensor(np.asarray(memoryview(dense)).view(native).reshape(shape), dtype)
    text = printed()
    start = text.index("dense<") + len("dense<")
    flat = _printed_elements(text[start : text.index(">", start)], native)
    array = np.broadcast_to(flat[0], shape) if flat.size == 1 else flat.reshape(shape)
    return ir.Tensor(array, dtype)


def _printed_elements(text: str, dtype: np.dtype[Any]) -> NDArray[Any]:
    if text.startswith('"0x'):
        return np.frombuffer(bytes.fromhex(text[3:-1]), dtype)
    part = np.zeros(0, dtype).real.dtype if dtype.kind == "c" else dtype

    def element(token: str) -> Any:
        if token.startswith("0x"):
            return np.array(int(token, 16), f"u{part.itemsize}").view(part)
        return np.array(float(token)).astype(part)

    return np.array([element(token) for token in re.findall(r"[^\s\[\](),]+", text)], part).view(
        dtype
    )


def read_resources(module: Any) -> dict[str, bytes]:
    """The data that `dense_resource` attributes refer to. The bindings can only print it."""
    section = module.operation.get_asm().rpartition("{-#")[2]
    blobs = re.findall(r'("[^"\n]*"|[\w.$-]+): "0x([0-9A-F]*)"', section)
    return {name: bytes.fromhex(digits)[_BLOB_HEADER:] for name, digits in blobs}


def is_splat(array: NDArray[Any]) -> bool:
    """Whether an array is one element, repeated without a copy."""
    return array.size > 1 and not any(array.strides)


def write_elements(tensor: ir.TensorProtocol) -> Any:
    """A tensor as a dense attribute."""
    array = tensor.numpy()
    kind = mlir.Type.parse(tensor_type(tensor.dtype, array.shape))
    if is_splat(array):
        array = np.asarray(array.flat[0])  # MLIR takes the buffer of one element for a splat
    if array.dtype.isbuiltin != 1:
        array = array.view(f"u{array.itemsize}")
    return mlir.DenseElementsAttr.get(np.require(array, requirements="C"), type=kind)
