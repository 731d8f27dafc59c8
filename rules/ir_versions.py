"""Moving a model to another version of the ONNX file format."""

from __future__ import annotations

import onnx
import onnx_ir as ir

from shardwright.errors import ShardwrightError
from shardwright.graph.nodes import all_graphs, all_values
from shardwright.graph.shapes.inference import infer_shapes
from shardwright.graph.values import mesh_of
from shardwright.rules.inlining import inline

OLDEST = 3

_LAST_TYPES = {
    3: "COMPLEX128",
    4: "BFLOAT16",
    9: "FLOAT8E5M2FNUZ",
    10: "INT4",
    11: "FLOAT4E2M1",
    12: "FLOAT8E8M0",
    13: "INT2",
}
"""Element types are numbered in the order of their arrival. The last that each version added."""


def convert_ir_version(model: ir.Model, target: int) -> None:
    """Set the IR version of a model with inferred shapes. Functions are inlined if they must be."""
    if not OLDEST <= target <= onnx.IR_VERSION:
        raise ShardwrightError(
            f"there is no IR version {target}. Choose one from {OLDEST} to {onnx.IR_VERSION}."
        )
    if any(_function_needs(function) > target for function in model.functions.values()):
        inline(model)
        infer_shapes(model)
    blocked: dict[str, list[str]] = {}
    for graph in all_graphs(model):
        for value in all_values(graph):
            what, needed = _type_needs(value.type)
            if target < 4 and value.is_initializer() and graph is not model.graph:
                what, needed = max(
                    (what, needed), ("a weight in a subgraph", 4), key=lambda p: p[1]
                )
            if needed > target:
                blocked.setdefault(f"{what} needs IR version {needed}", []).append(value.name or "")
    lines = [
        f"  {reason} ({first!r}{f' and {len(others)} more' if others else ''})"
        for reason, (first, *others) in blocked.items()
    ]
    if target < 11 and mesh_of(model) is not None:
        lines.append("  sharding annotations need IR version 11")
    if lines:
        heading, advice = f"cannot convert to IR version {target}:", "Choose a later version."
        raise ShardwrightError("\n".join([heading, *lines, advice]))
    model.ir_version = target


def _function_needs(function: ir.Function) -> int:
    has_defaults = any(attribute.value is not None for attribute in function.attributes.values())
    return 10 if function.overload else 9 if has_defaults else 8


def _type_needs(kind: ir.TypeProtocol | None) -> tuple[str, int]:
    if kind is None or kind.dtype is None:
        return "", OLDEST
    arrived = (version for version, last in _LAST_TYPES.items() if kind.dtype <= ir.DataType[last])
    needs = [(kind.dtype.name.lower(), next(arrived, onnx.IR_VERSION))]
    if isinstance(kind, ir.OptionalType):
        needs.append(("an optional value", 8))
    return max(needs, key=lambda pair: pair[1])
