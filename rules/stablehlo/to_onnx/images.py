"""Tidying what follows a convolution: channels stay first, and scales and shifts can fold in."""

from __future__ import annotations

import onnx_ir as ir

from shardwright.graph.builder import Builder
from shardwright.graph.nodes import permutation
from shardwright.graph.values import dims, ranked, stored
from shardwright.rewriting.rule import rule
from shardwright.rules.stablehlo.to_onnx.arrays import rank, reshape, transpose
from shardwright.rules.stablehlo.to_onnx.emitter import (
    F32,
    Emitter,
    made_by,
    operands,
    parts_of,
    uniform,
)

_IMAGE = "shardwright.image"
_POOLS = ("MaxPool", "AveragePool")
_LONGEST_CHAIN = 6
_ON_WEIGHTS = ("Add", "Mul", "Neg", "Sqrt", "Reciprocal", "Unsqueeze", "Reshape")


def _is_from_weights(value: ir.Value, depth: int = _LONGEST_CHAIN) -> bool:
    if node := made_by(value, *_ON_WEIGHTS):
        return depth > 0 and all(_is_from_weights(x, depth - 1) for x in operands(node))
    return stored(value) is not None


def _is_convolved(value: ir.Value, depth: int = _LONGEST_CHAIN) -> bool:
    """Whether a value is a convolution, scaled and shifted."""
    if node := made_by(value, "Transpose", "Add", "Mul"):
        return depth > 0 and _is_convolved(operands(node)[0], depth - 1)
    return made_by(value, "Conv") is not None


@rule("Sub", "Div")
def normalize_by_add_and_mul(node: ir.Node, op: Builder) -> ir.Value | None:
    """A batch normalization after a convolution only adds and multiplies."""
    x, y = operands(node)
    if not _is_convolved(x) or not _is_from_weights(y):
        return None
    return op.Add(x, op.Neg(y)) if node.op_type == "Sub" else op.Mul(x, op.Reciprocal(y))


def _is_image(value: ir.Value) -> bool:
    """Whether a value's channels are first because a convolution or a pool has them so."""
    return _IMAGE in value.meta or bool(made_by(value, "Conv", "ConvTranspose", *_POOLS))


def _untransposed(value: ir.Value) -> tuple[ir.Value, ir.Node | None]:
    moved = made_by(value, "Transpose")
    return operands(moved)[0] if moved else value, moved


def _transposed(op: Builder, value: ir.Value, moved: ir.Node | None) -> ir.Value:
    return op.copy(moved, [value]).outputs[0] if moved else value


@rule("Div")
def average_pool(node: ir.Node, op: Builder) -> ir.Value | None:
    """A window's sum over its count is its average."""
    (total, moved), count = _untransposed(operands(node)[0]), operands(node)[1]
    scaled = parts_of(total, "Mul")
    if not scaled or not made_by(scaled[0], "AveragePool") or dims(count) != ():
        return None
    if uniform(count) is None or uniform(count) != uniform(scaled[1]):
        return None
    return _transposed(op, scaled[0], moved)


@rule("Relu")
def rectify_before_pooling(node: ir.Node, op: Builder) -> ir.Value | None:
    """Relu commutes with MaxPool, whose NaNs cost less to keep after it."""
    (x,) = operands(node)
    pooled, moved = _untransposed(x)
    pool = made_by(pooled, "MaxPool")
    if pool is None or x.dtype != F32 or len(x.uses()) > 1 or len(pooled.uses()) > 1:
        return None
    if set(pool.attributes["dilations"].as_ints()) != {1}:
        return None  # A dilated window may hold only padding.
    return _transposed(op, op.copy(pool, [op.Relu(pool.inputs[0])]).outputs[0], moved)


@rule("Add", "Sub", "Mul", "Div", "Relu", "Clip", "Sigmoid", "Tanh", "Gelu")
def keep_channels_first(node: ir.Node, op: Builder) -> ir.Value | None:
    """An elementwise op goes before the Transpose that puts an image's channels last."""
    order = [0, *range(2, count := rank(node.outputs[0])), 1]
    moves = [made_by(x, "Transpose") for x in operands(node)]
    moves = [moved if moved and permutation(moved) == order else None for moved in moves]
    if not any(moved and _is_image(operands(moved)[0]) for moved in moves):
        return None
    inputs = []
    for x, moved in zip(operands(node), moves, strict=True):
        if moved or not rank(x):
            inputs.append(operands(moved)[0] if moved else x)
        elif isinstance(channels := ranked(x)[-1], int) and set(ranked(x)[:-1]) <= {1}:
            inputs.append(reshape(Emitter(op), x, [channels, *[1] * (count - 2)]))
        else:
            return None
    result = op.copy(node, inputs).outputs[0]
    result.meta[_IMAGE] = True
    return op.Transpose(result, perm=order)


@rule("Transpose")
def merge_transposes(node: ir.Node, op: Builder) -> ir.Value | None:
    """Two transposes in a row become one, or none."""
    (x,) = operands(node)
    return transpose(Emitter(op), x, permutation(node)) if made_by(x, "Transpose") else None


RULES = (
    *(normalize_by_add_and_mul, average_pool, rectify_before_pooling),
    *(keep_channels_first, merge_transposes),
)
