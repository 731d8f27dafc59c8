"""Which of a candidate's values stand for which of the reference's: by name, structure, content."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir

from shardwright.graph.nodes import reads
from shardwright.graph.values import stored
from shardwright.validation.comparing import distance, widened
from shardwright.validation.excerpts import name_of
from shardwright.validation.programs import Program
from shardwright.validation.sessions import Values

_NEIGHBOURS = 4
_MOST_READERS = 64


def operands(node: ir.Node) -> list[str]:
    """The names of what a node reads, other than weights and constants."""
    return [name_of(value) for value in reads(node) if stored(value) is None]


class Pairing:
    """Pairs the values that two models computed from the same inputs."""

    def __init__(
        self, reference: Program, expected: Values, candidate: Program, actual: Values, near: float
    ) -> None:
        self._reference, self._expected = reference, expected
        self._candidate, self._actual, self._near = candidate, actual, near
        self.pairs: dict[str, str] = {}
        """The reference's name for each of the candidate's."""
        self.distances: dict[str, float] = {}
        self._consumers: dict[str, Sequence[ir.Node]] = {}
        self._taken: set[str] = set()

    def pair(self, ports: dict[str, str]) -> None:
        """Pair the inputs and outputs as given, and all else that can be, in the graph's order."""
        self.pairs.update(ports)
        for node in self._candidate.graph:
            partners = {self.pairs[name] for name in operands(node) if name in self.pairs}
            for value in node.outputs:
                if (name := name_of(value)) not in self._actual:
                    continue
                if (port := ports.get(name)) is not None:
                    found = self._closest(name, [port])
                else:
                    found = self._counterpart(node, value, partners)
                if found:
                    self.distances[name], self.pairs[name] = found
                    self._taken.add(found[1])

    def _counterpart(
        self, node: ir.Node, value: ir.Value, partners: set[str]
    ) -> tuple[float, str] | None:
        name = name_of(value)
        namesake = self._closest(name, [name])
        if namesake and (namesake[0] == 0 or self._follows(name, partners)):
            return namesake
        alike = self._closest(name, self._readers(node, value.index() or 0, partners))
        if not alike or alike[0] > self._near:
            twin = self._closest(name, self._with_like_contents(name))
            if namesake and namesake[0] <= self._near:
                return namesake
            if twin and twin[0] <= self._near and not (alike and self._misshapen(node, alike[1])):
                return twin
        return min(filter(None, (alike, namesake)), key=lambda found: found[0], default=None)

    def _misshapen(self, node: ir.Node, name: str) -> bool:
        """Whether the same op makes another shape, which may equal some later value by chance."""
        maker = self._reference.values[name].producer()
        in_its_place = maker is not None and maker.op_type == node.op_type
        return in_its_place and name not in self._taken and not self._same_shape(node, name)

    def _follows(self, name: str, partners: set[str]) -> bool:
        """Whether the reference makes the value of that name from the same operands."""
        maker = self._reference.values[name].producer()
        return maker is not None and not partners.isdisjoint(operands(maker))

    def _readers(self, node: ir.Node, index: int, partners: set[str]) -> list[str]:
        """The results of the reference's nodes that are in this node's place; free ones first."""
        found = []
        for partner in sorted(partners):
            if partner not in self._consumers:
                self._consumers[partner] = self._reference.values[partner].consumers()
            for reader in self._consumers[partner][:_MOST_READERS]:
                theirs = set(operands(reader))
                same_op = reader.op_type == node.op_type
                if index < len(reader.outputs) and (same_op or theirs == partners):
                    result = name_of(reader.outputs[index])
                    if same_op or (result not in self._taken and self._same_shape(node, result)):
                        found.append((result in self._taken, -len(theirs & partners), result))
        found.sort(key=lambda entry: entry[:2])
        return list(dict.fromkeys(entry[2] for entry in found))[:8]

    def _same_shape(self, node: ir.Node, result: str) -> bool:
        ours = self._actual.get(name_of(node.outputs[0]))
        return getattr(ours, "shape", None) == getattr(self._expected.get(result), "shape", None)

    def _closest(self, name: str, options: Iterable[str]) -> tuple[float, str] | None:
        best = None
        for option in options:
            if option in self._expected:
                gap = distance(self._actual[name], self._expected[option])
                # Among options that are all far off, the order of preference counts for more.
                if best is None or (gap < best[0] and gap < 0.5):
                    best = gap, option
                if gap == 0:
                    break
        return best

    @cached_property
    def _by_contents(self) -> dict[tuple[int, ...], list[tuple[float, str]]]:
        index = defaultdict(list)
        for name, value in self._expected.items():
            if (key := _fingerprint(value)) is not None:
                index[value.shape].append((key, name))
        return {shape: sorted(entries, key=lambda e: e[0]) for shape, entries in index.items()}

    def _with_like_contents(self, name: str) -> list[str]:
        value = self._actual[name]
        if (key := _fingerprint(value)) is None:
            return []
        entries = self._by_contents.get(value.shape, [])
        at = bisect.bisect_left(entries, key, key=lambda entry: entry[0])
        around = entries[max(at - _NEIGHBOURS, 0) : at + _NEIGHBOURS]
        close = [e for e in around if abs(e[0] - key) <= 4 * self._near * max(abs(key), 1e-30)]
        return [other for _, other in sorted(close, key=lambda e: abs(e[0] - key))]


def _fingerprint(value: Any) -> float | None:
    """One number that nearly equal tensors nearly share, and that permuted ones do not."""
    if not isinstance(value, np.ndarray) or value.dtype.kind in "OUS" or not value.size:
        return None
    sample = widened(value.reshape(-1)[:: max(value.size // 61, 1) | 1])
    sizes = np.minimum(np.nan_to_num(np.abs(sample).astype(np.float64)), 1e30)
    return float(sizes @ np.linspace(1, 2, sizes.size))
