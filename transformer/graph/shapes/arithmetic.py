"""Following the small integer tensors with which a graph computes its shapes."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from shardwright.graph.nodes import NotConstant, permutation, setting
from shardwright.graph.shapes.sizes import needed, slice_ranges
from shardwright.graph.values import SMALL, constant, contents, dims
from shardwright.sharding import sizes as sz
from shardwright.sharding.sizes import Size

Contents = NDArray[Any]

_BITS = {ir.DataType.INT64: 63, ir.DataType.INT32: 31, ir.DataType.BOOL: 1}


def _arbitrary() -> Size:
    return sz.unknown(signed=True)


def _at_most(a: Size, b: Size) -> Size:
    return 1 if sz.at_most(a, b) else 0 if sz.at_most(b + 1, a) else _arbitrary()


def _equal(a: Size, b: Size) -> Size:
    return 1 if a == b else 0 if sz.at_most(a + 1, b) or sz.at_most(b + 1, a) else _arbitrary()


def _divide(a: Size, b: Size) -> Size:
    """ONNX rounds a quotient of integers towards zero."""
    if isinstance(a, int) and isinstance(b, int) and b:
        return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)
    return a // b if b != 0 and sz.non_negative(a) and sz.non_negative(b) else _arbitrary()


def _remainder(a: Size, b: Size) -> Size:
    plain = b != 0 and sz.non_negative(a) and sz.non_negative(b)
    return a - a // b * b if plain else _arbitrary()


_ELEMENTWISE: dict[str, Callable[..., Size]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Div": _divide,
    "Mod": _remainder,
    "Abs": lambda a: sz.maximum(a, -a),
    "Min": sz.minimum,
    "Max": sz.maximum,
    "Equal": _equal,
    "LessOrEqual": _at_most,
    "GreaterOrEqual": lambda a, b: _at_most(b, a),
    "Less": lambda a, b: _at_most(a + 1, b),
    "Greater": lambda a, b: _at_most(b + 1, a),
    "Not": lambda a: 1 - a,
    "And": operator.mul,
    "Where": lambda c, a, b: a if c == 1 or a == b else b if c == 0 else _arbitrary(),
}
_SAME_ELEMENTS = ("Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten")


def _elements(value: ir.Value | None) -> Contents:
    """What is known of a small tensor, with an arbitrary integer for each element that is not."""
    if (known := contents(value)) is not None:
        return known
    shape = _small_shape(value)
    if shape is None or value is None or value.dtype not in _BITS:
        raise NotConstant
    return np.array([_arbitrary() for _ in np.ndindex(shape)], object).reshape(shape)


def _small_shape(value: ir.Value | None) -> tuple[int, ...] | None:
    sizes = dims(value)
    if sizes is None:
        return None
    static = tuple(size for size in sizes if isinstance(size, int))
    small = len(static) == len(sizes) and sz.at_most(sz.product(static) * 8, SMALL)
    return static if small else None


def _array(items: Any) -> Contents:
    return np.array(items, object)


def infer_contents(node: ir.Node) -> Contents | None:
    """The elements of a node's result, if it is shape arithmetic."""
    result = node.outputs[0]
    if node.domain or result.dtype not in _BITS or (shape := _small_shape(result)) is None:
        return None
    try:
        elements = _evaluate(node, shape)
    except (NotConstant, IndexError, ValueError, TypeError):
        return None  # an invalid node among them: onnxruntime will say what is wrong with it
    limit = 1 << _BITS[result.dtype]
    if any(isinstance(size, int) and not -limit <= size < limit for size in elements.flat):
        return None
    return None if all(map(sz.is_arbitrary, elements.flat)) else elements


def _evaluate(node: ir.Node, shape: tuple[int, ...]) -> Contents:
    kind, first = node.op_type, node.inputs[0] if node.inputs else None
    elements: Any
    if kind == "Shape":
        elements = needed(first)[setting(node, "start", 0) : setting(node, "end")]
    elif kind == "Size":
        elements = sz.product(needed(first))
    elif kind in _ELEMENTWISE:
        operands = np.broadcast_arrays(*map(_elements, node.inputs))
        elements = list(map(_ELEMENTWISE[kind], *(array.flat for array in operands)))
    elif kind in _SAME_ELEMENTS:
        elements = _elements(first)
    elif kind in ("Cast", "CastLike"):
        elements = _elements(first)
        if node.outputs[0].dtype == ir.DataType.BOOL:
            elements = [1 - _equal(size, 0) for size in elements.flat]
    elif kind == "Concat":
        elements = np.concatenate([_elements(v) for v in node.inputs], setting(node, "axis"))
    elif kind == "Gather" and (indices := constant(node.inputs[1])) is not None:
        elements = np.take(_elements(first), indices, setting(node, "axis", 0))
    elif kind == "Slice":
        elements = _elements(first)
        for along, bounds in slice_ranges(node).items():
            start, count, step = (bound for bound in bounds if isinstance(bound, int))
            elements = np.take(elements, start + step * np.arange(count), along)
    elif kind == "Range":
        first_element, _, step = (_elements(value).flat[0] for value in node.inputs)
        elements = [first_element + step * index for index in range(shape[0])]
    elif kind == "Transpose":
        elements = _elements(first).transpose(permutation(node))
    elif kind == "Expand":
        elements = np.broadcast_to(_elements(first), shape)
    elif kind == "ConstantOfShape":
        elements = np.full(shape, int(setting(node, "value").numpy().item()), object)
    elif kind == "ReduceProd" and sz.product(shape) == 1:
        elements = sz.product(_elements(first).flat)
    else:
        raise NotConstant
    return _array(elements).reshape(shape)
