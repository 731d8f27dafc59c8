"""onnxruntime's fusions of activations, matrix products, norms and embeddings."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from shardwright.graph.nodes import axis, operand, setting
from shardwright.graph.shapes.contrib import GELUS, MICROSOFT, fused_order
from shardwright.graph.values import dims, ranked
from shardwright.ops.contraction import matmul_factors
from shardwright.ops.elementwise import broadcasting, elementwise
from shardwright.ops.factors import Entry, FactorRule, signature
from shardwright.ops.indexing import localize
from shardwright.ops.local import Local
from shardwright.ops.registry import factors, local_form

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


@factors("SimplifiedLayerNormalization")
def simplified_norm(node: ir.Node) -> FactorRule:
    return broadcasting(node, whole=range(axis(node, default=-1), len(ranked(node.inputs[0]))))


@factors("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_norm(node: ir.Node) -> FactorRule:
    return broadcasting(node, whole=[len(ranked(node.inputs[0])) - 1])


@factors("EmbedLayerNormalization", domain=MICROSOFT)
def embedding_norm(node: ir.Node) -> FactorRule:
    """A token's position is its place in its row, so rows stay whole."""
    tokens: list[Entry] = ["batch", None]
    table: list[Entry] = ["words", None]
    operands = [tokens, tokens, table, None, None, None, None, tokens, tokens]
    results = [[*tokens, None], tokens[:1], [*tokens, None]]
    return signature(node, operands, results, exchanged=["words"], contiguous=["words"])


@local_form("EmbedLayerNormalization", domain=MICROSOFT)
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
