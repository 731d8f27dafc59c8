"""Arithmetic, logic, casts and activations."""

from __future__ import annotations

import math
from functools import partial, reduce

import onnx_ir as ir

from shardwright.graph.nodes import is_random, setting
from shardwright.rules.opsets.form import Blocked
from shardwright.rules.stablehlo.from_onnx.emitter import BOOL, Hlo, dtype, rank, shape
from shardwright.rules.stablehlo.from_onnx.registry import RAISINGS, Raising, raises

_UNARY = {
    **{name: name.lower() for name in ("Ceil", "Floor", "Log", "Not", "Sqrt", "Tan", "Tanh")},
    **{name: f"chlo.{name.lower()}" for name in ("Acos", "Acosh", "Asin", "Asinh", "Atan")},
    **{name: f"chlo.{name.lower()}" for name in ("Atanh", "Cosh", "Erf", "Sinh")},
    "BitwiseNot": "not",
    "Cos": "cosine",
    "Exp": "exponential",
    "Neg": "negate",
    "Round": "round_nearest_even",
    "Sigmoid": "logistic",
    "Sin": "sine",
}
_FOLDED = {
    **{f"{kind}{name}": name.lower() for name in ("And", "Or", "Xor") for kind in ("", "Bitwise")},
    "Add": "add",
    "Div": "divide",
    "Max": "maximum",
    "Min": "minimum",
    "Mul": "multiply",
    "Sub": "subtract",
    "Sum": "add",
}
_DIRECTIONS = {
    "Equal": "EQ",
    "Greater": "GT",
    "GreaterOrEqual": "GE",
    "Less": "LT",
    "LessOrEqual": "LE",
}


def _unary(node: ir.Node, h: Hlo, x: ir.Value) -> ir.Value:
    return h.each(_UNARY[node.op_type], x)


def _folded(node: ir.Node, h: Hlo, *operands: ir.Value) -> ir.Value:
    return reduce(partial(h.each, _FOLDED[node.op_type]), operands)


RAISINGS.update(dict.fromkeys(_UNARY, Raising(_unary, "The StableHLO or CHLO op of that meaning")))
RAISINGS.update(dict.fromkeys(_FOLDED, Raising(_folded, "`broadcast_in_dim` and the binary op")))


@raises(*_DIRECTIONS)
def comparison(node: ir.Node, h: Hlo, x: ir.Value, y: ir.Value) -> ir.Value:
    """`compare`."""
    return h.compare(x, _DIRECTIONS[node.op_type], y)


@raises("IsNaN")
def is_nan(node: ir.Node, h: Hlo, x: ir.Value) -> ir.Value:
    """`compare`."""
    return h.compare(x, "NE", x)


@raises("IsInf")
def is_infinite(node: ir.Node, h: Hlo, x: ir.Value) -> ir.Value:
    """`compare`."""
    ends = {"detect_negative": -math.inf, "detect_positive": math.inf}
    found = [h.compare(x, "EQ", end) for name, end in ends.items() if setting(node, name, 1)]
    return reduce(h.or_, found) if found else h.full(False, BOOL, shape(x))


@raises("Where")
def where(node: ir.Node, h: Hlo, condition: ir.Value, x: ir.Value, y: ir.Value) -> ir.Value:
    """`select`."""
    return h.select(condition, x, y)


@raises("Cast", "CastLike")
def cast(node: ir.Node, h: Hlo, x: ir.Value, *_: ir.Value) -> ir.Value:
    """`convert`."""
    return h.convert(x, dtype(node.outputs[0]))


@raises("Abs", "Sign")
def magnitude_or_sign(node: ir.Node, h: Hlo, x: ir.Value) -> ir.Value:
    """`abs`, `sign`."""
    if dtype(x).is_signed():
        return h.each(node.op_type.lower(), x)
    return x if node.op_type == "Abs" else h.minimum(x, 1)


@raises("Reciprocal")
def reciprocal(node: ir.Node, h: Hlo, x: ir.Value) -> ir.Value:
    """Elementwise arithmetic."""
    return h.divide(1, x)


@raises("Mean", wide=True)
def mean(node: ir.Node, h: Hlo, *operands: ir.Value) -> ir.Value:
    """Elementwise arithmetic."""
    return h.divide(reduce(h.add, operands), len(operands))


@raises("Pow", wide=True)
def power(node: ir.Node, h: Hlo, x: ir.Value, exponent: ir.Value) -> ir.Value:
    """`power`."""
    if dtype(x).is_integer() and dtype(exponent).is_floating_point():
        x = h.convert(x, ir.DataType.DOUBLE)
    return h.power(x, h.convert(exponent, dtype(x)))


@raises("Mod")
def modulo(node: ir.Node, h: Hlo, x: ir.Value, y: ir.Value) -> ir.Value:
    """`remainder`, with the divisor's sign unless `fmod`."""
    rest = h.remainder(x, y)
    if setting(node, "fmod", 0) or not dtype(x).is_signed():
        return rest
    signs_differ = h.xor(h.compare(rest, "LT", 0), h.compare(y, "LT", 0))
    return h.select(h.and_(signs_differ, h.compare(rest, "NE", 0)), h.add(rest, y), rest)


@raises("BitShift")
def shift(node: ir.Node, h: Hlo, x: ir.Value, count: ir.Value) -> ir.Value:
    """A shift."""
    if setting(node, "direction") == "LEFT":
        return h.shift_left(x, count)
    return (h.shift_right_arithmetic if dtype(x).is_signed() else h.shift_right_logical)(x, count)


@raises("Relu")
def relu(node: ir.Node, h: Hlo, x: ir.Value) -> ir.Value:
    """`maximum`, `minimum`."""
    return h.maximum(x, 0)


@raises("Clip")
def clip(
    node: ir.Node, h: Hlo, x: ir.Value, low: ir.Value | None = None, high: ir.Value | None = None
) -> ir.Value:
    """`maximum`, `minimum`."""
    # A bound that is left out is the type's finite end, so an infinity is clipped too.
    kind = dtype(x)
    x = h.maximum(x, kind.min if low is None else h.reshape(low, ()))
    return h.minimum(x, kind.max if high is None else h.reshape(high, ()))


@raises("Gelu", wide=True)
def gelu(node: ir.Node, h: Hlo, x: ir.Value) -> ir.Value:
    """Elementwise arithmetic."""
    if setting(node, "approximate", "none") == "tanh":
        cubic = h.add(x, h.multiply(h.multiply(h.multiply(x, x), x), 0.044715))
        # The same as (1 + tanh) / 2, which loses its digits below zero.
        return h.multiply(x, h.logistic(h.multiply(cubic, math.sqrt(8 / math.pi))))
    step = h.each("chlo.erf", h.multiply(x, math.sqrt(0.5)))
    return h.multiply(h.multiply(x, 0.5), h.add(step, 1))


@raises("Softplus", wide=True)
def softplus(node: ir.Node, h: Hlo, x: ir.Value) -> ir.Value:
    """Elementwise arithmetic."""
    # The standard's log(exp(x) + 1) overflows.
    return h.add(h.maximum(x, 0), h.log_plus_one(h.exponential(h.negate(h.abs(x)))))


@raises("Dropout")
def dropout(node: ir.Node, h: Hlo, x: ir.Value, *_: ir.Value | None) -> list[ir.Value]:
    """Nothing; refused in training mode."""
    if is_random(node):
        raise Blocked("it may be in training mode, where it draws random numbers")
    return [x, h.full(True, BOOL, shape(x))]


def _spread(node: ir.Node, h: Hlo, parameter: ir.Value, x: ir.Value) -> ir.Value:
    """A scale or a zero point for each element."""
    if math.prod(shape(parameter)) == 1:
        return h.reshape(parameter, ())
    along = setting(node, "axis", 1) % rank(x)
    if block := setting(node, "block_size", 0):
        return h.take(parameter, along, [i // block for i in range(shape(x)[along])])
    return h.broadcast(parameter, shape(x), [along])


@raises("DequantizeLinear", wide=True)
def dequantize(
    node: ir.Node, h: Hlo, x: ir.Value, scale: ir.Value, zero: ir.Value | None = None
) -> ir.Value:
    """Elementwise arithmetic."""
    steps = h.convert(x, dtype(scale))
    if zero is not None:
        steps = h.subtract(steps, _spread(node, h, h.convert(zero, dtype(scale)), x))
    return h.multiply(steps, _spread(node, h, scale, x))


@raises("QuantizeLinear", wide=True)
def quantize(
    node: ir.Node, h: Hlo, x: ir.Value, scale: ir.Value, zero: ir.Value | None = None
) -> ir.Value:
    """Elementwise arithmetic."""
    if setting(node, "precision", 0) or not dtype(scale).is_floating_point():
        raise Blocked("only a division in float32 is supported")
    kind, x = dtype(node.outputs[0]), h.convert(x, dtype(scale))
    steps = h.round_nearest_even(h.divide(x, _spread(node, h, scale, x)))
    if zero is not None:
        steps = h.add(steps, _spread(node, h, h.convert(zero, dtype(scale)), x))
    return h.minimum(h.maximum(steps, kind.min), kind.max)
