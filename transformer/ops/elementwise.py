"""Ops that work element by element, on operands that broadcast."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import onnx_ir as ir

from shardwright.graph.shapes.sizes import BROADCASTING_OPS
from shardwright.graph.values import dims, ranked
from shardwright.ops.factors import FactorRule, signature
from shardwright.ops.registry import factors


def trailing(value: ir.Value | None, rank: int) -> range:
    """The factors of a value that lines up with the last of `rank` dimensions."""
    return range(rank - len(dims(value) or ()), rank)


def broadcasting(node: ir.Node, **options: Any) -> FactorRule:
    """The rule in which factor `i` is dimension `i` of the first result, for all that have it."""
    rank = len(ranked(node.outputs[0]))
    operands = [trailing(value, rank) for value in node.inputs]
    return signature(node, operands, [trailing(value, rank) for value in node.outputs], **options)


def same_shape(node: ir.Node, **options: Any) -> FactorRule:
    """The rule in which the results follow the first operand, and other operands are whole."""
    axes = range(len(ranked(node.inputs[0])))
    return signature(node, [axes], [axes] * len(node.outputs), **options)


def elementwise(*op_types: str, domain: str = "", linear: Iterable[Iterable[int]] = ()) -> None:
    """Register ops whose operands all broadcast to their results."""
    factors(*op_types, domain=domain)(lambda node: broadcasting(node, linear=linear))


elementwise(*BROADCASTING_OPS, "PRelu", "Clip", "Dropout", "Cast", "IsNaN", "IsInf", "Not")
elementwise("Abs", "Sign", "Ceil", "Floor", "Round", "Reciprocal", "Sqrt", "Exp", "Log", "Erf")
elementwise("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "BitwiseNot")
elementwise("Asinh", "Acosh", "Atanh", "Relu", "LeakyRelu", "ThresholdedRelu", "Elu", "Celu")
elementwise("Selu", "Gelu", "Sigmoid", "HardSigmoid", "HardSwish", "Swish", "Mish", "Softplus")
elementwise("Softsign", "Shrink", "RegexFullMatch", "BitCast", "Expm1", "Log1p", "SwiGLU", "GeGLU")
elementwise("Add", "Sub", linear=[(0, 1)])
elementwise("Mul", linear=[(0,), (1,)])
elementwise("Neg", "Identity", linear=[(0,)])


@factors("Sum")
def total(node: ir.Node) -> FactorRule:
    return broadcasting(node, linear=[range(len(node.inputs))])


@factors("CastLike")
def cast_like(node: ir.Node) -> FactorRule:
    axes = range(len(ranked(node.inputs[0])))
    unread = [f"like{index}" for index in range(len(ranked(node.inputs[1])))]
    return signature(node, [axes, unread], [axes], dropped=unread)
