"""Propagation: shardings spread along the ops' factors, in both directions, until none changes."""

from __future__ import annotations

import heapq
from collections import defaultdict
from functools import lru_cache

import onnx_ir as ir

from shardwright.graph.nodes import graph_values
from shardwright.graph.values import REASON, SHARDING, SMALL, dims, nbytes, sharding_of, stored
from shardwright.ops.factors import Entries, FactorRule, Label, Layouts, labels_of
from shardwright.propagation.bodies import Rules, with_bodies
from shardwright.propagation.priorities import Barred, permitted, rounds
from shardwright.sharding.coverage import covers, within
from shardwright.sharding.layout import WHOLE, Layout
from shardwright.sharding.tensor import Sharding

Use = tuple[ir.Node, int]


def _finer(new: Layout, old: Layout) -> bool:
    return not old or (within(new, old) and not within(old, new))


@lru_cache(maxsize=8192)
def _offers(
    rule: FactorRule, shardings: tuple[Sharding, ...], order: tuple[int, ...]
) -> tuple[Sharding, ...]:
    """What each of a node's tensors would become, given the others. `order` settles conflicts."""
    offered: dict[Label, Layout] = {}
    for index in order:
        for entry, layout in zip(rule.tensors[index], shardings[index].dims, strict=True):
            for label, own in (rule.decompose(entry, layout) or {}).items():
                if rule.allows(label, own) and _finer(own, offered.get(label, WHOLE)):
                    offered[label] = own
    pairs = zip(rule.tensors, shardings, strict=True)
    return tuple(_extended(rule, entries, sharding, offered) for entries, sharding in pairs)


def _extended(rule: FactorRule, entries: Entries, sharding: Sharding, offered: Layouts) -> Sharding:
    layouts = list(sharding.dims)
    axis_of = {label: i for i in sharding.open for label in labels_of([entries[i]])}
    for label, offer in offered.items():
        if label not in axis_of or offer.axes & sharding.unreduced:
            continue
        axis = axis_of[label]
        held = rule.decompose(entries[axis], layouts[axis])
        if held is None or not _finer(offer, held.get(label, WHOLE)):
            continue
        new = rule.compose(entries[axis], {**held, label: offer})
        if new and covers((*layouts[:axis], new, *layouts[axis + 1 :])):
            layouts[axis] = new
    return Sharding(tuple(layouts), sharding.open, sharding.unreduced, sharding.combiner)


class _Propagation:
    def __init__(self, graph: ir.Graph, rules: Rules, barred: Barred) -> None:
        self.rules, self.barred = rules, barred
        self.nodes = list(rules)
        values = graph_values(graph)
        self.given = {value: s for value in values if (s := sharding_of(value)) is not None}
        self.state = dict(self.given)
        self.pending: list[int] = []
        self.queued: set[int] = set()
        self.votes: dict[tuple[ir.Value, int, Layout], set[Use]] = {}
        self.readers: defaultdict[ir.Value | None, list[Use]] = defaultdict(list)
        self.touching: defaultdict[ir.Value | None, list[int]] = defaultdict(list)
        for position, node in enumerate(self.nodes):
            if node.op_type not in ("Shape", "Size"):  # These read no elements.
                for index, value in enumerate(node.inputs):
                    self.readers[value].append((node, index))
                for value in (*node.inputs, *node.outputs):
                    self.touching[value].append(position)

    def run(self) -> None:
        for value, sharding in self.given.items():
            if any(sharding.dims):
                self._wake(value)
        # A node whose tensors disagree waits for the rest: its neighbours may settle the matter.
        contested: list[int] = []
        while self.pending or contested:
            if not self.pending:
                self._visit(self.nodes[heapq.heappop(contested)], may_wait=False)
                continue
            index = heapq.heappop(self.pending)
            self.queued.remove(index)
            if not self._visit(self.nodes[index], may_wait=True):
                heapq.heappush(contested, index)

    def _wake(self, value: ir.Value, but: ir.Node | None = None) -> None:
        for index in self.touching[value]:
            if index not in self.queued and self.nodes[index] is not but:
                self.queued.add(index)
                heapq.heappush(self.pending, index)

    def _visit(self, node: ir.Node, *, may_wait: bool) -> bool:
        """Spread across a node, and say whether that was done."""
        rule = self.rules[node]
        if not rule.sizes:
            return True
        values = (*node.inputs, *node.outputs)
        shardings = tuple(
            [
                (None if value is None else self.state.get(value)) or Sharding.undecided(len(dims))
                for value, dims in zip(values, rule.tensors, strict=True)
            ]
        )
        order = [index for index, sharding in enumerate(shardings) if any(sharding.dims)]
        if len(order) > 1:
            order.sort(key=lambda index: self._priority(values[index], index >= len(node.inputs)))
        offers = _offers(rule, shardings, tuple(order))
        if may_wait and len(order) > 1 and offers != _offers(rule, shardings, tuple(order[::-1])):
            return False
        for index, offer in enumerate(offers):
            value, before = values[index], shardings[index]
            if value is None or offer == before or self.state.get(value, before) != before:
                continue
            if value in self.barred:
                offer = permitted(offer, before, self.barred[value])
            if index < len(node.inputs):
                offer = self._agreed(value, (node, index), before, offer)
            if offer != before:
                self.state[value] = offer
                value.meta.setdefault(REASON, node.name)
                self._wake(value, but=node)
        return True

    def _priority(self, value: ir.Value | None, is_result: bool) -> tuple[bool, bool, int]:
        assert value is not None
        return is_result, value not in self.given, -nbytes(value)

    def _agreed(self, value: ir.Value, use: Use, before: Sharding, offer: Sharding) -> Sharding:
        """The part of one reader's wish that costs the value's other readers nothing.

        A reader can always slice a whole value for free, so a value is split for its readers only
        if all of them ask. A weight is split for one, to save memory, if the others can follow.
        """
        readers = self.readers[value]
        if len(readers) == 1:
            return offer
        is_weight = stored(value) is not None and nbytes(value) > SMALL
        layouts = list(before.dims)
        for axis, layout in enumerate(offer.dims):
            if layout != layouts[axis]:
                votes = self.votes.setdefault((value, axis, layout), set())
                votes.add(use)
                if len(votes) == len(readers) or (is_weight and self._suits(readers, axis, layout)):
                    layouts[axis] = layout
        if not covers(tuple(layouts)):
            return before
        return Sharding(tuple(layouts), before.open, before.unreduced, before.combiner)

    def _suits(self, readers: list[Use], axis: int, layout: Layout) -> bool:
        for node, index in readers:
            rule = self.rules[node]
            layouts = rule.decompose(rule.operands[index][axis], layout)
            if layouts is None or not all(rule.allows(*pair) for pair in layouts.items()):
                return False
        return True


def propagate(graph: ir.Graph, rules: Rules) -> None:
    """Extend the open dimensions of a graph's shardings, in place. `rules` is in graph order."""
    linked = with_bodies(rules)
    for barred in rounds(graph):
        propagation = _Propagation(graph, linked, barred)
        propagation.run()
        for value, sharding in propagation.state.items():
            value.meta[SHARDING] = sharding


def close(graph: ir.Graph) -> None:
    """Make every sharding final: what is still open or missing stays as it is, or whole."""
    for value in graph_values(graph):
        if (sharding := sharding_of(value)) is not None:
            value.meta[SHARDING] = sharding.closed()
        elif (sizes := dims(value)) is not None:
            value.meta[SHARDING] = Sharding.whole(len(sizes))
