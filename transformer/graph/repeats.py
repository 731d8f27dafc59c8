"""Finding a graph's repeated layers by structure alone, in time linear in the graph.

The nodes are put in an order of our own: depth first from the outputs, the deepest operand first.
There a layer is one interval, and its deepest path is a stretch of a longer path, along which the
ops repeat. So periods on those paths propose layers, and comparing their wiring confirms them.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from shardwright.graph.nodes import reads
from shardwright.graph.structure import node_key
from shardwright.graph.values import dims, stored

LONGEST_PERIOD = 2048
"""The most nodes on the deepest path through one layer."""

Layer = tuple[ir.Node, ...]


@dataclass(frozen=True)
class Repeat:
    """Two or more layers with the same ops, attributes, wiring, types and static sizes.

    `layers[i][k]` corresponds to `layers[j][k]`, and so do their `reads` and outputs, by position.
    Layers are in running order, and so are the nodes of each. A layer holds no Constant node: those
    are operands, like weights, and their numbers may differ. No node is in two layers, and all
    layers can be contracted at once without making a cycle.
    """

    layers: tuple[Layer, ...]


def find_repeats(graph: ir.Graph) -> list[Repeat]:
    """The repeated layers of a graph whose shapes are inferred, earliest first."""
    search = _Search(graph)
    proposals = [proposal for path in search.paths for proposal in search.proposals(path)]
    # The proposal that stands for the most nodes goes first: a layer, not the parts within it.
    proposals.sort(key=lambda spans: -sum(len(span) for span in spans[1:]))
    alike: defaultdict[Hashable, list[list[int]]] = defaultdict(list)
    for spans in proposals:
        for key, layers in search.confirm(spans).items():
            alike[key] += layers
    place = {node: index for index, node in enumerate(graph)}
    repeats = []
    for found in alike.values():
        rows = [[search.order[at] for at in layer] for layer in sorted(found, key=max)]
        columns = sorted(zip(*rows, strict=True), key=lambda column: place[column[0]])
        repeats.append(Repeat(tuple(zip(*columns, strict=True))))
    return sorted(repeats, key=lambda repeat: place[repeat.layers[0][0]])


class _Search:
    """A graph in our order. Nodes are known by their positions in it."""

    def __init__(self, graph: ir.Graph) -> None:
        self.order, self.paths = _deepest_first(graph)
        position = {node: at for at, node in enumerate(self.order)}
        tokens: dict[Hashable, int] = {}
        self.tokens = [tokens.setdefault(node_key(node), len(tokens)) for node in self.order]
        # For all that a node reads: the producer's position, or -1, and which result it is.
        self.operands = [
            [(position.get(v.producer(), -1), v.index()) for v in reads(node)]  # type: ignore[arg-type]
            for node in self.order
        ]
        self.last_reader = list(range(len(self.order)))
        for at, operands in enumerate(self.operands):
            for source, _ in operands:
                if source >= 0:
                    self.last_reader[source] = at
        ended = np.bincount(np.array(self.last_reader, np.int64), minlength=len(self.order))
        self.crossing = np.cumsum(1 - ended)  # how many nodes' results are still needed after each
        self.on_path = {at: index for index, path in enumerate(self.paths) for at in path}
        self.taken = bytearray(len(self.order))

    def proposals(self, path: Sequence[int]) -> Iterator[list[range]]:
        """For each periodic stretch of a path, the intervals that its periods span."""
        if len(path) < 2:
            return
        ends = [path[0] - 1, *path]  # a period that ends before path[i] ends at ends[i]
        for start, stop, period in _runs(np.array([self.tokens[at] for at in path])):
            count, slack = divmod(stop - start, period)
            # Cut where the fewest values cross; then before a matrix product; then late.
            shifts = range(start + slack, start - 1, -1)
            first = min(shifts, key=lambda i: self._cut_cost(ends[i + period], path[i + period]))
            cuts = ends[first : first + count * period + 1 : period]
            yield [range(a + 1, b + 1) for a, b in itertools.pairwise(cuts)]

    def _cut_cost(self, last: int, following: int) -> tuple[int, bool]:
        return self.crossing[last], not _reads_matrix(self.order[following])

    def confirm(self, spans: Sequence[range]) -> dict[Hashable, list[list[int]]]:
        """Take the layers in these intervals that are still free, and equal to another."""
        alike: defaultdict[Hashable, list[list[int]]] = defaultdict(list)
        free = [s for s in spans if len(s) > 1 and self.taken.find(1, s.start, s.stop) < 0]
        for span in free if len(free) > 1 else ():
            if len(layer := self._layer(span)) > 1:
                alike[self._wiring(layer)].append(layer)
        confirmed = {key: layers for key, layers in alike.items() if len(layers) > 1}
        for layers in confirmed.values():
            for at in itertools.chain.from_iterable(layers):
                self.taken[at] = 1
        return confirmed

    def _layer(self, span: range) -> list[int]:
        """An interval's own nodes, in an order that depends on their wiring alone.

        The first layer's interval also holds what is computed once for all layers, such as a mask.
        """
        path, own = self.on_path[span[-1]], set()
        for at in span:
            if self.on_path[at] == path or any(source in own for source, _ in self.operands[at]):
                own.add(at)
        shared = {at for at in span if at not in own and self.last_reader[at] > span[-1]}
        for at in reversed(span):
            if at in shared:
                shared.update(source for source, _ in self.operands[at])
        layer, seen = [span[-1]], shared
        for at in layer:
            for source, _ in self.operands[at]:
                if source >= span.start and source not in seen:
                    seen.add(source)
                    layer.append(source)
        return layer

    def _wiring(self, layer: Sequence[int]) -> Hashable:
        number = {at: index for index, at in enumerate(layer)}
        return tuple(
            (
                self.tokens[at],
                *[(number[s], i) if s in number else None for s, i in self.operands[at]],
            )
            for at in layer
        )


def _deepest_first(graph: ir.Graph) -> tuple[list[ir.Node], list[list[int]]]:
    """The nodes that the outputs need, in our order; and its paths, as positions."""
    depth: dict[ir.Node, tuple[int, int]] = {}
    sources: dict[ir.Node, list[ir.Node]] = {}

    def producers(values: Sequence[ir.Value]) -> list[ir.Node]:
        found = [
            node for value in values if (node := value.producer()) is not None and node in depth
        ]
        return sorted(found, key=depth.__getitem__, reverse=True)

    for node in graph:
        if node.op_type == "Constant" and not node.domain:
            continue
        sources[node] = producers(reads(node))
        # Depth counts matrices first, and starts again at a shape, so that it follows the data.
        follows = sources[node] and node.op_type not in ("Shape", "Size")
        weights, steps = depth[sources[node][0]] if follows else (0, 0)
        depth[node] = weights + _reads_matrix(node), steps + 1

    order: list[ir.Node] = []
    paths: list[list[int]] = []
    seen: set[ir.Node] = set()
    # Each entry is a node, its operands still to visit, and the path that ends at it.
    stack: list[tuple[ir.Node | None, Iterator[ir.Node], list[int]]]
    stack = [(None, iter(producers(list(graph.outputs))), [])]
    while stack:
        current, pending, path = stack[-1]
        if (source := next((n for n in pending if n not in seen), None)) is not None:
            seen.add(source)
            stack.append((source, iter(sources[source]), [] if path else path))
            continue
        stack.pop()
        if current is not None:
            if not path:
                paths.append(path)
            path.append(len(order))
            order.append(current)
    return order, paths


def _reads_matrix(node: ir.Node) -> bool:
    matrices = (value for value in node.inputs if len(dims(value) or ()) > 1)
    return any(stored(value) is not None for value in matrices)


def _runs(tokens: NDArray[np.int64]) -> Iterator[tuple[int, int, int]]:
    """Start, stop and shortest period of each stretch that holds its period at least twice."""
    seen = set()
    for period in range(1, min(len(tokens) // 2, LONGEST_PERIOD) + 1):
        same = tokens[:-period] == tokens[period:]
        edges = np.flatnonzero(np.diff(same, prepend=False, append=False))
        starts, stops = edges[::2], edges[1::2]
        long = stops - starts >= period
        for start, stop in zip(starts[long].tolist(), (stops[long] + period).tolist(), strict=True):
            if (start, stop) not in seen:
                seen.add((start, stop))
                yield start, stop, period
