"""onnxruntime's mixtures of experts: each device runs its own experts, and the results add up."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from shardwright.graph.nodes import operand, setting
from shardwright.graph.shapes.contrib import MICROSOFT
from shardwright.graph.values import dims, ranked
from shardwright.ops.factors import Entry, FactorRule, Label, Parts, signature
from shardwright.ops.local import Local
from shardwright.ops.registry import factors, local_form
from shardwright.sharding import sizes as sz

_UNCHOSEN = -1e4
"""A score whose exponential is 0 in every float type. The kernel skips an expert of weight 0."""

_SECOND_BIAS = 5


def _mixture(
    node: ir.Node, weights: Sequence[Sequence[Entry] | None], whole: Sequence[Label]
) -> FactorRule:
    """Every device sees all of the router's scores, and so agrees on each token's experts."""
    tokens = tuple(range(len(ranked(node.inputs[0])) - 1))
    counted = isinstance(ranked(node.inputs[2])[0], int)
    routable = counted and not setting(node, "use_sparse_mixer", 0)
    return signature(
        node,
        [[*tokens, None], [tokens, None], *weights],
        [[*tokens, None]],
        sizes={"gates": 2},
        whole=["gates", *whole, *([] if routable else ["experts"])],
        reduced=["experts", "width"],
        contiguous=["width"],
    )


@factors("MoE", domain=MICROSOFT)
def mixture(node: ir.Node) -> FactorRule:
    hidden, (_, rows, columns) = ranked(node.inputs[0])[-1], ranked(node.inputs[2])
    gated = rows == 2 * ranked(node.inputs[4])[2]
    fused: Entry = "width"
    if gated:
        in_turn = setting(node, "swiglu_fusion", 0) != 2
        fused = ("width", "gates") if in_turn else Parts.of(["width", "width"])
    weights: list[list[Entry]] = [["experts", fused, None], ["experts", fused]]
    weights += [["experts", None, "width"], ["experts", None]]
    weights += [["experts", "width", None], ["experts", "width"]]
    # Older exports declare these matrices transposed, without moving their elements.
    mislabelled = columns != hidden or ranked(node.inputs[4])[1] != hidden
    return _mixture(node, weights, ["width"] if mislabelled else [])


@factors("QMoE", domain=MICROSOFT)
def quantized_mixture(node: ir.Node) -> FactorRule | None:
    if setting(node, "quant_type", "int") != "int" or any(v is not None for v in node.inputs[14:]):
        return None
    ranks = [len(dims(value) or ()) for value in node.inputs[2:]]
    # The CPU kernel normalizes the weights even when told not to: the node's meaning is unsettled.
    whole = [] if setting(node, "normalize_routing_weights", 0) else ["experts"]
    return _mixture(node, [["experts", *[None] * (rank - 1)] for rank in ranks], whole)


def _own_weights(local: Local) -> ir.Value:
    """The weight of each of this device's experts for each token: 0 unless it is chosen."""
    op, last = local.op, local.device.size(local.rule.size("experts") - 1)
    # Of equal scores the kernel takes the last, and TopK the first.
    scores = op.Slice(op.Cast(local.input(1), to=ir.DataType.FLOAT), [-1], [-(2**62)], [1], [-1])
    _, chosen = op.TopK(scores, [setting(local.node, "k", 1)], axis=1, outputs=2)
    weights = op.GatherElements(op.Softmax(scores, axis=1), chosen, axis=1)
    if setting(local.node, "normalize_routing_weights", 0):
        weights = op.Div(weights, op.ReduceSum(weights, axes=[1]))
    nothing = local.device.full(op.Shape(scores), 0, ir.DataType.FLOAT)
    spread = op.ScatterElements(nothing, chosen, weights, axis=1)
    return op.Gather(spread, op.Sub(last, local.indices("experts")), axis=1)


@local_form("MoE", "QMoE", domain=MICROSOFT)
def run_own_experts(local: Local) -> ir.Value | Sequence[ir.Value]:
    """The op averages the chosen experts that are here, and the mean gets their total weight."""
    op, node, inputs = local.op, local.node, list(local.inputs)
    if local.offset("width") != 0 and operand(node, _SECOND_BIAS) is not None:
        inputs[_SECOND_BIAS] = None
    if not local.layout("experts"):
        return local.copy(inputs)
    weights, dtype = _own_weights(local), local.input(0).dtype
    inputs[1] = op.Cast(op.Max(op.Log(weights), _UNCHOSEN), to=local.input(1).dtype)
    count = sz.minimum(setting(node, "k", 1), local.length("experts"))
    (mean,) = local.copy(inputs, k=count, normalize_routing_weights=1)
    total = op.Reshape(
        op.ReduceSum(weights, axes=[1]), local.device.sizes([*local.shape()[:-1], 1])
    )
    return op.Where(op.Equal(total, 0), 0, op.Mul(mean, op.Cast(total, to=dtype)))
