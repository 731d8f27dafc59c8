"""Types and shapes from onnx-shape-inference, one node at a time.

The library sees a stand-in for the node, with placeholders for our sizes. So it can neither trust
a declared shape nor misread a symbol's name, and nodes that look alike are inferred once.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import onnx_ir as ir
import onnx_shape_inference as library
import sympy

from shardwright.graph.nodes import opset
from shardwright.graph.values import Dims, constant, dims
from shardwright.sharding import sizes as sz
from shardwright.sharding.sizes import Size

Inferred = tuple[ir.TypeProtocol | None, Dims | None]

_MOST_REMEMBERED = 20_000
_remembered: dict[Hashable, list[Inferred]] = {}


def attribute_key(attribute: ir.Attr) -> Hashable:
    """Equal for attributes that give equal types and shapes."""
    value = attribute.value
    if attribute.type == ir.AttributeType.TENSOR and value is not None:
        return attribute.name, value.dtype, tuple(value.shape)
    if isinstance(value, list | tuple):
        return attribute.name, tuple(map(repr, value))
    return attribute.name, value if isinstance(value, int | float | str) else repr(value)


def infer(node: ir.Node, *, types_only: bool = False) -> list[Inferred]:
    """The type and sizes of each result, as far as the library knows them."""
    placeholders: dict[Size, str] = {}

    def placeholder(size: Size) -> int | str:
        if isinstance(size, int):
            return size
        return placeholders.setdefault(size, f"s{len(placeholders)}")

    operands: list[Any] = []
    for value in node.inputs:
        if value is None or types_only:
            operands.append(None if value is None else (_type_key(value.type), None, None))
            continue
        sizes, array = dims(value), constant(value, most=256)
        shape = None if sizes is None else tuple(map(placeholder, sizes))
        readable = array is not None and array.dtype.kind in "ifb" and array.ndim <= 1
        data = array.tobytes() if readable and array is not None else None
        operands.append((_type_key(value.type), shape, data))
    attributes = tuple(map(attribute_key, node.attributes.values()))
    key = node.domain, node.op_type, node.version, len(node.outputs), attributes, tuple(operands)
    if (results := _remembered.get(key)) is None:
        if len(_remembered) > _MOST_REMEMBERED:
            _remembered.clear()
        results = _remembered[key] = _ask(node, operands)
    if types_only:
        return results
    bindings: dict[str, Size] = {name: size for size, name in placeholders.items()}
    return [(kind, sizes and tuple(_bound(d, bindings) for d in sizes)) for kind, sizes in results]


def _type_key(kind: ir.TypeProtocol | None) -> Hashable:
    return kind.dtype if type(kind) is ir.TensorType else repr(kind)


def _bound(size: Size, bindings: dict[str, Size]) -> Size:
    return sz.substitute(size, bindings) if sz.is_known(size) else sz.unknown()


def _ask(node: ir.Node, operands: list[Any]) -> list[Inferred]:
    library.registry.collect()
    nothing: list[Inferred] = [(None, None)] * len(node.outputs)
    function = library.registry.get(node.domain, node.op_type, version=opset(node))
    if function is None or any(a.is_ref() for a in node.attributes.values()):
        return nothing
    inputs: list[ir.Value | None] = []
    for value, seen in zip(node.inputs, operands, strict=True):
        if value is None:
            inputs.append(None)
            continue
        _, shape, data = seen
        array = None if data is None else constant(value)
        inputs.append(
            ir.Value(
                name=f"x{len(inputs)}",
                type=value.type,
                shape=None if shape is None else ir.Shape(shape),
                const_value=None if array is None else ir.Tensor(array),
            )
        )
    attributes = list(node.attributes.values())
    stand_in = ir.Node(node.domain, node.op_type, inputs, attributes, num_outputs=len(nothing))
    try:
        function(library.ShapeInferenceContext({node.domain: opset(node)}, "override"), stand_in)
    except Exception:  # It raises anything on operands that it does not expect: we know less.
        return [(result.type, None) for result in stand_in.outputs]
    return [
        (result.type, None if result.shape is None else tuple(map(_size, result.shape)))
        for result in stand_in.outputs
    ]


def _size(dim: int | ir.SymbolicDim) -> Size:
    if isinstance(dim, int):
        return dim if dim >= 0 else sz.unknown()
    if dim.value is None or "_d" in dim.value:
        return sz.unknown()
    return sz.symbol(dim.value) if dim.value.isidentifier() else _translate(dim._expr)


def _translate(expression: Any) -> Size:
    if expression.is_Integer:
        return int(expression)
    if expression.is_Symbol:
        return sz.symbol(expression.name)
    if isinstance(expression, sympy.floor | sympy.ceiling):
        top, bottom = map(_translate, sympy.fraction(sympy.together(expression.args[0])))
        return (top if isinstance(expression, sympy.floor) else top + bottom - 1) // bottom
    parts = [_translate(argument) for argument in expression.args]
    if expression.is_Add:
        return sz.total(parts)
    if expression.is_Mul:
        return sz.product(parts)
    if expression.is_Pow and isinstance(parts[1], int) and parts[1] > 0:
        return sz.product([parts[0]] * parts[1])
    if isinstance(expression, sympy.Max | sympy.Min) and len(parts) == 2:
        return (sz.maximum if isinstance(expression, sympy.Max) else sz.minimum)(*parts)
    return sz.unknown()
