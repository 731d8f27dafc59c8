"""The types that an op accepts at an opset, and computing in a wider one where it must."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache

import onnx
import onnx_ir as ir

from shardwright.graph.builder import Builder
from shardwright.graph.nodes import input_names, opset, schema
from shardwright.graph.values import type_text

_T = ir.DataType
_NARROW_INTEGERS = (_T.BOOL, _T.INT8, _T.UINT8, _T.INT16, _T.UINT16)
_EXACT_IN_INT32 = ("Add", "Sub", "Mul", "Div", "ReduceMax", "ReduceMin", "Pad")


@cache
def formal_types(definition: onnx.defs.OpSchema) -> dict[str, frozenset[str]]:
    """The types that each of an op's type variables allows."""
    return {f.type_str: frozenset(f.types) for f in (*definition.inputs, *definition.outputs)}


def with_formals(
    values: Sequence[ir.Value | None], formals: Sequence[onnx.defs.OpSchema.FormalParameter]
) -> Iterator[tuple[ir.Value, onnx.defs.OpSchema.FormalParameter]]:
    """Each operand or result that is present, with its description in the standard."""
    for index, value in enumerate(values):
        if value is not None and value.name and formals:
            yield value, formals[min(index, len(formals) - 1)]


def type_problem(node: ir.Node, target: int) -> str | None:
    """Why the node's types are allowed at its own opset but not at the target, if so."""
    old, new = schema(node.op_type, opset(node)), schema(node.op_type, target)
    if old is None or new is None:
        return None
    names = input_names(node.op_type, opset(node))
    moved = {name for name in names if name in new.attributes}
    inputs = [
        None if names[min(i, len(names) - 1)] in moved else v for i, v in enumerate(node.inputs)
    ]
    if node.op_type == "Resize":  # its later operands moved, and their types never narrowed
        inputs = inputs[:1]
    bound: dict[str, str] = {}
    pairs = (
        *with_formals(inputs[: new.max_input], new.inputs),
        *with_formals(node.outputs[: new.max_output], new.outputs),
    )
    for value, formal in pairs:
        if value.type is None:
            continue
        text = type_text(value.type)
        if text not in formal_types(new)[formal.type_str]:
            return f"it does not support {text}"
        if formal.is_homogeneous and bound.setdefault(formal.type_str, text) != text:
            return f"it cannot mix {bound[formal.type_str]} with {text}"
    return None


def widened(node: ir.Node, op: Builder, target: int) -> list[ir.Value] | None:
    """The node between Casts from bfloat16 or a narrow integer, if that computes the same."""
    wider = {_T.BFLOAT16: _T.FLOAT} if target >= 13 else {}
    if node.op_type in _EXACT_IN_INT32:
        wider |= dict.fromkeys(_NARROW_INTEGERS, _T.INT32)
    if node.op_type == "IsInf":
        wider[_T.FLOAT16] = _T.FLOAT
    narrow = [v for v in node.inputs if v and type(v.type) is ir.TensorType and v.dtype in wider]
    if not narrow or {"to", "dtype", "output_dtype", "body"} & node.attributes.keys():
        return None
    cast = {v: op.Cast(v, to=wider[v.dtype]) for v in narrow if v.dtype is not None}
    inputs = [v and cast.get(v, v) for v in node.inputs]
    op.opsets[""] = opset(node)
    wide = op.add("", node.op_type, inputs, list(node.attributes.values()), len(node.outputs))
    op.opsets[""] = target
    return [
        op.Cast(new, to=old.dtype) if old.dtype in wider and new.dtype != old.dtype else new
        for old, new in zip(node.outputs, wide.outputs, strict=True)
    ]
