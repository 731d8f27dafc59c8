"""Which ops onnxruntime runs at which opset: at some it lacks an op that it had before."""

from __future__ import annotations

from collections import defaultdict
from functools import cache
from typing import Any

import onnx_ir as ir

from shardwright.graph.nodes import opset, schema
from shardwright.graph.values import type_text
from shardwright.rules.opsets.element_types import with_formals

_NO_END = 2**31 - 1


def kernel_problem(node: ir.Node, target: int) -> str | None:
    """A reason, if onnxruntime runs the node at its own opset and would not at the target."""
    if _has_kernel(node, target) or not _has_kernel(node, opset(node)):
        return None
    definition: Any = schema(node.op_type, target)
    if definition is None or definition.has_function or definition.has_context_dependent_function:
        return None  # onnxruntime expands a function, and a missing op has its own reason
    return "onnxruntime has no kernel for it"


def _has_kernel(node: ir.Node, version: int) -> bool:
    if (definition := schema(node.op_type, version)) is None:
        return False
    first = with_formals(node.inputs[:1], definition.inputs)
    types = {formal.type_str: type_text(value.type) for value, formal in first if value.type}
    return any(
        _fits(types, allowed) for allowed in _kernel_types(node.op_type, definition.since_version)
    )


def _fits(types: dict[str, str], allowed: dict[str, list[str]]) -> bool:
    """Float16 runs on a float32 kernel."""
    return all(
        name not in allowed
        or not {text, text.replace("(float16", "(float")}.isdisjoint(allowed[name])
        for name, text in types.items()
    )


@cache
def _kernel_types(op_type: str, since: int) -> list[dict[str, list[str]]]:
    """The types of each kernel for one definition. One without an end serves only its first."""
    return [
        kernel.type_constraints
        for kernel in _kernels().get(op_type, ())
        for first, last in [kernel.version_range]
        if first == since or first < since <= last < _NO_END
    ]


@cache
def _kernels() -> dict[str, list[Any]]:
    from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

    found = defaultdict(list)
    for kernel in get_all_opkernel_def():
        if not kernel.domain and kernel.provider == "CPUExecutionProvider":
            found[kernel.op_name].append(kernel)
    return found
