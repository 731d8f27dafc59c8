"""How one node runs: the layouts of its factors, given the shardings around it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from functools import lru_cache

import onnx_ir as ir

from shardwright.graph.values import final_sharding, nbytes
from shardwright.ops.factors import Choice, FactorRule, Label, Layouts
from shardwright.sharding.coverage import axes_of, covers, disjoint, has_empty_share
from shardwright.sharding.layout import Layout
from shardwright.sharding.mesh import Axis
from shardwright.sharding.reshard import reshard
from shardwright.sharding.sizes import Bindings
from shardwright.sharding.tensor import Sharding


def realize(rule: FactorRule, layouts: Layouts) -> Choice | None:
    """The node with its factors split so, if it then computes the right thing."""
    if not all(rule.allows(*pair) for pair in layouts.items()):
        return None
    for kind in (rule.reduced, rule.exchanged):
        joined = tuple(layout for label, layout in layouts.items() if label in kind)
        others = axes_of(layout for label, layout in layouts.items() if label not in kind)
        if not disjoint(joined) or axes_of(joined) & others:
            return None
    if rule.exchanged & layouts.keys() and any(map(has_empty_share, layouts.values())):
        return None
    if layouts and rule.accepts and not rule.accepts(layouts):
        return None
    tensors = []
    for entries in rule.tensors:
        composed = [rule.compose(entry, layouts) for entry in entries]
        dims = tuple(layout for layout in composed if layout is not None)
        if len(dims) < len(composed) or not covers(dims):
            return None
        tensors.append(dims)
    unreduced = axes_of(layout for label, layout in layouts.items() if label in rule.reduced)
    combiner = rule.combiner if unreduced else "sum"
    count = len(rule.operands)
    results = tuple(Sharding(dims, frozenset(), unreduced, combiner) for dims in tensors[count:])
    return Choice(rule, layouts, tuple(map(Sharding, tensors[:count])), results)


def _devices(axes: Iterable[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def traffic(source: Sharding, target: Sharding, size: int) -> tuple[float, float]:
    """Roughly the bytes that a device receives in a reshard: to move data, and to reduce it."""
    moved = reduced = 0.0
    for step in reshard(source, target):
        share = max(size, 1) / _devices(step.result.axes)
        if step.kind in ("all_gather", "all_to_all"):
            moved += share
        elif step.kind != "slice":
            reduced += share * (2 if step.kind == "all_reduce" else _devices(step.axes))
    return moved, reduced


def _greedy(rule: FactorRule, shardings: tuple[Sharding, ...], order: Iterable[int]) -> Choice:
    choice = realize(rule, {})
    assert choice is not None
    for index in order:
        wanted: dict[Label, Layout] = {}
        for entry, layout in zip(rule.tensors[index], shardings[index].dims, strict=True):
            wanted.update(rule.decompose(entry, layout) or {})
        new = {label: layout for label, layout in wanted.items() if label not in choice.layouts}
        for attempt in (new, *({label: layout} for label, layout in new.items())):
            if attempt.keys() - choice.layouts.keys():
                choice = realize(rule, {**choice.layouts, **attempt}) or choice
    return choice


@lru_cache(maxsize=8192)
def choose(rule: FactorRule, shardings: tuple[Sharding, ...], sizes: tuple[int, ...]) -> Choice:
    """The cheapest way to run a node whose operands, then results, have these shardings and bytes.

    A way that only slices and reduces wins outright: it is what the annotations ask for.
    """
    count = len(rule.operands)

    def cost(choice: Choice) -> float:
        sources, targets = (
            (*shardings[:count], *choice.results),
            (*choice.operands, *shardings[count:]),
        )
        moved, reduced = map(sum, zip((0, 0), *map(traffic, sources, targets, sizes), strict=True))
        return float(moved and moved + reduced)

    split = [i for i in (*range(count, len(shardings)), *range(count)) if any(shardings[i].dims)]
    orders = [*([first, *split] for first in split[:8]), *([only] for only in split[:8]), []]
    candidates = []
    for order in orders:
        choice = _greedy(rule, shardings, order)
        if cost(choice) == 0:
            return choice
        candidates.append(choice)
    return min(candidates, key=cost)


def decide(rules: Mapping[ir.Node, FactorRule], bindings: Bindings) -> dict[ir.Node, Choice]:
    """How each node runs, once propagation is done. Costs are taken at these sizes."""
    choices = {}
    for node, rule in rules.items():
        values = (*node.inputs, *node.outputs)
        pairs = zip(values, rule.tensors, strict=True)
        shardings = tuple([final_sharding(value, len(entries)) for value, entries in pairs])
        split = any(any(sharding.dims) for sharding in shardings)
        sizes = tuple([nbytes(v, bindings) if split and v is not None else 0 for v in values])
        choices[node] = choose(rule, shardings, sizes)
    return choices
