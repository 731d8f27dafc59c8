"""The model that is being planned for, at the sizes that are planned for."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import onnx_ir as ir

from shardwright.formats.plans import Plan
from shardwright.graph.nodes import all_values, is_random, nested_graphs, reads
from shardwright.graph.values import Dims, dims, nbytes, stored
from shardwright.ops.factors import FactorRule
from shardwright.planning.directions import Directions
from shardwright.planning.hardware import Hardware
from shardwright.propagation.applying import apply_plan
from shardwright.propagation.bodies import with_bodies
from shardwright.sharding import sizes as sz

USUAL_LENGTH = 128
"""What a symbolic size other than the batch is planned for, unless `--dim` says."""


def batch_size(model: ir.Model) -> sz.Size:
    """The batch: the first dimension of the first input that has one."""
    return next((shape[0] for value in model.graph.inputs if (shape := dims(value))), 1)


@dataclass
class Workload:
    """A prepared model and its rules, the size of each symbol, and the hardware."""

    model: ir.Model
    rules: Mapping[ir.Node, FactorRule]
    sizes: Mapping[str, int]
    hardware: Hardware

    def __post_init__(self) -> None:
        self._seconds: dict[ir.Node, float] = {}
        self._shapes: dict[Dims, tuple[int, ...]] = {}

    def numbers(self, sizes: Dims) -> tuple[int, ...]:
        """Sizes as numbers."""
        if sizes not in self._shapes:
            numbers = (sz.evaluate(size, self.sizes, USUAL_LENGTH) for size in sizes)
            self._shapes[sizes] = tuple(max(number, 0) for number in numbers)
        return self._shapes[sizes]

    def bytes(self, value: ir.Value) -> int:
        """The size of a whole value."""
        return nbytes(value, self.sizes)

    @cached_property
    def directions(self) -> Directions:
        """The directions, through the bodies of control flow too."""
        return Directions(with_bodies(self.rules))

    @cached_property
    def constant(self) -> set[ir.Node | None]:
        """The nodes that depend on weights alone."""
        found: set[ir.Node | None] = set()
        for node in self.rules:
            fixed = (v.producer() in found or stored(v) is not None for v in reads(node))
            if all(fixed) and not is_random(node):
                found.add(node)
        return found

    def seconds(self, node: ir.Node) -> float:
        """How long a node takes unsplit. onnxruntime folds one that depends on weights alone."""
        if node in self.constant:
            return 0
        if node in self._seconds:
            return self._seconds[node]
        operands = [self.numbers(dims(value) or ()) for value in node.inputs]
        results = [self.numbers(dims(value) or ()) for value in node.outputs]
        return self._seconds.setdefault(node, self.hardware.compute(node, operands, results))

    @cached_property
    def total_seconds(self) -> float:
        """How long a call takes unsplit."""
        return sum(map(self.seconds, self.rules))

    @cached_property
    def weights(self) -> list[ir.Value]:
        """The stored tensors that some node reads."""
        read = dict.fromkeys(value for node in with_bodies(self.rules) for value in reads(node))
        return [value for value in read if stored(value) is not None]

    @contextmanager
    def trying(self, plan: Plan) -> Iterator[None]:
        """Inside the block the model has the plan's annotations, propagated."""
        graphs = nested_graphs(self.model.graph)
        holders = [x for graph in graphs for x in (graph, *graph, *all_values(graph))]
        saved = [holder.meta.data.copy() for holder in holders]
        try:
            apply_plan(self.model, self.rules, plan)
            yield
        finally:
            for holder, meta in zip(holders, saved, strict=True):
                holder.meta.data = meta
