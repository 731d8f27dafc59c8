"""Matrix products and their generalization."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from shardwright.graph.nodes import operand, setting
from shardwright.graph.shapes.sizes import einsum_labels
from shardwright.graph.values import dims, ranked
from shardwright.ops.factors import FactorRule, Label, signature
from shardwright.ops.local import Local
from shardwright.ops.registry import factors, local_form


def matmul_factors(
    a: ir.Value | None, b: ir.Value | None
) -> tuple[list[Label], list[Label], list[Label]]:
    """The factors of MatMul's operands and result: numbered batch dimensions, m, k and n."""
    left, right = len(ranked(a)), len(ranked(b))
    batch: list[Label] = list(range(max(left, right) - 2))
    rows, columns = ["m"][: left - 1], ["n"][: right - 1]
    return (
        [*batch[len(batch) - max(left - 2, 0) :], *rows, "k"],
        [*batch[len(batch) - max(right - 2, 0) :], "k", *columns],
        [*batch, *rows, *columns],
    )


@factors("MatMul")
def matmul(node: ir.Node) -> FactorRule:
    a, b, result = matmul_factors(*node.inputs)
    return signature(node, [a, b], [result], reduced=["k"], linear=[(0,), (1,)])


@factors("Gemm")
def gemm(node: ir.Node) -> FactorRule:
    a = "km" if setting(node, "transA", 0) else "mk"
    b = "nk" if setting(node, "transB", 0) else "kn"
    bias = "mn"[2 - len(dims(operand(node, 2)) or ()) :]
    return signature(node, [a, b, bias], ["mn"], reduced=["k"])


@local_form("Gemm")
def gemm_adding_its_bias_once(local: Local) -> Sequence[ir.Value]:
    return local.copy(local.inputs if local.leads else local.inputs[:2])


@factors("Einsum")
def einsum(node: ir.Node) -> FactorRule:
    operands, result = einsum_labels(node)
    summed = {label for labels in operands for label in labels} - set(result)
    each = [(index,) for index in range(len(operands))]
    return signature(node, operands, [result], reduced=summed, linear=each)
