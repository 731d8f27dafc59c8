"""Arithmetic on 8-bit integers, and quantization by a range that is measured on each call."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from shardwright.graph.nodes import axis, operand, setting
from shardwright.graph.shapes.contrib import MICROSOFT
from shardwright.graph.values import dims, ranked
from shardwright.ops.contraction import matmul_factors
from shardwright.ops.elementwise import broadcasting, same_shape
from shardwright.ops.factors import Entry, FactorRule, Label, labels_of, signature
from shardwright.ops.local import Local
from shardwright.ops.registry import factors, local_form
from shardwright.ops.windows import convolution_factors, framed


def _parameter(node: ir.Node, index: int, matrix: Sequence[Label]) -> list[Entry]:
    """A scale or zero point of a product's operand: one in all, or one for each row or column."""
    rank = len(dims(operand(node, index)) or ())
    if rank == 1:
        return [next((label for label in matrix if label in ("m", "n")), None)]
    return [None if label == "k" else label for label in matrix[len(matrix) - rank :]]


@factors("MatMulInteger")
def integer_product(node: ir.Node) -> FactorRule:
    a, b, result = matmul_factors(*node.inputs[:2])
    zero_points = _parameter(node, 2, a), _parameter(node, 3, b)
    return signature(node, [a, b, *zero_points], [result], reduced=["k"])


@factors("QLinearMatMul")
def requantized_product(node: ir.Node) -> FactorRule:
    """The sum is rounded to 8 bits, so no device can have only a part of it."""
    a, b, result = matmul_factors(node.inputs[0], node.inputs[3])
    operands: list[Sequence[Entry]] = []
    for first, matrix in ((0, a), (3, b)):
        operands += [matrix, *(_parameter(node, first + i, matrix) for i in (1, 2))]
    varying = any(size != 1 for size in ranked(node.inputs[6]))
    return signature(node, operands, [result], whole=result if varying else ())


@factors("QGemm", domain=MICROSOFT)
def quantized_gemm(node: ir.Node) -> FactorRule:
    a = "km" if setting(node, "transA", 0) else "mk"
    b = "nk" if setting(node, "transB", 0) else "kn"
    bias = "mn"[2 - len(dims(operand(node, 6)) or ()) :]
    columns = [_parameter(node, index, ["k", "n"]) for index in (4, 5)]
    return signature(node, [a, None, None, b, *columns, bias], ["mn"])


@factors("MatMulIntegerToFloat", domain=MICROSOFT)
def scaled_product(node: ir.Node) -> FactorRule:
    a, b, result = matmul_factors(*node.inputs[:2])
    parameters = [_parameter(node, index, b if index % 2 else a) for index in range(2, 6)]
    if len(ranked(node.inputs[2])) == 1:
        parameters[0] = ["n"]  # The kernel broadcasts this scale, as the Mul that it replaced did.
    return signature(node, [a, b, *parameters, ["n"]], [result], reduced=["k"])


@local_form("MatMulIntegerToFloat", domain=MICROSOFT)
def scaled_product_adding_its_bias_once(local: Local) -> Sequence[ir.Value]:
    return local.copy(local.inputs if local.leads else local.inputs[:6])


def _per_filter(node: ir.Node, index: int, weight: Sequence[Entry]) -> Sequence[Entry]:
    return weight[: len(dims(operand(node, index)) or ())]


@factors("ConvInteger")
def integer_convolution(node: ir.Node) -> FactorRule:
    x, w, y, sizes = convolution_factors(node, node.inputs[1])
    return signature(node, [x, w, None, _per_filter(node, 3, w)], [y], sizes=sizes, reduced=["in"])


@factors("QLinearConv")
def requantized_convolution(node: ir.Node) -> FactorRule:
    x, w, y, sizes = convolution_factors(node, node.inputs[3])
    scale, zero_point, bias = (_per_filter(node, index, w) for index in (4, 5, 8))
    operands = [x, None, None, w, scale, zero_point, None, None, bias]
    return signature(node, operands, [y], sizes=sizes, whole=["in"])


@local_form("ConvInteger", "QLinearConv")
def convolve_padded_with_the_zero_point(local: Local) -> Sequence[ir.Value]:
    x, attributes = framed(local, 0 if operand(local.node, 2) is None else local.input(2))
    return local.copy([x, *local.inputs[1:]], group=local.length("group"), **attributes)


@factors("DynamicQuantizeLinear")
def dynamic_quantization(node: ir.Node) -> FactorRule:
    axes = range(len(ranked(node.inputs[0])))
    return signature(node, [axes], [axes], exchanged=axes)


def _by_the_global_range(local: Local) -> Sequence[ir.Value]:
    """The op itself turns the two extremes into a scale, so that it rounds as it does unsplit."""
    op, x = local.op, local.input(0)
    extremes = (op.ReduceMax(x, keepdims=0), op.Neg(op.ReduceMin(x, keepdims=0)))
    own = op.Relu(op.Concat(*(op.Unsqueeze(each, axes=[0]) for each in extremes), axis=0))
    bounds = op.Mul(local.combine(own, labels_of(local.rule.operands[0]), "max"), [1, -1])
    _, scale, zero_point = op.DynamicQuantizeLinear(bounds, outputs=3)
    return op.QuantizeLinear(x, scale, zero_point), scale, zero_point


local_form("DynamicQuantizeLinear")(_by_the_global_range)


@factors("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_product(node: ir.Node) -> FactorRule:
    a, b, result = matmul_factors(*node.inputs[:2])
    operands: list[Sequence[Entry]] = [a, b, _parameter(node, 2, b), _parameter(node, 3, b), ["n"]]
    return signature(node, operands, [result], reduced=["k"], exchanged=a)


@local_form("DynamicQuantizeMatMul", domain=MICROSOFT)
def multiply_by_the_global_range(local: Local) -> ir.Value | Sequence[ir.Value]:
    if not any(local.operands[0].dims):
        return local.copy()
    a, scale, zero_point = _by_the_global_range(local)
    _, b, b_scale, b_zero_point, bias = (*local.inputs, None, None)[:5]
    inputs = (a, b, scale, b_scale, zero_point, b_zero_point, bias if local.leads else None)
    return local.op.MatMulIntegerToFloat(*inputs, domain=MICROSOFT)


factors("QLinearAdd", "QLinearMul", "QLinearWhere", domain=MICROSOFT)(broadcasting)
factors("QLinearSigmoid", "QLinearLeakyRelu", domain=MICROSOFT)(same_shape)


@factors("QLinearSoftmax", domain=MICROSOFT)
def quantized_softmax(node: ir.Node) -> FactorRule:
    along, flattens = axis(node, default=-1), setting(node, "opset", 1) < 13
    rank = len(ranked(node.inputs[0]))
    return same_shape(node, whole=range(along, rank) if flattens else [along])


@factors("QLinearConcat", domain=MICROSOFT)
def quantized_concat(node: ir.Node) -> FactorRule:
    rank = len(ranked(node.outputs[0]))
    axes = [None if i == setting(node, "axis") % rank else i for i in range(rank)]
    return signature(node, [None, None, *[axes, None, None] * len(node.inputs)], [axes])


@factors("QLinearGlobalAveragePool", "QLinearAveragePool", domain=MICROSOFT)
def quantized_pool(node: ir.Node) -> FactorRule:
    space = [None] * (len(ranked(node.inputs[0])) - 2)
    axes = ["n", *space, "c"] if setting(node, "channels_last", 0) else ["n", "c", *space]
    return signature(node, [axes], [axes])
