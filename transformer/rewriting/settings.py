"""Comparing a node's settings with a pattern's: attribute or input, given or left to default."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np
import onnx_ir as ir

from shardwright.graph.definitions import attribute_defaults, attribute_names, required_attributes
from shardwright.graph.internals import attributes_of
from shardwright.graph.nodes import NotConstant, input_names, operand, opset, setting
from shardwright.graph.promotion import is_tensor

_LISTS = frozenset({"axes", "steps"})
"""Inputs that are settings in spirit, even of ops that never had them as attributes."""
_ORDERED_AXES = frozenset({"Slice", "Pad", "Resize", "CenterCropPad"})
_AXES_OF_RESULT = frozenset({"Unsqueeze", "OneHot"})
_EACH = {"strides": 1, "dilations": 1, "steps": 1, "pads": 0, "output_padding": 0}


def read_setting(node: ir.Node, name: str) -> Any:
    """A setting as Python data, with its default filled in; a value if it is a true operand."""
    formals = input_names(node.op_type, opset(node), node.domain)
    value = operand(node, formals.index(name)) if name in formals else None
    if value is not None and name not in _LISTS | attribute_names(node.op_type, node.domain):
        return value
    try:
        found = setting(node, name)
    except NotConstant:
        if value is None:
            raise
        return value
    return _default(node, name) if found is None else found


def _default(node: ir.Node, name: str) -> Any:
    defaults = attribute_defaults(node.op_type, opset(node), node.domain)
    if name in defaults or node.domain or not node.inputs:
        return defaults.get(name)
    if node.op_type == "Slice" and isinstance(starts := read_setting(node, "starts"), list):
        return {"axes": list(range(len(starts))), "steps": [1] * len(starts)}.get(name)
    if (rank := _rank(node.inputs[0])) is None:
        return None
    if name == "perm":
        return list(range(rank))[::-1]
    if name == "axes" and node.op_type.startswith("Reduce"):
        return [] if setting(node, "noop_with_empty_axes") else list(range(rank))
    if name == "kernel_shape" and (kernel := operand(node, 1)) is not None and kernel.shape:
        return list(kernel.shape[2:])
    if name in _EACH:
        return [_EACH[name]] * (rank - 2) * (2 if name == "pads" else 1)
    return None


def _rank(value: ir.Value | None) -> int | None:
    return None if value is None or value.shape is None else len(value.shape)


def same_setting(node: ir.Node, name: str, found: Any, wanted: Any) -> bool:
    """Whether two spellings of a setting mean the same for this node."""
    if found is None or wanted is None or isinstance(found, ir.Value):
        return found is wanted
    if is_tensor(found):
        found = found.numpy()
    elif isinstance(wanted, str | int) and found == wanted:
        return True
    a, b = np.ravel(found), np.ravel(wanted)
    if a.shape != b.shape or (a.dtype.kind in "US") != (b.dtype.kind in "US"):
        return False
    if a.dtype.kind == "f":
        a, b = a.astype(np.float32), b.astype(np.float32)
    elif name in ("axis", "axes") and node.inputs:
        rank = _rank(node.outputs[0] if node.op_type in _AXES_OF_RESULT else node.inputs[0]) or 0
        a, b = np.where(a < 0, a + rank, a), np.where(b < 0, b + rank, b)
        if node.op_type not in _ORDERED_AXES:
            a, b = np.sort(a), np.sort(b)
    return bool((a == b).all())


def unexpected_setting(node: ir.Node, operands: int, mentioned: Collection[str]) -> str | None:
    """An operand or attribute that a pattern leaves out, and that is not at its default."""
    if not attributes_of(node) and len(node.inputs) <= operands:
        return None
    formals = input_names(node.op_type, opset(node), node.domain)
    given = [i for i in range(operands, len(node.inputs)) if node.inputs[i] is not None]
    if given and given[-1] >= len(formals):
        return f"{len(node.inputs)} operands"
    if not formals:
        return None  # Nothing says what an unknown op's defaults are.
    required = required_attributes(node.op_type, opset(node), node.domain)
    for name in [*(formals[index] for index in given), *node.attributes]:
        if name in mentioned or name in required:
            continue
        found = read_setting(node, name)
        if isinstance(found, ir.Value):
            return f"the operand {name}"
        if not same_setting(node, name, found, _default(node, name)):
            return f"{name}={found}"
    return None
