"""Elementary functions, to within a few units in the last place.

onnxruntime has few of them in float64, and its sine loses digits near a zero. Those are built here.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from shardwright.rules.stablehlo.to_onnx.arithmetic import direct, sign
from shardwright.rules.stablehlo.to_onnx.emitter import F64, Emitter
from shardwright.rules.stablehlo.to_onnx.registry import elementwise

direct("exponential", "Exp")
direct("log", "Log")
direct("sqrt", "Sqrt")
direct("tanh", "Tanh")

_HALF_PI_PARTS = (1.5707963267341256, 6.077100506303966e-11, 2.0222662487959506e-21)
"""Their sum is pi/2. The first two have 33 bits, so their small multiples are exact."""
_LARGEST_REDUCED = 2.0**20


def _polynomial(op: Emitter, x: ir.Value, coefficients: Sequence[float]) -> ir.Value:
    """With the constant term first."""
    total = op.constant(coefficients[-1], like=x)
    for coefficient in reversed(coefficients[:-1]):
        total = op.Add(op.Mul(total, x), coefficient)
    return total


@elementwise("rsqrt")
def reciprocal_root(node: ir.Node, op: Emitter, x: ir.Value) -> ir.Value:
    """Sqrt and Reciprocal"""
    return op.Reciprocal(op.Sqrt(op.widened(x)))


@elementwise("cbrt")
def cube_root(node: ir.Node, op: Emitter, x: ir.Value) -> ir.Value:
    """Pow and one step of Newton's method, in float64"""
    x = op.cast(x, F64)
    root = op.Mul(op.Pow(op.Abs(x), op.constant(1 / 3, like=x)), sign(node, op, x))
    step = op.Div(op.Sub(root, op.Div(x, op.Mul(root, root))), 3)
    return op.Sub(root, op.Where(op.IsNaN(step), 0, step))


@elementwise("logistic")
def logistic(node: ir.Node, op: Emitter, x: ir.Value) -> ir.Value:
    """Exp and Reciprocal, since onnxruntime's Sigmoid loses the digits of small results"""
    return op.Reciprocal(op.Add(op.Exp(op.Neg(op.widened(x))), 1))


@elementwise("log_plus_one")
def log_plus_one(node: ir.Node, op: Emitter, x: ir.Value) -> ir.Value:
    """Log in float64, corrected for the rounding of 1 + x"""
    x = op.cast(x, F64)
    rounded = op.Add(x, 1)
    lost = op.Div(op.Sub(x, op.Sub(rounded, 1)), rounded)
    result = op.Add(op.Log(rounded), op.Where(op.IsNaN(lost), 0, lost))
    return op.Where(op.Not(op.Equal(rounded, 1)), result, x)


@elementwise("exponential_minus_one")
def exp_minus_one(node: ir.Node, op: Emitter, x: ir.Value) -> ir.Value:
    """Exp in float64, and its series near 0"""
    terms = 16 if x.dtype == F64 else 9
    x = op.cast(x, F64)
    series = op.Mul(x, _polynomial(op, x, [1 / math.factorial(n + 1) for n in range(terms)]))
    return op.Where(op.Greater(op.Abs(x), 0.5), op.Sub(op.Exp(x), 1), series)


def _shifted_sine(op: Emitter, x: ir.Value, quarter_turns: int) -> ir.Value:
    """sin(x + quarter_turns * pi/2) in float64, from an angle of at most pi/4."""
    turns = op.Round(op.Mul(x, 2 / math.pi))
    turns = op.Where(op.Less(op.Abs(turns), _LARGEST_REDUCED), turns, 0)
    angle = x
    for part in _HALF_PI_PARTS:
        angle = op.Sub(angle, op.Mul(turns, part))
    turns = op.Add(turns, quarter_turns)
    quadrant = op.Sub(turns, op.Mul(op.Floor(op.Mul(turns, 0.25)), 4))
    is_odd = op.Equal(op.Mod(quadrant, 2, fmod=1), 1)
    value = op.Where(is_odd, op.Cos(angle), op.Sin(angle))
    return op.Where(op.Greater(quadrant, 1), op.Neg(value), value)


@elementwise("sine")
def sine(node: ir.Node, op: Emitter, x: ir.Value) -> ir.Value:
    """Sin"""
    return _shifted_sine(op, x, 0) if x.dtype == F64 else op.Sin(x)


@elementwise("cosine")
def cosine(node: ir.Node, op: Emitter, x: ir.Value) -> ir.Value:
    """Cos"""
    return _shifted_sine(op, x, 1) if x.dtype == F64 else op.Cos(x)


@elementwise("tan", "chlo.tan")
def tangent(node: ir.Node, op: Emitter, x: ir.Value) -> ir.Value:
    """Tan; Sin over Cos in float64"""
    if x.dtype == F64:
        return op.Div(_shifted_sine(op, x, 0), _shifted_sine(op, x, 1))
    return op.Tan(op.widened(x))


def _is_negative(op: Emitter, x: ir.Value) -> ir.Value:
    """Counting -0."""
    return op.Less(op.Add(x, op.Reciprocal(x)), 0)


@elementwise("atan2")
def angle_of(node: ir.Node, op: Emitter, y: ir.Value, x: ir.Value) -> ir.Value:
    """The series of the arctangent in float64, by octants"""
    terms = 22 if x.dtype == F64 else 11
    y, x = op.cast(y, F64), op.cast(x, F64)
    rise, run = op.Abs(y), op.Abs(x)
    low, high = op.Min(rise, run), op.Max(rise, run)
    ratio = op.Where(op.Equal(low, np.inf), 1, op.Where(op.Equal(high, 0), 0, op.Div(low, high)))
    is_far = op.Greater(ratio, math.tan(math.pi / 8))
    t = op.Where(is_far, op.Div(op.Sub(ratio, 1), op.Add(ratio, 1)), ratio)
    series = [(-1) ** n / (2 * n + 1) for n in range(terms)]
    angle = op.Mul(t, _polynomial(op, op.Mul(t, t), series))
    angle = op.Where(is_far, op.Add(angle, math.pi / 4), angle)
    angle = op.Where(op.Greater(rise, run), op.Sub(math.pi / 2, angle), angle)
    angle = op.Where(_is_negative(op, x), op.Sub(math.pi, angle), angle)
    return op.Where(op.Not(_is_negative(op, y)), angle, op.Neg(angle))
