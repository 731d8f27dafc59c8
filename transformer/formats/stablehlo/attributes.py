"""The attributes of a StableHLO node, as Python values."""

from __future__ import annotations

from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import onnx_ir as ir

from shardwright.formats.stablehlo.bindings import chlo, mlir, shared_context, stablehlo

_RECORDS = (
    stablehlo.ConvDimensionNumbers,
    stablehlo.DotDimensionNumbers,
    stablehlo.GatherDimensionNumbers,
    stablehlo.ScatterDimensionNumbers,
    chlo.RaggedDotDimensionNumbers,
)
_ENUMS = (
    stablehlo.ComparisonDirectionAttr,
    stablehlo.ComparisonTypeAttr,
    stablehlo.RngAlgorithmAttr,
    stablehlo.RngDistributionAttr,
    stablehlo.TransposeAttr,
    chlo.ComparisonDirectionAttr,
    chlo.ComparisonTypeAttr,
)


def option(node: ir.Node, name: str, default: Any = None) -> Any:
    """An attribute as a number, a bool, a string, a list or a dict. Do not change the result.

    An enum is its name. Dimension numbers are an object with their fields.
    """
    if (attribute := node.attributes.get(name)) is None:
        return default
    match attribute.type:
        case ir.AttributeType.STRING:
            return decode(attribute.value)
        case ir.AttributeType.TENSOR:
            return attribute.value.numpy().tolist()
        case ir.AttributeType.INTS:
            return list(attribute.value)
    return attribute.value


@lru_cache(maxsize=4096)
def decode(text: str) -> Any:
    """The value of an attribute's MLIR text, as for `option`; the text, if it has no other form."""
    return _value(mlir.Attribute.parse(text, shared_context()))


def _value(attribute: Any) -> Any:
    scalars = mlir.BoolAttr, mlir.IntegerAttr, mlir.FloatAttr, mlir.StringAttr
    if isinstance(attribute, (*scalars, mlir.FlatSymbolRefAttr)):
        return attribute.value
    if isinstance(attribute, mlir.DenseBoolArrayAttr | mlir.DenseI64ArrayAttr):
        return list(attribute)
    if isinstance(attribute, mlir.DenseIntElementsAttr):
        return memoryview(attribute).tolist()
    if isinstance(attribute, mlir.ArrayAttr):
        return [_value(item) for item in attribute]
    if isinstance(attribute, mlir.DictAttr):
        return {entry.name: _value(entry.attr) for entry in attribute}
    for kind in _ENUMS:
        if kind.isinstance(attribute):
            return kind(attribute).value
    for kind in _RECORDS:
        if kind.isinstance(attribute):
            fields = [name for name, member in vars(kind).items() if isinstance(member, property)]
            return SimpleNamespace(**{name: getattr(kind(attribute), name) for name in fields})
    return str(attribute)
