"""Arithmetic, comparisons and conversions, with StableHLO's rules for their edge cases."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from shardwright.formats.stablehlo.attributes import option
from shardwright.graph.values import constant, contents
from shardwright.rules.stablehlo.to_onnx.bits import total_order
from shardwright.rules.stablehlo.to_onnx.emitter import (
    BOOL,
    F64,
    Emitter,
    dtype_of,
    is_float,
    limits,
    uniform,
    wider,
)
from shardwright.rules.stablehlo.to_onnx.registry import elementwise, result_type
from shardwright.sharding import sizes as sz

_COMPARISONS = {"LT": "Less", "LE": "LessOrEqual", "GT": "Greater", "GE": "GreaterOrEqual"}


def direct(name: str, op_type: str) -> None:
    """Register an elementwise op that ONNX has as it is."""

    @elementwise(name, doc=op_type)
    def lowering(node: ir.Node, op: Emitter, *xs: ir.Value) -> ir.Value:
        return op.node(op_type, xs).outputs[0]


direct("subtract", "Sub")
direct("negate", "Neg")
direct("abs", "Abs")
direct("floor", "Floor")
direct("ceil", "Ceil")
direct("round_nearest_even", "Round")


@elementwise("add")
def add(node: ir.Node, op: Emitter, x: ir.Value, y: ir.Value) -> ir.Value:
    """Add; Or for booleans"""
    return op.Or(x, y) if x.dtype == BOOL else op.Add(x, y)


@elementwise("multiply")
def multiply(node: ir.Node, op: Emitter, x: ir.Value, y: ir.Value) -> ir.Value:
    """Mul; And for booleans"""
    return op.And(x, y) if x.dtype == BOOL else op.Mul(x, y)


@elementwise("chlo.square")
def square(node: ir.Node, op: Emitter, x: ir.Value) -> ir.Value:
    """Mul"""
    return op.Mul(x, x)


@elementwise("maximum")
def maximum(node: ir.Node, op: Emitter, x: ir.Value, y: ir.Value) -> ir.Value:
    """Max; Relu against 0"""
    for a, b in ((x, y), (y, x)):
        if uniform(b) == limits(dtype_of(b))[0]:
            return a
        if is_float(a) and uniform(b) == 0:
            return op.Relu(a)
    return op.Or(x, y) if x.dtype == BOOL else op.Max(x, y)


@elementwise("minimum")
def minimum(node: ir.Node, op: Emitter, x: ir.Value, y: ir.Value) -> ir.Value:
    """Min"""
    return op.And(x, y) if x.dtype == BOOL else op.Min(x, y)


@elementwise("clamp")
def clamp(node: ir.Node, op: Emitter, low: ir.Value, x: ir.Value, high: ir.Value) -> ir.Value:
    """Clip between constants, or Max and Min"""
    least, most = uniform(low), uniform(high)
    if is_float(x) and least is not None and most is not None and least <= most:
        return op.Clip(x, least, most)
    return minimum(node, op, maximum(node, op, x, low), high)


def _is_safe_divisor(y: ir.Value) -> bool:
    """Whether no element is 0 or -1, for which the processor would trap."""
    if (known := contents(y)) is not None:
        return all(sz.at_most(1, size) or sz.at_most(size, -2) for size in known.flat)
    return (array := constant(y)) is not None and not np.isin(array.astype(int), (0, -1)).any()


def _safe_divisor(op: Emitter, y: ir.Value) -> tuple[ir.Value, ir.Value, ir.Value | None]:
    """The divisor with 1 for 0 and -1, and where it was each of those."""
    is_zero = op.Equal(y, 0)
    if not dtype_of(y).is_signed():
        return op.Where(is_zero, 1, y), is_zero, None
    is_minus_one = op.Equal(y, -1)
    return op.Where(op.Or(is_zero, is_minus_one), 1, y), is_zero, is_minus_one


@elementwise("divide")
def divide(node: ir.Node, op: Emitter, x: ir.Value, y: ir.Value) -> ir.Value:
    """Div. As in XLA, an integer over 0 has all bits set, and the least one over -1 is itself"""
    if is_float(x) or _is_safe_divisor(y):
        return op.Div(x, y)
    safe, is_zero, is_minus_one = _safe_divisor(op, y)
    quotient = op.Div(x, safe)
    if is_minus_one is not None:
        quotient = op.Where(is_minus_one, op.Neg(x), quotient)
    return op.Where(is_zero, op.constant(-1, like=x), quotient)


@elementwise("remainder")
def remainder(node: ir.Node, op: Emitter, x: ir.Value, y: ir.Value) -> ir.Value:
    """Mod, or Div for integers, with the sign of the dividend. An integer modulo 0 is itself"""
    if is_float(x):
        return op.Mod(x, y, fmod=1)
    # onnxruntime takes the truncated remainder of integers through doubles.
    if _is_safe_divisor(y):
        return op.Sub(x, op.Mul(op.Div(x, y), y))
    safe, is_zero, _ = _safe_divisor(op, y)
    return op.Where(is_zero, x, op.Sub(x, op.Mul(op.Div(x, safe), safe)))


@elementwise("power")
def power(node: ir.Node, op: Emitter, x: ir.Value, y: ir.Value) -> ir.Value:
    """Pow; repeated squaring for integers, which wrap around"""
    if is_float(x):
        return op.Pow(x, y)
    dtype, known = dtype_of(x), uniform(y)
    result, base = op.constant(1, like=x), x
    bits = dtype.bitwidth - dtype.is_signed()
    for bit in range(known.bit_length() if known is not None and known >= 0 else bits):
        is_clear = op.Equal(op.BitwiseAnd(y, 1 << bit), 0)
        result, base = op.Where(is_clear, result, op.Mul(result, base)), op.Mul(base, base)
    if not dtype.is_signed():
        return result
    # To a negative power, only 1 and -1 give anything but 0, and for them the bits above serve.
    vanishes = op.And(op.Less(y, 0), op.Not(op.Equal(op.Abs(x), 1)))
    return op.Where(vanishes, 0, result)


@elementwise("sign")
def sign(node: ir.Node, op: Emitter, x: ir.Value) -> ir.Value:
    """Sign, keeping NaN and -0"""
    return op.Where(op.Greater(op.Abs(x), 0), op.Sign(x), x) if is_float(x) else op.Sign(x)


@elementwise("round_nearest_afz")
def round_away(node: ir.Node, op: Emitter, x: ir.Value) -> ir.Value:
    """Floor of the magnitude, plus 1 from a half up"""
    x = op.widened(x)
    size = op.Abs(x)
    whole = op.Floor(size)
    carry = op.cast(op.GreaterOrEqual(op.Sub(size, whole), 0.5), dtype_of(x))
    return op.Mul(op.Add(whole, carry), sign(node, op, x))


@elementwise("is_finite")
def is_finite(node: ir.Node, op: Emitter, x: ir.Value) -> ir.Value:
    """Abs and Less"""
    return op.Less(op.Abs(op.widened(x)), np.inf)


@elementwise("chlo.is_inf", "chlo.is_pos_inf", "chlo.is_neg_inf")
def is_infinite(node: ir.Node, op: Emitter, x: ir.Value) -> ir.Value:
    """IsInf"""
    negative, positive = node.op_type != "is_pos_inf", node.op_type != "is_neg_inf"
    return op.IsInf(op.widened(x), detect_negative=int(negative), detect_positive=int(positive))


@elementwise("compare")
def compare(node: ir.Node, op: Emitter, x: ir.Value, y: ir.Value) -> ir.Value:
    """Equal, Less and the like; on the bits for a total order"""
    direction = option(node, "comparison_direction")
    if is_float(x) and option(node, "compare_type") == "TOTALORDER":
        x, y = total_order(op, x), total_order(op, y)
    if direction in _COMPARISONS:
        return op.node(_COMPARISONS[direction], [x, y]).outputs[0]
    if direction == "NE" and x is y and is_float(x):
        return op.IsNaN(x)
    return op.Equal(x, y) if direction == "EQ" else op.Not(op.Equal(x, y))


@elementwise("select")
def select(node: ir.Node, op: Emitter, condition: ir.Value, x: ir.Value, y: ir.Value) -> ir.Value:
    """Where"""
    if (known := uniform(condition)) is not None:
        return x if known else y
    return op.where(condition, x, y)


@elementwise("convert")
def convert(node: ir.Node, op: Emitter, x: ir.Value) -> ir.Value:
    """Cast. As in XLA, a float saturates at an integer type's limits, and NaN becomes 0"""
    return converted(op, x, result_type(node))


def converted(op: Emitter, x: ir.Value, dtype: ir.DataType) -> ir.Value:
    """`convert`, for the ops that convert their operands."""
    if not is_float(x) or not dtype.is_integer():
        return op.cast(x, dtype)
    least, most = limits(dtype)
    x = op.widened(x)
    exact_bits = 53 if x.dtype == F64 else 24
    # Past its exact bits, a float type cannot hold the greatest integer; Clip to the one before.
    inside: Any = most + 1 - (1 << max(most.bit_length() - exact_bits, 0))
    clipped = op.Clip(op.Where(op.IsNaN(x), 0, x), float(least), float(inside))
    whole = op.cast(clipped, dtype if dtype.bitwidth >= 8 else wider(dtype))
    if inside == most:
        return op.cast(whole, dtype)
    return op.Where(op.Greater(x, float(inside)), op.constant(most, dtype=dtype), whole)


@elementwise("real", "chlo.conj")
def real_part(node: ir.Node, op: Emitter, x: ir.Value) -> ir.Value:
    """Nothing, of a real number"""
    return x


@elementwise("imag")
def imaginary_part(node: ir.Node, op: Emitter, x: ir.Value) -> ir.Value:
    """0, of a real number"""
    return op.constant(0, like=x)
