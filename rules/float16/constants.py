"""The constants that float16 cannot hold: which to clamp, and whose readers to keep in float32."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from shardwright.graph.nodes import all_graphs, all_values, producer
from shardwright.graph.values import stored

LARGEST = 65504.0
SMALLEST_NORMAL = 2.0**-14
_SMALLEST = 2.0**-24

_MASK = 1e4
"""What a mask's constant becomes. `LARGEST` would overflow as soon as a score is added to it."""
_STANDS_FOR_INFINITY = 1e8
_BOUNDING = frozenset({"Clip", "Min", "Max"})
_GUARDING = frozenset({"Add", "Clip", "Max"})
"""Ops by which a tiny number keeps a divisor or a root's argument away from zero."""


@dataclass(frozen=True)
class Misfit:
    """A float32 constant that is outside float16's range."""

    value: ir.Value
    extreme: float
    """The element that is furthest out."""
    clamped: float | None
    """What can stand for it, if it only means "very large" or "not quite zero"."""


def misfits(model: ir.Model) -> Iterator[Misfit]:
    """Read the float32 constants, one at a time, for those that float16 would spoil."""
    for graph in all_graphs(model):
        for value in all_values(graph):
            tensor = _tensor(value)
            if tensor is None or tensor.dtype != ir.DataType.FLOAT or not tensor.size:
                continue
            array = tensor.numpy()
            extreme = _extreme(array)
            readers = {node.op_type for node in value.consumers()}
            if abs(extreme) > LARGEST:
                yield Misfit(value, extreme, _for_large(array, extreme, readers))
            elif 0 < abs(extreme) < SMALLEST_NORMAL:
                if not (array.size == 1 and extreme > 0 and readers <= _GUARDING):
                    yield Misfit(value, extreme, None)
                elif extreme < _SMALLEST:
                    yield Misfit(value, extreme, _SMALLEST)


def _tensor(value: ir.Value) -> ir.TensorProtocol | None:
    if (node := producer(value, "ConstantOfShape")) is not None:
        return node.attributes.get_tensor("value")
    return stored(value)


def _extreme(array: NDArray[Any]) -> float:
    """The finite element of the greatest magnitude."""
    ends = [float(array.min()), float(array.max())]
    if not np.isfinite(ends).all():
        finite = np.isfinite(array)
        ends = [float(end(array, where=finite, initial=0)) for end in (np.min, np.max)]
    return max(ends, key=abs)


def _for_large(array: NDArray[Any], extreme: float, readers: Collection[str]) -> float | None:
    if _BOUNDING.issuperset(readers):
        return float(np.copysign(LARGEST, extreme))
    outside = np.abs(array) > LARGEST
    like_infinity = np.abs(array[outside]).min() >= _STANDS_FOR_INFINITY
    like_a_mask = extreme < 0 and not array[~outside].any()
    if (like_infinity or like_a_mask) and "Div" not in readers:
        return float(np.copysign(_MASK, extreme))
    return None


def clamp(misfit: Misfit) -> None:
    """Bring a constant into float16's range. It stays float32, and its infinities stay."""
    value, tensor = misfit.value, _tensor(misfit.value)
    assert tensor is not None and misfit.clamped is not None
    array, bound = tensor.numpy(), np.float32(abs(misfit.clamped))
    outside = np.isfinite(array) & (np.abs(array) > LARGEST if bound > 1 else array != 0)
    store(value, ir.Tensor(np.where(outside, np.copysign(bound, array), array), name=tensor.name))


def store(value: ir.Value, tensor: ir.TensorProtocol) -> None:
    """Give an initializer, a Constant or a ConstantOfShape other contents."""
    node = value.producer()
    if node is None or value.const_value is not None:
        value.const_value = tensor
    if node is not None:
        node.attributes.clear()
        node.attributes.add(ir.AttrTensor("value", tensor))
