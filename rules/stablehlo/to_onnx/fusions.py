"""Recognizing, in lowered ops, the functions that JAX spells out and ONNX has as one op."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import numpy as np
import onnx_ir as ir

from shardwright.graph.builder import Builder
from shardwright.graph.names import Names
from shardwright.graph.nodes import setting
from shardwright.graph.values import dims, ranked, sharding_of
from shardwright.rewriting.matching import COMMUTATIVE
from shardwright.rewriting.patterns import Match
from shardwright.rewriting.rule import rule
from shardwright.rules.stablehlo.to_onnx.arrays import reshape
from shardwright.rules.stablehlo.to_onnx.chlo import scalar_function
from shardwright.rules.stablehlo.to_onnx.emitter import (
    F32,
    Emitter,
    is_float,
    made_by,
    operands,
    parts_of,
    uniform,
)
from shardwright.rules.stablehlo.to_onnx.loops import formal
from shardwright.rules.stablehlo.to_onnx.registry import apply
from shardwright.sharding import sizes as sz

_REDUCTIONS = ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd")


def _is_plain(match: Match) -> bool:
    """Whether all of a match is in float32, and no sharding inside it would be lost."""
    inner = (node.outputs[0] for node in match.nodes if node is not match.root)
    return match.root.outputs[0].dtype == F32 and not any(map(sharding_of, inner))


@rule("Unsqueeze")
def keep_reduced_axes(node: ir.Node, op: Builder) -> ir.Value | None:
    """A reduction whose axes are put back keeps them."""
    inner = made_by(node.inputs[0], *_REDUCTIONS)
    if inner is None or len(inner.outputs[0].uses()) > 1:
        return None
    x, axes = operands(inner)[0], setting(inner, "axes")
    if dims(node.outputs[0]) != tuple(1 if a in axes else n for a, n in enumerate(ranked(x))):
        return None
    return op.node(inner.op_type, [x], {"axes": axes, "keepdims": 1}).outputs[0]


@rule("Div")
def mean(node: ir.Node, op: Builder) -> ir.Value | None:
    """A sum over its count is a mean."""
    total, count = operands(node)
    if not is_float(total) or dims(total) != dims(node.outputs[0]) or not uniform(count):
        return None
    if inner := made_by(total, "ReduceSum"):
        x, axes = operands(inner)[0], setting(inner, "axes")
        if uniform(count) == sz.product(ranked(x)[axis] for axis in axes):
            return op.ReduceMean(x, axes=axes, keepdims=setting(inner, "keepdims"))
    return None


def _reduced(value: ir.Value, op_type: str) -> tuple[ir.Value, list[int]] | None:
    node = made_by(value, op_type)
    return (
        (operands(node)[0], setting(node, "axes")) if node and setting(node, "keepdims") else None
    )


def _softmax_of(shifted: ir.Value, total: ir.Value) -> tuple[ir.Value, int] | None:
    """`x` and the axis, given `x - max(x)` and the sum of its exponentials."""
    difference, summed = parts_of(shifted, "Sub"), _reduced(total, "ReduceSum")
    if not difference or not summed or parts_of(summed[0], "Exp") != [shifted]:
        return None
    (x, peak), axes = difference, summed[1]
    return (x, axes[0]) if len(axes) == 1 and _reduced(peak, "ReduceMax") == (x, axes) else None


@rule("Div")
def softmax(node: ir.Node, op: Builder) -> ir.Value | None:
    """Softmax."""
    top, total = operands(node)
    if (shifted := parts_of(top, "Exp")) and (found := _softmax_of(shifted[0], total)):
        return op.Softmax(found[0], axis=found[1])
    return None


@rule("Sub")
def log_softmax(node: ir.Node, op: Builder) -> ir.Value | None:
    """LogSoftmax."""
    shifted, log_total = operands(node)
    if (total := parts_of(log_total, "Log")) and (found := _softmax_of(shifted, total[0])):
        return op.LogSoftmax(found[0], axis=found[1])
    return None


def _unshaped(value: ir.Value) -> ir.Value:
    while inner := made_by(value, "Unsqueeze"):
        value = operands(inner)[0]
    return value


def _mean_of(value: ir.Value) -> ir.Value | None:
    """What a value is the mean of, over the last axis."""
    node = made_by(_unshaped(value), "ReduceMean")
    if node is None or setting(node, "axes") != [len(ranked(node.inputs[0])) - 1]:
        return None
    return operands(node)[0]


def _root_of(value: ir.Value | None) -> ir.Value | None:
    """What a value is the square of."""
    if (factors := parts_of(value, "Mul")) and factors[0] is factors[1]:
        return factors[0]
    power = parts_of(value, "Pow")
    return power[0] if power and uniform(power[1]) == 2 else None


def _is_column_of(statistic: ir.Value, x: ir.Value) -> bool:
    return dims(statistic) == (*ranked(x)[:-1], 1)


def _centered(value: ir.Value | None) -> ir.Value | None:
    """`x`, given `x - mean(x)`."""
    parts = parts_of(value, "Sub")
    is_centered = parts and _mean_of(parts[1]) is parts[0] and _is_column_of(parts[1], parts[0])
    return parts[0] if is_centered else None


def _variance_of(value: ir.Value) -> ir.Value | None:
    value = _unshaped(value)
    if x := _centered(_root_of(_mean_of(value))):
        return x
    # The mean of the squares less the square of the mean, which Flax keeps from going below 0.
    if not (parts := parts_of((parts_of(value, "Relu") or [value])[0], "Sub")):
        return None
    x, average = _root_of(_mean_of(parts[0])), _root_of(parts[1])
    return x if average and _mean_of(average) is x else None


def _epsilon(deviation: ir.Value, x: ir.Value) -> float | None:
    """`epsilon`, given `sqrt(variance(x) + epsilon)`."""
    radicand = parts_of(_unshaped(deviation), "Sqrt")
    if not radicand or not (terms := parts_of(radicand[0], "Add")):
        return None
    return (
        uniform(terms[1]) if _variance_of(terms[0]) is x and _is_column_of(deviation, x) else None
    )


def _factors(value: ir.Value, depth: int = 2) -> tuple[list[ir.Value], list[ir.Value]]:
    """What a product multiplies by, and what it divides by."""
    if inverse := parts_of(value, "Reciprocal"):
        return [], inverse
    if depth and (node := made_by(value, "Mul", "Div")):
        x, y = operands(node)
        above, below = _factors(x, depth - 1)
        more = _factors(y, depth - 1) if node.op_type == "Mul" else ([], [y])
        return above + more[0], below + more[1]
    return [value], []


def _per_feature(op: Builder, value: ir.Value, x: ir.Value) -> ir.Value | None:
    """A value as a vector over the last axis of `x`, if that is all that it varies along."""
    sizes, width = ranked(value), ranked(x)[-1]
    if not isinstance(width, int) or sizes != (*[1] * (len(sizes) - 1), width):
        return None
    return reshape(Emitter(op), value, [width]) if len(sizes) <= len(ranked(x)) else None


@rule("Mul", "Div")
def layer_norm(node: ir.Node, op: Builder) -> ir.Value | None:
    """LayerNormalization, over the last axis."""
    if sharding_of(node.outputs[0]) or node.outputs[0].dtype != F32:
        return None
    above, below = _factors(node.outputs[0])
    x = next(filter(None, map(_centered, above)), None)
    if x is None or len(below) != 1 or (epsilon := _epsilon(below[0], x)) is None:
        return None
    gains, width = [v for v in above if _centered(v) is not x], ranked(x)[-1]
    if len(gains) != len(above) - 1 or len(gains) > 1 or not isinstance(width, int):
        return None
    scale = _per_feature(op, gains[0], x) if gains else op.Expand(op.constant(1, like=x), [width])
    return scale and op.LayerNormalization(x, scale, epsilon=epsilon)


@rule("Mul", "Add")
def scale_and_bias(node: ir.Node, op: Builder) -> ir.Value | None:
    """LayerNormalization takes in the scale and the bias that follow it."""
    for normal, other in (operands(node), operands(node)[::-1]):
        inner = made_by(normal, "LayerNormalization")
        if inner is None or len(inner.inputs) > 2 or len(normal.uses()) > 1:
            continue
        x, scale = operands(inner)
        if (node.op_type == "Add" or uniform(scale) == 1) and (given := _per_feature(op, other, x)):
            inputs = [x, scale, given] if node.op_type == "Add" else [x, given]
            return op.copy(inner, inputs).outputs[0]
    return None


def _tanh_gelu(p: Any, x: Any) -> Any:
    return x * (0.5 * (1.0 + p.Tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x)))))


@rule(_tanh_gelu)
def tanh_gelu(match: Match, op: Builder) -> ir.Value | None:
    """Gelu, in its approximation by tanh."""
    return op.Gelu(match.x, approximate="tanh") if _is_plain(match) else None


@cache
def _lowered_erfc() -> ir.Value:
    """The `erfc` of an argument, as StableHLO expands it. `jax.export` holds that expansion."""
    op = Emitter(Builder({}, Names()))
    return apply(op, scalar_function("erfc", F32, 1), [formal(op, "x", F32)])[0]


def _is_erfc(value: ir.Value, argument: ir.Value) -> bool:
    @cache
    def same(model: ir.Value, actual: ir.Value) -> bool:
        if (node := model.producer()) is None:
            return actual is argument
        if (number := uniform(model)) is not None:
            return bool(uniform(actual) == number)
        wanted, found = operands(node), parts_of(actual, node.op_type)
        orders = [found, found[::-1]] if node.op_type in COMMUTATIVE else [found]
        return len(found) == len(wanted) and any(all(map(same, wanted, xs)) for xs in orders)

    return same(_lowered_erfc(), value)


def _exact_gelu(p: Any, x: Any, erfc: Any) -> Any:
    return 0.5 * x * erfc


@rule(_exact_gelu)
def exact_gelu(match: Match, op: Builder) -> ir.Value | None:
    """Gelu, from `x / 2 * erfc(-x / sqrt(2))`."""
    if not _is_plain(match) or not made_by(match.erfc, "Where"):
        return None
    for negated in (n.outputs[0] for n in match.x.consumers() if n.op_type == "Neg"):
        for scaled in (n for n in negated.consumers() if n.op_type == "Mul"):
            is_scaled = float(np.float32(math.sqrt(0.5))) in map(uniform, operands(scaled))
            if is_scaled and _is_erfc(match.erfc, scaled.outputs[0]):
                return op.Gelu(match.x)
    return None


def _gate(p: Any, x: Any, y: Any) -> Any:
    return y * (1.0 / (1.0 + p.Exp(-x)))


@rule(_gate)
def sigmoid_gate(match: Match, op: Builder) -> ir.Value | None:
    """Sigmoid, where it is a gate. Its error is small against 1, though not against its result."""
    return op.Mul(match.y, op.Sigmoid(match.x)) if _is_plain(match) else None


RULES = (
    *(keep_reduced_axes, mean, softmax, log_softmax),
    *(layer_norm, scale_and_bias, tanh_gelu, exact_gelu, sigmoid_gate),
)
