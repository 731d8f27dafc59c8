"""Leaving a sum unreduced through linear ops, where that saves a collective or makes it smaller."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace

import onnx_ir as ir

from shardwright.graph.nodes import reads
from shardwright.graph.values import nbytes, sharding_of
from shardwright.ops.factors import Choice
from shardwright.sharding.coverage import axes_of
from shardwright.sharding.tensor import Sharding


def defer_sums(choices: dict[ir.Node, Choice], runs: Iterable[tuple[ir.Node, int]]) -> None:
    """Let linear nodes take unreduced operands, in place.

    `choices` is in graph order. `runs` gives each node of the main graph with each of its stages.
    """
    if not any(result.unreduced for d in choices.values() for result in d.results):
        return
    readers = Counter(value for node in choices for value in reads(node))
    # A sum that a body captures is reduced before it, and so once.
    readers.update(v for node in choices for v in reads(node) if v.graph is not node.graph)
    stages: defaultdict[ir.Node | None, set[int]] = defaultdict(set)
    for node, stage in runs:
        stages[node].add(stage)
    # A sum is reduced before it is sent to another stage.
    sent = {v for node in choices for v in reads(node) if stages[node] - stages[v.producer()]}
    partial: dict[ir.Value, Sharding] = {}
    possible: dict[ir.Node, Choice] = {}
    for node, choice in choices.items():
        reads_partial = any(value in partial for value in node.inputs)
        if reads_partial and (deferred := _deferred(node, choice, partial)):
            possible[node] = choice = deferred
        for value, result in zip(node.outputs, choice.results, strict=True):
            lone = readers[value] == 1 and value not in sent and not value.is_graph_output()
            if result.unreduced and result.combiner == "sum" and lone:
                partial[value] = result
    wanted: set[ir.Value | None] = set()
    for node, choice in reversed(possible.items()):
        pairs = zip(node.inputs, choice.operands, strict=True)
        taken = [value for value, sharding in pairs if value is not None and sharding.unreduced]
        (output,) = node.outputs
        annotated = sharding_of(output)
        if (
            len(taken) + bool(choices[node].results[0].unreduced) > 1
            or nbytes(output) < nbytes(taken[0])
            or output in wanted
            or (annotated is not None and annotated.unreduced)
        ):
            choices[node] = choice
            wanted.update(taken)


def _deferred(node: ir.Node, choice: Choice, partial: dict[ir.Value, Sharding]) -> Choice | None:
    for group in choice.rule.linear if len(node.outputs) == 1 else ():
        held = {i: partial[v] for i in group if (v := node.inputs[i]) is not None and v in partial}
        held = {i: s for i, s in held.items() if s.dims == choice.operands[i].dims}
        pending = {sharding.unreduced for sharding in held.values()}
        if len(pending) != 1 or (axes := pending.pop()) & axes_of(choice.layouts.values()):
            continue
        (result,) = choice.results
        return replace(
            choice,
            operands=tuple(held.get(i, sharding) for i, sharding in enumerate(choice.operands)),
            results=(Sharding(result.dims, unreduced=result.unreduced | axes),),
            once=tuple(index for index in group if index not in held),
        )
    return None
