"""Arithmetic and casts that change no bit of any operand, be it NaN, infinite or -0.0."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from shardwright.graph.builder import Builder
from shardwright.graph.editing import is_used
from shardwright.graph.nodes import is_random, opset
from shardwright.graph.values import constant, dims
from shardwright.rewriting.rule import Replacement, rule
from shardwright.rules.simplify.layout import inner

# x + 0.0 turns -0.0 into 0.0, and so 1 / x from one infinity into the other.
_NEUTRAL = {"Add": -0.0, "Sub": 0.0, "Mul": 1, "Div": 1, "Pow": 1, "And": 1, "Or": 0}
_EITHER_SIDE = ("Add", "Mul", "And", "Or")


def _has_result_shape(x: ir.Value | None, others: list[ir.Value | None], node: ir.Node) -> bool:
    if all(dims(other) == () for other in others):
        return True
    return dims(x) is not None and dims(x) == dims(node.outputs[0])


@rule(*_NEUTRAL)
def drop_neutral_operand(node: ir.Node, op: Builder) -> Replacement:
    """Multiplying by 1, and the like. Multiplying by 0 stays: NaN * 0 is not 0."""
    a, b = node.inputs
    for x, other in [(a, b), (b, a)] if node.op_type in _EITHER_SIDE else [(a, b)]:
        if (array := constant(other)) is None:
            continue
        neutral = np.array(_NEUTRAL[node.op_type]).astype(array.dtype).tobytes()
        if array.tobytes() == neutral * array.size and _has_result_shape(x, [other], node):
            # onnxruntime takes the power of an integer in floating point, which rounds.
            exact = node.op_type != "Pow" or (x and x.dtype and x.dtype.is_floating_point())
            return x if exact else None
    return None


@rule("Where")
def take_known_side(node: ir.Node, op: Builder) -> Replacement:
    """A choice that always falls the same way."""
    condition, a, b = node.inputs
    if (known := constant(condition)) is None or known.any() != known.all():
        return None
    chosen, other = (a, b) if known.all() else (b, a)
    return chosen if _has_result_shape(chosen, [condition, other], node) else None


@rule("Not", "Neg")
def drop_double_negation(node: ir.Node, op: Builder) -> Replacement:
    """Negating twice."""
    first = inner(node, node.op_type)
    return None if first is None else first.inputs[0]


@rule("Dropout")
def drop_inactive_dropout(node: ir.Node, op: Builder) -> Replacement:
    """Outside training, Dropout passes its operand on."""
    active = opset(node) < 7 or is_random(node) or any(map(is_used, node.outputs[1:]))
    return None if active else node.inputs[0]


def _holds_all(narrow: ir.DataType | None, wide: ir.DataType | None) -> bool:
    """Whether a cast from one type to the other keeps every value."""
    if narrow is None or wide is None or ir.DataType.STRING in (narrow, wide):
        return False
    source, target = narrow.numpy(), wide.numpy()
    if source.kind not in "biuf" or target.kind not in "biuf" or wide.name.startswith("FLOAT8"):
        return False
    rounds = source.kind in "iu" and target.kind == "f" and source.itemsize >= target.itemsize
    return bool(np.can_cast(source, target, "safe")) and not rounds


@rule("Cast", "CastLike")
def drop_cast(node: ir.Node, op: Builder) -> Replacement:
    """A cast to the same type, or back from a type that held every value."""
    x, wanted = node.inputs[0], node.outputs[0].dtype
    if x is None or wanted is None:
        return None
    if x.dtype == wanted:
        return x
    first = inner(node, "Cast")
    source = first.inputs[0] if first else None
    if source is not None and source.dtype == wanted and _holds_all(wanted, x.dtype):
        return source
    if node.op_type == "CastLike":
        return op.node("Cast", [x], {**node.attributes, "to": wanted}).outputs
    return None


RULES = (
    *(drop_neutral_operand, take_known_side, drop_double_negation, drop_inactive_dropout),
    drop_cast,
)
