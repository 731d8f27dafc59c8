"""The one type that operands of mixed types, and Python numbers among them, are brought to."""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce
from typing import Any, TypeGuard

import numpy as np
import onnx_ir as ir

from shardwright.errors import ShardwrightError


def _join(a: ir.DataType, b: ir.DataType) -> ir.DataType:
    if a == b:
        return a
    if ir.DataType.STRING in (a, b):
        raise ShardwrightError(f"{a.name} and {b.name} have no common type. Cast one of them.")
    if a.is_floating_point() != b.is_floating_point():
        return a if a.is_floating_point() else b
    if a.is_floating_point():
        return (
            ir.DataType.FLOAT if a.bitwidth == b.bitwidth else max(a, b, key=lambda t: t.bitwidth)
        )
    return ir.DataType.from_numpy(np.promote_types(a.numpy(), b.numpy()))


def is_tensor(literal: Any) -> TypeGuard[ir.TensorProtocol]:
    """Whether it is one of the IR's tensors. isinstance on the protocol takes 20 microseconds."""
    return isinstance(getattr(literal, "dtype", None), ir.DataType)


def natural_type(literal: Any) -> ir.DataType:
    """The type of a literal that stands alone. Python's floats are float32."""
    if is_tensor(literal):
        return literal.dtype
    kind = np.asarray(literal).dtype
    if kind == np.float64 and not hasattr(literal, "dtype"):
        return ir.DataType.FLOAT
    return ir.DataType.STRING if kind.kind in "USO" else ir.DataType.from_numpy(kind)


def _fits(literal: Any, dtype: ir.DataType) -> bool:
    if is_tensor(literal):
        return literal.dtype == dtype
    if dtype == ir.DataType.STRING or dtype.is_floating_point():
        return True
    array = np.asarray(literal)
    with np.errstate(invalid="ignore"):
        return bool((array.astype(dtype.numpy()) == array).all())


def common_type(types: Iterable[ir.DataType], literals: Iterable[Any]) -> ir.DataType:
    """The widest type of the highest kind (bool, integer, float) among the tensors.

    A literal takes that type if the type can hold it: 2 leaves an int32 as it is, 0.5 does not.
    """
    literals, known = list(literals), list(types)
    common = reduce(_join, known or map(natural_type, literals))
    return reduce(_join, (natural_type(x) for x in literals if not _fits(x, common)), common)
