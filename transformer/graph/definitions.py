"""What the standard says about an op's operands and attributes, across its versions."""

from __future__ import annotations

from collections import defaultdict
from functools import cache
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir
from onnx.defs import OpSchema

from shardwright.errors import ShardwrightError, nearest
from shardwright.graph.nodes import schema

ONNXRUNTIME_OPS = frozenset({"SimplifiedLayerNormalization"})
"""Ops that onnxruntime keeps in the standard domain, though the standard does not define them."""


class Formal(NamedTuple):
    """An op's input. Those of one `group` share a type; `types` are the tensor types allowed."""

    group: str
    types: frozenset[ir.DataType]


@cache
def _history() -> dict[tuple[str, str], list[OpSchema]]:
    found = defaultdict(list)
    for known in sorted(onnx.defs.get_all_schemas_with_history(), key=lambda s: s.since_version):
        found[known.domain, known.name].append(known)
    return dict(found)


@cache
def newest(op_type: str) -> OpSchema:
    """The latest definition of a standard op."""
    if (found := schema(op_type, onnx.defs.onnx_opset_version())) is None:
        ops = (name for domain, name in _history() if not domain)
        raise ShardwrightError(f"ONNX has no op {op_type!r}. {nearest(op_type, ops)}")
    return found


@cache
def newest_inputs(op_type: str) -> tuple[str, ...]:
    """The names of a standard op's inputs today. Some were attributes once."""
    if op_type in ONNXRUNTIME_OPS:
        return ()
    return tuple(formal.name for formal in newest(op_type).inputs)


@cache
def attribute_names(op_type: str, domain: str = "") -> frozenset[str]:
    """The attributes that any version of an op has."""
    return frozenset(n for known in _history().get((domain, op_type), ()) for n in known.attributes)


def parameter_names(op_type: str) -> list[str]:
    """The attributes and inputs that any version of a standard op has."""
    inputs = {formal.name for known in _history()["", op_type] for formal in known.inputs}
    return sorted(inputs | attribute_names(op_type))


@cache
def attribute_defaults(op_type: str, version: int, domain: str = "") -> dict[str, Any]:
    """The defaults at that opset. An attribute that comes later defaults to the old behaviour."""
    later = [s for s in _history().get((domain, op_type), ()) if s.since_version > version]
    defaults = {}
    for known in [*reversed(later), schema(op_type, version, domain)]:
        for name, attribute in known.attributes.items() if known else ():
            if attribute.default_value.type:
                value = ir.serde.deserialize_attribute(attribute.default_value).value
                defaults[name] = list(value) if isinstance(value, tuple) else value
    return defaults


@cache
def required_attributes(op_type: str, version: int, domain: str = "") -> frozenset[str]:
    """The attributes that have no default, and that every such node gives."""
    found = schema(op_type, version, domain)
    return frozenset(n for n, a in found.attributes.items() if a.required) if found else frozenset()


@cache
def attribute_types(definition: OpSchema | None) -> dict[str, ir.AttributeType]:
    """The type of each attribute."""
    attributes: dict[str, Any] = definition.attributes if definition else {}
    return {name: ir.AttributeType(int(a.type)) for name, a in attributes.items()}


@cache
def formals(definition: OpSchema | None, count: int) -> tuple[Formal, ...]:
    """What is asked of each of `count` operands."""
    found = []
    for formal in definition.inputs if definition else ():
        names = (kind.removeprefix("tensor(").removesuffix(")").upper() for kind in formal.types)
        types = frozenset(ir.DataType[name] for name in names if name in ir.DataType.__members__)
        # A fixed type is spelled as such, and is no variable that operands share.
        shared = formal.is_homogeneous and "(" not in formal.type_str
        found.append(Formal(formal.type_str if shared else "", types))
    found = found or [Formal("", frozenset())]
    return tuple(found[min(index, len(found) - 1)] for index in range(count))
