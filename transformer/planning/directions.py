"""A model's natural directions of splitting: its batch, each layer's heads, its vocabulary."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from shardwright.graph.values import dims, nbytes, ranked, stored
from shardwright.ops.factors import Derived, FactorRule, Label, labels_of, parts_of
from shardwright.planning.factoring import Extent, combined, unify
from shardwright.sharding.layout import Layout
from shardwright.sharding.sizes import Size
from shardwright.sharding.tensor import Sharding


@dataclass(eq=False)
class Direction:
    """One factor, wherever it occurs. The dictionaries serve as ordered sets."""

    leaf: Extent
    values: dict[ir.Value, None] = field(default_factory=dict)
    nodes: dict[ir.Node, None] = field(default_factory=dict)
    """Those whose work it divides."""
    reduced: dict[ir.Node, None] = field(default_factory=dict)
    """Those that then give partial results."""
    exchanged: dict[ir.Node, None] = field(default_factory=dict)
    """Those that then exchange statistics or edges."""
    gathered: dict[ir.Value, None] = field(default_factory=dict)
    """The values that some node then needs gathered."""

    @property
    def size(self) -> Size:
        """The factor's size."""
        return self.leaf.size

    @property
    def weights(self) -> list[ir.Value]:
        """The stored tensors that it splits."""
        return [value for value in self.values if stored(value) is not None]

    @property
    def weight_bytes(self) -> int:
        """Their size."""
        return sum(map(nbytes, self.weights))

    @property
    def collectives(self) -> int:
        """How many it costs, at most."""
        return len(self.reduced) + len(self.exchanged) + len(self.gathered)


class Directions:
    """The directions of the nodes that have these rules."""

    def __init__(self, rules: Mapping[ir.Node, FactorRule]) -> None:
        self._extents: dict[ir.Value, list[Extent]] = {}
        factors = {node: self._join(node, rule) for node, rule in rules.items()}
        self._within: dict[Extent, list[Direction]] = {}
        self._found: dict[Extent, Direction] = {}
        for value, extents in self._extents.items():
            for extent in extents:
                for direction in self._along(extent):
                    direction.values[value] = None
        for node, rule in rules.items():
            self._charge(node, rule, factors[node])
        self.all = [d for d in self._found.values() if d.size != 1 and not d.leaf.tangled]

    def extents(self, value: ir.Value) -> list[Extent]:
        """What each dimension of a value is made of."""
        if value not in self._extents:
            self._extents[value] = [Extent(size) for size in dims(value) or ()]
        return self._extents[value]

    def weight_bytes(self, extent: Extent) -> int:
        """The size of the weights that are split when a dimension is."""
        return sum(direction.weight_bytes for direction in self._along(extent))

    def _along(self, extent: Extent) -> list[Direction]:
        if (root := extent.root()) not in self._within:
            leaves = dict.fromkeys(root.leaves())
            self._within[root] = [self._found.setdefault(x, Direction(x)) for x in leaves]
        return self._within[root]

    def _join(self, node: ir.Node, rule: FactorRule) -> dict[Label, Extent]:
        factors = {label: Extent(size) for label, size in rule.sizes if label not in rule.whole}
        for value, entries in zip((*node.inputs, *node.outputs), rule.tensors, strict=True):
            if value is None or is_copied(value):
                continue
            for extent, entry in zip(self.extents(value), entries, strict=True):
                if isinstance(entry, str | int):
                    if entry in factors:
                        unify(extent, factors[entry])
                elif entry is not None and not isinstance(entry, Derived):
                    parts = [
                        combined("product", [factors.get(f) or Extent(rule.size(f)) for f in part])
                        for part in parts_of(entry)
                    ]
                    unify(extent, combined("parts", parts))
        return factors

    def _charge(self, node: ir.Node, rule: FactorRule, factors: Mapping[Label, Extent]) -> None:
        if node.op_type in ("Shape", "Size"):
            return
        for label, extent in factors.items():
            for direction in self._along(extent):
                direction.nodes[node] = None
                if label in rule.reduced:
                    direction.reduced[node] = None
                elif label in rule.exchanged:
                    direction.exchanged[node] = None
        for value, entries in zip(node.inputs, rule.operands, strict=True):
            if value is None or is_copied(value):
                continue
            for extent, entry in zip(self.extents(value), entries, strict=True):
                if isinstance(entry, str | int) and entry in factors:
                    continue
                own = [factors[label] for label in labels_of([entry]) if label in factors]
                followed = {leaf for factor in own for leaf in factor.leaves()}
                for direction in self._along(extent):
                    if isinstance(entry, Derived) and own:
                        direction.exchanged[node] = None
                    elif direction.leaf not in followed:
                        direction.gathered[value] = None

    def places(self, value: ir.Value, direction: Direction) -> tuple[int, ...]:
        """Which of a value's factors, counted across its dimensions, a direction is."""
        leaves = (leaf for extent in self.extents(value) for leaf in extent.leaves())
        return tuple(index for index, leaf in enumerate(leaves) if leaf is direction.leaf)

    def sharding(self, value: ir.Value, split: Mapping[Extent, Layout]) -> Sharding | None:
        """A value's sharding when these leaves are split so, if one can say it."""
        found = [extent.layout(split) for extent in self.extents(value)]
        layouts = tuple(layout for layout in found if layout is not None)
        return Sharding(layouts) if len(layouts) == len(found) else None


def is_copied(value: ir.Value) -> bool:
    """Whether each reader gets its own copy of a constant, which then ties no layers together."""
    if stored(value) is None or len(value.uses()) < 2:
        return False
    return sum(size != 1 for size in ranked(value)) < 2 or nbytes(value) <= 1024
