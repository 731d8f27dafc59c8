"""onnxruntime's fusions of activations, matrix products, norms and embeddings."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import onnx_ir as ir

from shardwright.graph.nodes import axis, operand, setting
from shardwright.graph.shapes.contrib import GELUS, MICROSOFT, fused_order
from shardwright.graph.values import dims, ranked
from shardwright.ops.contraction import matmul_factors
from shardwright.ops.elementwise import broadcasting, elementwise, trailing
from shardwright.ops.factors import Entry, FactorRule, signature
from shardwright.ops.indexing import localize
from shardwright.ops.local import Local
from shardwright.ops.registry import factors, local_form
from shardwright.ops.statistics import as_result, mean, widened
from shardwright.ops.windows import convolution_factors, convolve_the_share

_NORM_OPERANDS = {
    "SimplifiedLayerNormalization": ("x", "scale"),
    "SkipSimplifiedLayerNormalization": ("x", "skip", "scale", "bias"),
    "SkipLayerNormalization": ("x", "skip", "scale", "shift", "bias"),
}

elementwise(*GELUS, domain=MICROSOFT)


@factors("FusedMatMul", "TransposeMatMul", domain=MICROSOFT)
def fused_product(node: ir.Node) -> FactorRule:
    *read, result = matmul_factors(*node.inputs)
    operands = [
        [label for _, label in sorted(zip(fused_order(node, index), labels, strict=True))]
        for index, labels in enumerate(read)
    ]
    return signature(node, operands, [result], reduced=["k"], linear=[(0,), (1,)])


@factors("FusedGemm", domain=MICROSOFT)
def activated_gemm(node: ir.Node) -> FactorRule:
    """The activation needs the finished sum, so the inner dimension is whole."""
    a = "km" if setting(node, "transA", 0) else "mk"
    b = "nk" if setting(node, "transB", 0) else "kn"
    return signature(node, [a, b, "mn"[2 - len(dims(operand(node, 2)) or ()) :]], ["mn"])


@factors("FusedConv", domain=MICROSOFT)
def activated_convolution(node: ir.Node) -> FactorRule:
    x, w, y, sizes = convolution_factors(node, node.inputs[1])
    return signature(node, [x, w, w[:1], y], [y], sizes=sizes, whole=["in"])


local_form("FusedConv", domain=MICROSOFT)(convolve_the_share)


def _normalized_axes(node: ir.Node) -> range:
    return range(axis(node, default=-1), len(ranked(node.inputs[0])))


@factors("SimplifiedLayerNormalization")
@factors("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def fused_norm(node: ir.Node) -> FactorRule:
    if any(value.name for value in node.outputs[1:3]):  # statistics that only training reads
        return broadcasting(node, whole=_normalized_axes(node))
    axes = range(len(ranked(node.inputs[0])))
    operands = [trailing(value, len(axes)) for value in node.inputs]
    return signature(node, operands, [axes, None, None, axes], exchanged=_normalized_axes(node))


@local_form("SimplifiedLayerNormalization")
@local_form("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def norm_from_global_moments(local: Local) -> Sequence[ir.Value | None]:
    op, node = local.op, local.node
    if not local.axes(axes := _normalized_axes(node)):
        return local.copy()
    names = _NORM_OPERANDS[node.op_type]
    given = {n: widened(local, v) for n, v in zip(names, local.inputs, strict=False) if v}
    x = summed = reduce(op.Add, (given[name] for name in ("x", "skip", "bias") if name in given))
    if "shift" in names:
        x = op.Sub(x, mean(local, x, axes))
    epsilon = setting(node, "epsilon", 1e-12 if "skip" in names else 1e-5)
    spread = op.Sqrt(op.Add(mean(local, op.Mul(x, x), axes), epsilon))
    x = op.Mul(op.Div(x, spread), given["scale"])
    x = op.Add(x, given["shift"]) if "shift" in given else x
    return [as_result(local, x), None, None, as_result(local, summed)]


@factors("EmbedLayerNormalization", "QEmbedLayerNormalization", domain=MICROSOFT)
def embedding_norm(node: ir.Node) -> FactorRule:
    """A token's position is its place in its row, so rows stay whole."""
    tokens: list[Entry] = ["batch", None]
    table: list[Entry] = ["words", None]
    positions = tokens if node.op_type == "EmbedLayerNormalization" else None
    operands = [tokens, tokens, table, None, None, None, None, tokens, positions]
    results = [[*tokens, None], tokens[:1], [*tokens, None]]
    return signature(node, operands, results, exchanged=["words"], contiguous=["words"])


@local_form("EmbedLayerNormalization", "QEmbedLayerNormalization", domain=MICROSOFT)
def embed_from_a_split_table(local: Local) -> Sequence[ir.Value]:
    """The devices pool the rows that they look up, and those serve as the op's table."""
    if not local.layout("words"):
        return local.copy()
    op, inputs, size = local.op, list(local.inputs), local.device.size
    ids, inside = localize(local, local.input(0), "words")
    own = op.Where(op.Unsqueeze(inside, axes=[-1]), op.Gather(local.input(2), ids), 0)
    inputs[2] = op.Flatten(local.combine(own, ["words"], "sum"), axis=2)
    numbers = op.Reshape(op.Range(size(0), op.Size(ids), size(1)), op.Shape(ids))
    inputs[0] = op.Cast(numbers, to=ir.DataType.INT32)
    return local.copy(inputs)
