"""Which pipeline stages run each node, and in what order."""

from __future__ import annotations

from collections.abc import Collection

import onnx_ir as ir

from shardwright.graph.nodes import is_random, reads
from shardwright.graph.values import ANY_STAGE, stage_of, stored


def staged_order(nodes: Collection[ir.Node], graph: ir.Graph) -> list[tuple[ir.Node, int]]:
    """Each node with each stage that runs it, in an order that keeps a stage's nodes together.

    A node without a stage runs on the latest stage that it reads from. One that depends on weights
    alone, or is marked `ANY_STAGE`, runs on every stage that needs it.
    """
    if all(stage_of(node) in (None, 0) for node in nodes):
        return [(node, 0) for node in nodes]
    fixed: dict[ir.Node | None, int] = {}
    constant: set[ir.Node | None] = set()
    forward = True
    for node in nodes:
        stage, values = stage_of(node), reads(node)
        latest = max((fixed.get(value.producer(), 0) for value in values), default=0)
        if not is_random(node):
            if all(stored(value) is not None or value.producer() in constant for value in values):
                constant.add(node)
            if stage == ANY_STAGE or (stage is None and node in constant):
                forward &= latest == 0
                continue
        fixed[node] = latest if stage is None or stage == ANY_STAGE else stage
        forward &= fixed[node] >= latest
    last = max(fixed.values(), default=0)
    needed: dict[ir.Node | None, set[int]] = {value.producer(): {last} for value in graph.outputs}
    runs: list[tuple[ir.Node, int]] = []
    for node in reversed(list(nodes)):
        stages = {fixed[node]} if node in fixed else needed[node]
        runs += [(node, stage) for stage in sorted(stages, reverse=True)]
        for value in reads(node):
            needed.setdefault(value.producer(), set()).update(stages)
    runs.reverse()
    return sorted(runs, key=lambda run: run[1]) if forward else runs
