"""Pipeline stages: balanced cuts of the graph's order, within a budget of memory."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir

from shardwright.graph.liveness import needed_nodes
from shardwright.graph.nodes import is_random, producer, reads
from shardwright.graph.values import ANY_STAGE, SMALL, nbytes, stored
from shardwright.planning.profiling import Numbers, Profile
from shardwright.planning.workload import Workload

if TYPE_CHECKING:
    import networkx as nx

PROCESS_BYTES = 80e6
"""Python, NumPy, onnxruntime and MPI, before any model."""
_SESSION_BYTES = 0.4e6
_ARENA = 1.5
"""What onnxruntime's arena holds for each live byte."""

_MOST_CUTS = 400
_BALANCE = 1.02
"""A stage may be this much slower than need be, if less then crosses the cuts."""


@dataclass(frozen=True)
class Staging:
    """Where the stages start, and what the worst of them comes to."""

    starts: tuple[int, ...]
    seconds: float
    """Of one call through all stages."""
    period: float
    """Of the slowest stage."""
    memory: float
    weights: float
    sent: float
    sends: int


class Stager:
    """The cost of every range of nodes as a stage."""

    def __init__(
        self, work: Workload, profile: Profile, *, cutting: bool, at: Sequence[int] = ()
    ) -> None:
        self.work, self.profile = work, profile
        self.recomputed = _cheaper_to_recompute(work, profile) if cutting else set()
        count = len(profile.nodes)
        self.sent, self.sends, allowed = np.zeros((3, count + 1))
        if cutting:
            allowed = self._crossings()
        self.cuts = np.array(sorted({0, *self._thinned(allowed), *at, count}))
        hardware = work.hardware
        link = (self.sends * hardware.latency + self.sent / hardware.bandwidth)[self.cuts]
        self.link = link
        self.seconds = self._sums(profile.seconds) + link[:, None]
        self.weights, kept = self._held()
        segments = np.maximum(self._sums(profile.collectives), 0) + 1
        loading = np.maximum(
            self._peaks(profile.packing), self._sums(profile.reordering) / segments
        )
        passing = np.maximum(loading, _ARENA * self._peaks(profile.live))
        self.memory = PROCESS_BYTES + kept + passing + segments * _SESSION_BYTES
        self.memory[0] += profile.joined

    def _crossings(self) -> Numbers:
        """Count what crosses before each node. Returns where a cut may go."""
        nodes = self.profile.nodes
        position = {node: index for index, node in enumerate(nodes)}
        last = {value: index for index, node in enumerate(nodes) for value in reads(node)}
        barred = np.zeros(len(nodes) + 1)
        for value, end in last.items():
            source = value.producer()
            if source not in position or source in self.recomputed or source in self.work.constant:
                continue
            span = [position[source] + 1, end + 1]
            self.sent[span] += np.array([1, -1]) * self.profile.made.get(
                value, self.work.bytes(value)
            )
            self.sends[span] += [1, -1]
            quantized = all(user.op_type == "QuantizeLinear" for user in value.consumers())
            if quantized or producer(value, "DequantizeLinear"):  # A QDQ group stays whole.
                barred[span] += [1, -1]
        self.sent, self.sends = np.cumsum(self.sent).round(), np.cumsum(self.sends)
        own = [n not in self.recomputed and n not in self.work.constant for n in nodes]
        before = np.concatenate([[0], np.cumsum(own)])
        return np.asarray((np.cumsum(barred) == 0) & np.append(own, False) & (before > 0), float)

    def _thinned(self, allowed: Numbers) -> list[int]:
        """At most so many cuts, spread over the time and the weights; locally the narrowest."""
        positions = np.flatnonzero(allowed)
        if len(positions) <= _MOST_CUTS:
            return list(positions)
        load = self.profile.seconds / self.profile.seconds.sum()
        total = sum(held.bytes.max() for held in self.profile.held) or 1
        for held in self.profile.held:
            load[min(held.positions)] += held.bytes.max() / total
        windows = (np.concatenate([[0], np.cumsum(load)])[positions] * _MOST_CUTS / 2).astype(int)
        groups = np.split(positions, np.flatnonzero(np.diff(windows)) + 1)
        return [group[np.argmin(self.sent[group])] for group in groups]

    def _sums(self, figures: Numbers) -> Numbers:
        running = np.concatenate([[0], np.cumsum(figures)])[self.cuts]
        return np.asarray(running[None, :] - running[:, None])

    def _peaks(self, figures: Numbers) -> Numbers:
        pieces = np.maximum.reduceat(figures, self.cuts[:-1])
        ahead = np.triu(np.broadcast_to(np.append(0, pieces), (len(self.cuts),) * 2), 1)
        return np.maximum.accumulate(ahead, axis=1)

    def _held(self) -> tuple[Numbers, Numbers]:
        """For each range: the weights on its fullest device, and all that that device keeps."""
        count, held = len(self.cuts), self.profile.held
        fullest = int(np.argmax(sum((each.bytes for each in held), np.zeros(1))))
        # A thing counts for the ranges that start after its previous use and end after this one.
        steps = np.zeros((2, count + 1, count + 1))
        for each in held:
            pieces = sorted(set(self.cuts.searchsorted(each.positions, "right") - 1))
            for previous, piece in itertools.pairwise([-1, *pieces]):
                tables = slice(0 if each.is_weight else 1, 2)
                steps[tables, previous + 1, piece + 1] += each.bytes[fullest]
                steps[tables, piece + 1, piece + 1] -= each.bytes[fullest]
        weights, kept = steps.cumsum(1).cumsum(2)[:, :count, :count]
        return weights, kept

    def at(self, starts: Sequence[int]) -> Staging:
        """The figures of stages that start at these nodes."""
        edges = self.cuts.searchsorted([*starts, len(self.profile.nodes)])
        ranges = edges[:-1], edges[1:]
        seconds = self.seconds[ranges]
        return Staging(
            starts=tuple(map(int, starts)),
            seconds=float(seconds.sum()),
            period=float(seconds.max()),
            memory=float(self.memory[ranges].max()),
            weights=float(self.weights[ranges].max()),
            sent=float(self.sent[[*starts]].sum()),
            sends=int(self.sends[[*starts]].sum()),
        )

    def least(self, figure: Numbers, stages: int) -> float:
        """The least that the worst stage can have of a figure."""
        return self._best(figure, stages, np.maximum)[0]

    def balanced(self, stages: int, memory: float, weights: float) -> Staging | None:
        """The stages whose slowest is fastest, within these limits."""
        fits = (self.memory <= memory) & (self.weights <= weights)
        period = self.least(np.where(fits, self.seconds, np.inf), stages)
        if period == np.inf:
            return None
        quick = fits & (self.seconds <= period * _BALANCE)
        costs = np.where(quick, self.link[:, None] + self.seconds**2 / period * 1e-3, np.inf)
        return self.at(self._best(costs, stages, np.add)[1])

    def _best(self, costs: Numbers, stages: int, join: np.ufunc) -> tuple[float, list[int]]:
        forward = np.where(np.tri(len(self.cuts), dtype=bool), np.inf, costs)
        best, choices = forward[0], []
        for _ in range(stages - 1):
            totals = join(best[:, None], forward)
            choices.append(totals.argmin(0))
            best = totals.min(0)
        edges = [len(self.cuts) - 1]
        for choice in reversed(choices):
            edges.append(choice[edges[-1]])
        return float(best[-1]), [0, *self.cuts[edges[:0:-1]]]

    def annotations(self, starts: Sequence[int]) -> dict[ir.Node, int]:
        """The fewest stages to write down, so that every node runs where these cuts put it."""
        graph, order = self.work.model.graph, self.profile.nodes
        wanted = {n: int(np.searchsorted(starts, i, "right")) - 1 for i, n in enumerate(order)}
        nodes, view = _running(graph)
        # What only the first stage needs stays there, and need not be mentioned.
        later = {node for node in nodes if wanted.get(node) and node not in self.recomputed}
        for node in reversed(nodes):
            if node in self.recomputed and not later.isdisjoint(view.successors(node)):
                later.add(node)
        written: dict[ir.Node, int] = {}
        stage: dict[ir.Node, int] = {}
        for node in nodes:
            stage[node] = max((stage[source] for source in view.predecessors(node)), default=0)
            if node in self.work.constant:
                continue
            if node in self.recomputed:
                written |= {node: ANY_STAGE} if node in later else {}
            elif wanted.get(node, 0) > stage[node]:
                written[node] = stage[node] = wanted[node]
        return written


def _running(graph: ir.Graph) -> tuple[list[ir.Node], nx.DiGraph[ir.Node]]:
    """The nodes that some stage runs, in order, and how they depend on each other."""
    from shardwright.graph.view import dependencies  # networkx is slow to import

    nodes = needed_nodes(graph, sizes_from_executor=False)
    view = dependencies(graph)
    view.remove_nodes_from(set(graph).difference(nodes))
    return nodes, view


def _cheaper_to_recompute(work: Workload, profile: Profile) -> set[ir.Node]:
    """The nodes, such as a mask's, that a stage gets from the inputs faster than by a send."""
    seconds = dict(zip(profile.nodes, profile.seconds, strict=True))
    talking = {
        node for node, count in zip(profile.nodes, profile.collectives, strict=True) if count
    }
    nodes, view = _running(work.model.graph)
    cones: dict[ir.Node, frozenset[ir.Node]] = {}
    for node in nodes:
        sources = list(view.predecessors(node))
        heavy = any(stored(v) is not None and nbytes(v) > 64 * SMALL for v in reads(node))
        if heavy or node in talking or is_random(node) or not all(s in cones for s in sources):
            continue
        cone = frozenset([node]).union(*(cones[source] for source in sources))
        if len(cone) <= 200 and sum(seconds.get(n, 0) for n in cone) < 0.01 * profile.seconds.sum():
            cones[node] = cone
    found: set[ir.Node] = set()
    for node, cone in cones.items():
        size = sum(work.bytes(value) for value in node.outputs)
        # A send also holds up the sender, and ties the stages' files together.
        if sum(seconds.get(each, 0) for each in cone) <= 4 * work.hardware.transfer(
            "send", size, 2
        ):
            found |= cone
    return found
