"""Recurrent layers: by batch, and the two directions on devices of their own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from shardwright.graph.nodes import setting
from shardwright.graph.values import ranked
from shardwright.ops.factors import Entry, FactorRule, signature
from shardwright.ops.local import Local
from shardwright.ops.registry import factors, local_form


@factors("RNN", "GRU", "LSTM")
def recurrent(node: ir.Node) -> FactorRule:
    x: list[Entry] = [None, "batch", None]
    y: list[Entry] = [None, "direction", "batch", None]
    state: list[Entry] = ["direction", "batch", None]
    if setting(node, "layout", 0):
        x, y = ["batch", None, None], ["batch", None, "direction", None]
        state = ["batch", "direction", None]
    matrix, vector = ["direction", None, None], ["direction", None]
    # The activations' parameters are one list, of which each takes as many as it needs.
    shared = setting(node, "activation_alpha") or setting(node, "activation_beta")
    return signature(
        node,
        [x, matrix, matrix, vector, ["batch"], state, state, vector],
        [y, state, state],
        whole=["direction"] if shared else [],
    )


@local_form("RNN", "GRU", "LSTM")
def run_one_direction(local: Local) -> Sequence[ir.Value]:
    if local.length("direction") == local.rule.size("direction"):
        return local.copy()
    backwards = local.offset("direction") == 1
    changed: dict[str, Any] = {"direction": "reverse" if backwards else "forward"}
    if activations := setting(local.node, "activations"):
        half = len(activations) // 2
        changed["activations"] = activations[half:] if backwards else activations[:half]
    return local.copy(**changed)


@factors("ReverseSequence")
def reverse_sequence(node: ir.Node) -> FactorRule:
    axes = range(len(ranked(node.inputs[0])))
    batch, time = setting(node, "batch_axis", 1), setting(node, "time_axis", 0)
    return signature(node, [axes, [batch]], [axes], whole=[time], linear=[(0,)])
