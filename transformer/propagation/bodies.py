"""Seeing through If, Loop and Scan: their bodies' nodes, and links across their edges."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from shardwright.graph.liveness import needed_nodes
from shardwright.graph.nodes import Link, bodies, setting
from shardwright.graph.values import dims
from shardwright.ops.factors import Entry, FactorRule, signature
from shardwright.ops.registry import factor_rule

Rules = Mapping[ir.Node, FactorRule]


def with_bodies(rules: Rules) -> dict[ir.Node, FactorRule]:
    """The rules, with each If, Loop and Scan replaced by its bodies' nodes and its links."""
    found: dict[ir.Node, FactorRule] = {}
    for node, rule in rules.items():
        if node.domain or node.op_type not in ("If", "Loop", "Scan"):
            found[node] = rule
            continue
        for body in bodies(node):
            inner = needed_nodes(body, sizes_from_executor=True)
            found |= with_bodies({each: factor_rule(each) for each in inner})
        found |= _links(node)
    return found


def _links(node: ir.Node) -> dict[ir.Node, FactorRule]:
    found: dict[ir.Node, FactorRule] = {}

    def link(
        sources: Sequence[ir.Value | None],
        targets: Sequence[ir.Value],
        stacked: Mapping[ir.Value | None, int],
    ) -> None:
        """Values that lie alike, but for the dimension along which some of them are stacked."""
        joint = Link(node, sources, targets)
        tensors: list[list[Entry] | None] = []
        for value in (*sources, *targets):
            entries: list[Entry] = list(range(len(dims(value) or ()) - (value in stacked)))
            if value in stacked:
                entries.insert(stacked[value] % (len(entries) + 1), None)
            tensors.append(entries)
        if len({len([e for e in entries or () if e is not None]) for entries in tensors}) > 1:
            tensors = []
        found[joint] = signature(joint, tensors[: len(sources)], tensors[len(sources) :])

    if node.op_type == "If":
        for index, result in enumerate(node.outputs):
            link([body.outputs[index] for body in bodies(node)], [result], {})
        return found
    (body,) = bodies(node)
    scanned = setting(node, "num_scan_inputs", 0)
    skipped = 2 if node.op_type == "Loop" else 0
    states = len(body.inputs) - skipped - scanned
    formals, operands = body.inputs[skipped:], node.inputs[skipped:]
    yielded = body.outputs[skipped // 2 :]
    for index in range(states):
        link([operands[index], yielded[index]], [formals[index], node.outputs[index]], {})
    for index, along in enumerate(setting(node, "scan_input_axes", [0] * scanned), states):
        link([operands[index]], [formals[index]], {operands[index]: along})
    stacks = len(node.outputs) - states
    for index, along in enumerate(setting(node, "scan_output_axes", [0] * stacks), states):
        link([yielded[index]], [node.outputs[index]], {node.outputs[index]: along})
    return found
