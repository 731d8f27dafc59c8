"""Losses: each sample's is its own, and only their sum or mean is exchanged."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from shardwright.graph.nodes import setting
from shardwright.graph.values import ranked
from shardwright.ops.factors import Entry, FactorRule, signature
from shardwright.ops.local import Local
from shardwright.ops.registry import factors, local_form
from shardwright.ops.statistics import as_result, widened


@factors("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
def loss(node: ir.Node) -> FactorRule:
    samples = range(len(ranked(node.inputs[1])))
    scores: list[Entry] = [0, None, *samples[1:]]
    if setting(node, "reduction", "mean") == "none":
        return signature(node, [scores, samples], [samples, scores])
    return signature(node, [scores, samples], [[], scores], exchanged=samples)


@local_form("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
def loss_of_all_samples(local: Local) -> Sequence[ir.Value]:
    node, op, samples = local.node, local.op, local.rule.exchanged
    if not samples:
        return local.copy()

    def summed(losses: ir.Value) -> ir.Value:
        return local.combine(op.ReduceSum(widened(local, losses), keepdims=0), samples, "sum")

    losses, *rest = local.copy(reduction="none")
    result = summed(losses)
    if setting(node, "reduction", "mean") == "mean":
        # A sample's weight, or 0 if it is ignored, is its loss at a log-probability of -1.
        assert losses.dtype is not None
        flat = local.device.full(op.Shape(local.input(0)), -1, losses.dtype)
        weights = op.NegativeLogLikelihoodLoss(
            flat, *local.inputs[1:], reduction="none", ignore_index=setting(node, "ignore_index")
        )
        result = op.Div(result, summed(weights))
    return [as_result(local, result), *rest]
