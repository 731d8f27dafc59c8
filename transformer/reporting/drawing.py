"""A graph as the tables that the page draws: nodes, values, and how each value lies on the mesh."""

from __future__ import annotations

import itertools
import re
from collections import deque
from collections.abc import Iterator, Sequence

import onnx_ir as ir
from msgspec import Struct

from shardwright.graph.names import module_path, weight_aliases
from shardwright.graph.nodes import all_values, reads
from shardwright.graph.repeats import Repeat
from shardwright.graph.values import (
    ANY_STAGE,
    REASON,
    SMALL,
    Dims,
    describe,
    dims,
    nbytes,
    sharding_of,
    stage_of,
    stored,
)
from shardwright.reporting.stitching import COLLECTIVES, SPEC
from shardwright.sharding import sizes as sz
from shardwright.sharding.layout import Layout, Part, part_size
from shardwright.sharding.mesh import Mesh, Place
from shardwright.sharding.spec import format_spec
from shardwright.sharding.tensor import Sharding
from shardwright.summary import PartitionSummary

MOST_DEVICES_DRAWN = 64
_MOST_RANGES = 48
_NOMINAL = 24
"""The size at which a dimension is drawn if nothing says what it is."""


class Value(Struct, omit_defaults=True):
    """One value. Numbers that refer to other entries are positions in their tables."""

    name: str
    type: str
    spec: str = ""
    alias: str = ""
    bytes: int = 0
    """For a weight."""
    node: int | None = None
    picture: int | None = None
    why: str = ""
    cause: int | None = None
    """The value that its sharding came from."""


class Node(Struct, omit_defaults=True):
    """One node."""

    name: str
    op: str
    inputs: list[int]
    outputs: list[int]
    kind: str
    """What its colour stands for."""
    module: str = ""
    stage: int | None = None
    hidden: bool = False
    """Constants and shape arithmetic can be searched for, but are not drawn."""
    slot: tuple[int, int, int] | None = None
    """Which repeat, which of its layers, and which place in that."""


class Picture(Struct):
    """The ranges of each dimension that each device holds."""

    sizes: list[int]
    ranges: list[list[list[tuple[int, int]]]]
    to_scale: bool


class Drawing:
    """The tables for one graph, and for its partition if it has one."""

    def __init__(
        self, graph: ir.Graph, repeats: Sequence[Repeat], summary: PartitionSummary | None
    ) -> None:
        self._graph, self._mesh = graph, Mesh.of(summary.mesh) if summary else None
        self._sizes = summary.dims if summary else {}
        self._whole = {v: e.reason for e in (summary.whole if summary else ()) for v in e.values}
        # In a folder's graph the collectives are nodes of their own.
        implicit = summary is not None and all(node.domain != COLLECTIVES for node in graph)
        steps = summary.collectives if summary and implicit else ()
        self._exchanged = {step.value: step for step in steps}
        read = (value for node in graph for value in reads(node))
        self._index = {
            v: i for i, v in enumerate(dict.fromkeys([*all_values(graph), *read, *graph.outputs]))
        }
        self._place = {node: index for index, node in enumerate(graph)}
        self._pictures: dict[tuple[Sharding, Dims | None], int] = {}
        self._aliases, self._causes = weight_aliases(graph), self._find_causes()
        self.pictures: list[Picture] = []
        self.values = [self._value(value) for value in self._index]
        self.nodes = self._nodes()
        self.repeats = [len(repeat.layers) for repeat in repeats]
        for number, repeat in enumerate(repeats):
            for layer, members in enumerate(repeat.layers):
                for column, node in enumerate(members):
                    self.nodes[self._place[node]].slot = number, layer, column

    def _nodes(self) -> list[Node]:
        graph, nodes = self._graph, []
        weights = (v for v in self._index if stored(v) is not None)
        heavy = {v for v in weights if nbytes(v) > SMALL or _spec(v)} | {*graph.inputs}
        for node in graph:
            operands = reads(node)
            drawn = node.op_type not in ("Shape", "Size") and not heavy.isdisjoint(operands)
            if drawn or node.domain == COLLECTIVES:
                heavy.update(node.outputs)
            nodes.append(
                Node(
                    node.name or "",
                    node.op_type,
                    [self._index[value] for value in operands],
                    [self._index[value] for value in node.outputs if value.name],
                    self._kind(node),
                    module_path(node) or "",
                    None if stage_of(node) == ANY_STAGE else stage_of(node),
                    hidden=heavy.isdisjoint(node.outputs) or stored(node.outputs[0]) is not None,
                )
            )
        return nodes

    def _kind(self, node: ir.Node) -> str:
        if node.domain == COLLECTIVES:
            return "collective"
        if any(value.name in self._exchanged for value in node.outputs):
            return "then a collective"
        spec, _, pending = _spec(node.outputs[0]).partition(";")
        names = self._mesh.sizes if self._mesh else ()
        axes = [axis for axis in names if re.search(rf"\b{axis}\b", spec)]
        words = [f"split over {' and '.join(axes)}"] if axes else []
        words += ["partial"] * bool(pending)
        stage = stage_of(node)
        return ", ".join(words + [f"stage {stage}"] * (stage not in (None, ANY_STAGE))) or "whole"

    def _find_causes(self) -> dict[ir.Value, tuple[ir.Value, ir.Node] | None]:
        """For each split value, the neighbour that is nearest to an annotation."""
        named = {node.name: node for node in self._graph}
        split = [value for value in self._index if _spec(value)]
        through = {
            value: value.producer() if SPEC in value.meta else named.get(value.meta[REASON])
            for value in split
            if SPEC in value.meta or REASON in value.meta
        }
        waiting: dict[ir.Node | None, list[ir.Value]] = {}
        for value in split:
            waiting.setdefault(through.get(value), []).append(value)
        causes: dict[ir.Value, tuple[ir.Value, ir.Node] | None] = {
            value: None for value in waiting.pop(None, ()) if REASON not in value.meta
        }
        queue = deque(causes)
        while queue:
            value = queue.popleft()
            for node in (value.producer(), *value.consumers()):
                for reached in waiting.pop(node, ()) if node is not None else ():
                    assert node is not None
                    causes[reached] = value, node
                    queue.append(reached)
        return causes

    def _why(self, value: ir.Value) -> str:
        node, cause = value.producer(), self._causes.get(value)
        if reason := self._whole.get(value.name or ""):
            return f"It is whole: {reason}."
        if (step := self._exchanged.get(value.name or "")) and not _spec(value):
            return f"A collective completes it: {step.kind} over {' and '.join(step.axes)}."
        if node is not None and node.domain == COLLECTIVES:
            return f"It is the result of a collective: {node.op_type}."
        if cause is not None:
            return f"The {cause[1].op_type} node {cause[1].name or ''} ties it to"
        if value in self._causes:
            return "The partition holds it so." if SPEC in value.meta else "The plan annotates it."
        if _spec(value):
            return "It is split as the values that its readers combine it with are."
        return "No split reaches it, so it stays whole." if self._mesh else ""

    def _value(self, value: ir.Value) -> Value:
        node, cause = value.producer(), self._causes.get(value)
        return Value(
            value.name or "",
            describe(value) if value.type or value.shape else "",
            _spec(value),
            self._aliases.get(value, ""),
            nbytes(value) if stored(value) is not None else 0,
            None if node is None else self._place.get(node),
            self._picture(value),
            self._why(value),
            self._index[cause[0]] if cause else None,
        )

    def _picture(self, value: ir.Value) -> int | None:
        sharding, shape = sharding_of(value), dims(value)
        if self._mesh is None or (sharding is None and (_spec(value) or shape is None)):
            return None
        key = (sharding or Sharding.whole(len(shape or ()))).closed(), shape
        if key not in self._pictures:
            self._pictures[key] = len(self.pictures)
            self.pictures.append(self._draw(*key, self._mesh))
        return self._pictures[key]

    def _draw(self, sharding: Sharding, shape: Dims | None, mesh: Mesh) -> Picture:
        written = shape or [layout.size if layout else 1 for layout in sharding.dims]
        names = {name for size in written for name in sz.symbols(size)}
        bindings = {name: self._sizes.get(name, _NOMINAL) for name in names}
        sizes = [sz.evaluate(size, bindings, _NOMINAL) for size in written]
        layouts = sharding.bind(bindings).dims

        def ranges(axis: int, device: int) -> list[tuple[int, int]]:
            if not layouts[axis]:
                return [(0, sizes[axis])]
            return list(itertools.islice(_ranges(layouts[axis], mesh.place(device)), _MOST_RANGES))

        devices = range(min(mesh.size, MOST_DEVICES_DRAWN))
        held = [[ranges(axis, device) for axis in range(len(sizes))] for device in devices]
        return Picture(sizes, held, shape is not None)


def _ranges(layout: Layout, place: Place) -> Iterator[tuple[int, int]]:
    """What a device holds of a static dimension, without listing each position."""
    offset = 0
    for part in layout.parts:
        if all(factor.length(place) for factor in part):
            yield from _part_ranges(part, place, offset)
        offset += sz.evaluate(part_size(part), {})


def _part_ranges(part: Part, place: Place, offset: int) -> Iterator[tuple[int, int]]:
    (start, stop), minor = part[0].range(place), part[1:]
    step = sz.evaluate(part_size(minor), {})
    if any(factor.axes for factor in minor):
        for index in range(start, stop):
            yield from _part_ranges(minor, place, offset + index * step)
    else:
        yield offset + start * step, offset + stop * step


def _spec(value: ir.Value) -> str:
    """Empty for a value that is whole."""
    sharding = sharding_of(value)
    whole = sharding is None or sharding.is_whole
    return str(
        value.meta.get(SPEC, "") if sharding is None or whole else format_spec(sharding.closed())
    )
