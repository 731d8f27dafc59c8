"""What a plan costs, node by node: its program is scheduled, and nothing is read or run."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from shardwright.formats.plans import Plan
from shardwright.graph.nodes import bodies, graph_values, reads
from shardwright.graph.values import STAGE, Dims, bits, dims, stored
from shardwright.partitioning.scheduling import schedule
from shardwright.partitioning.steps import Compute, Control, Move, Placed, Step, flattened
from shardwright.planning.hardware import is_lookup
from shardwright.planning.workload import Workload
from shardwright.propagation.bodies import with_bodies
from shardwright.propagation.choosing import decide
from shardwright.sharding.mesh import places
from shardwright.sharding.tensor import Sharding

Numbers = NDArray[np.float64]


@dataclass
class Held:
    """Bytes that a device holds if it runs any of some nodes: a weight, a copy of one, a cache."""

    name: str
    bytes: Numbers
    """On each device along the axes that split weights."""
    is_weight: bool
    positions: list[int] = field(default_factory=list)


@dataclass
class Profile:
    """Figures for each of the main graph's nodes, in order, on one stage's devices."""

    nodes: list[ir.Node]
    seconds: Numbers
    traffic: Numbers
    collectives: Numbers
    live: Numbers
    """The bytes of activations while the node runs."""
    packing: Numbers
    """The bytes that onnxruntime holds twice while it packs the node's weight, one at a time."""
    reordering: Numbers
    """The same for convolutions, whose weights it reorders all at once."""
    held: list[Held]
    made: dict[ir.Value, float]
    """The bytes of a device's share of each result."""
    joined: float
    """The bytes with which the first device joins the largest output."""


def profile(work: Workload, plan: Plan, varying: str) -> Profile:
    """The costs of a plan as one stage, on devices that are taken to differ along one axis."""
    with work.trying(plan):
        for node in work.model.graph:
            node.meta.pop(STAGE, None)
        choices = decide(with_bodies(work.rules), work.sizes)
        program = schedule(work.model, plan.mesh, work.rules, choices)
    return _Profiler(work, plan, varying).run(program.steps, program.outputs)


class _Profiler:
    def __init__(self, work: Workload, plan: Plan, varying: str) -> None:
        self.work, self.nodes = work, list(work.rules)
        first = plan.mesh.place(0)
        along = places([axis for axis in plan.mesh.axes if axis.name == varying])
        self.places = [{**first, **place} for place in along]
        self.shares: dict[tuple[Sharding, Dims], tuple[tuple[int, ...], Numbers]] = {}
        self.seconds, self.traffic, self.count, self.packing, self.reordering = np.zeros(
            (5, len(self.nodes))
        )
        self.held: dict[object, Held] = {}
        self.spans: dict[Placed, list[int]] = {}

    def _share(self, placed: Placed | None) -> tuple[tuple[int, ...], Numbers]:
        """The shape of the largest share, and the elements on each device."""
        sizes = (None if placed is None else dims(placed.value)) or ()
        key = Sharding.whole(0) if placed is None else placed.sharding, sizes
        if key not in self.shares:
            shapes = [self.work.numbers(key[0].local_shape(sizes, place)) for place in self.places]
            self.shares[key] = (
                max(shapes, key=math.prod),
                np.array([*map(math.prod, shapes)], float),
            )
        return self.shares[key]

    def _bytes(self, placed: Placed) -> Numbers:
        return self._share(placed)[1] * (bits(placed.value.dtype) / 8)

    def run(self, steps: list[Step], outputs: list[Placed]) -> Profile:
        position = {node: index for index, node in enumerate(self.nodes)}
        at = len(self.nodes) - 1
        for step in reversed(steps):  # A reshard counts towards the node that it precedes.
            at = position.get(step.node, at) if isinstance(step, Compute | Control) else at
            for inner in flattened([step]):
                self._count(inner, at)
        for placed in outputs:
            if (span := self.spans.pop(placed, None)) is not None:
                self._hold(placed, placed, min(span))
        change = np.zeros(len(self.nodes) + 1)
        made = {}
        for placed, span in self.spans.items():
            size = made[placed.value] = self._bytes(placed).max()
            change[min(span)] += size
            change[max(span) + 1] -= size
        split = [p for p in outputs if not p.sharding.is_whole]
        joined = max((2 * self.work.bytes(p.value) - self._bytes(p)[0] for p in split), default=0)
        live, held = np.cumsum(change)[:-1], list(self.held.values())
        return Profile(
            self.nodes,
            self.seconds,
            self.traffic,
            self.count,
            live,
            self.packing,
            self.reordering,
            held,
            made,
            joined,
        )

    def _count(self, step: Step, at: int) -> None:
        if isinstance(step, Control):
            return
        if not isinstance(step, Compute):
            self._touch(step.operand, at)
            self.spans.setdefault(step.result, []).append(at)
            if isinstance(step, Move):
                devices = math.prod(axis.size for axis in step.axes)
                pooled = devices if step.kind in ("all_gather", "all_to_all") else 1
                size = self._bytes(step.operand).mean() * pooled
                self.seconds[at] += self.work.hardware.transfer(step.kind, size, devices)
                self.traffic[at] += size
                self.count[at] += 1
            return
        node = step.node
        if self._is_folded(node):
            return
        operands, results = (
            [self._share(p)[0] for p in side] for side in (step.operands, step.results)
        )
        self.seconds[at] += self.work.hardware.compute(node, operands, results)
        inner = (value for body in bodies(node) for value in graph_values(body))
        for value in (v for v in inner if stored(v) is not None):
            self._touch(Placed(value, Sharding.whole(len(dims(value) or ())), 0, ""), at)
        for placed in step.results:
            self.spans.setdefault(placed, []).append(at)
        for index, read in enumerate((*step.operands, *step.captures.values())):
            if read is not None:
                # onnxruntime packs a copy of a matrix for each node that multiplies by it.
                packed = index > 0 and not is_lookup(node) and len(self._share(read)[0]) > 1
                self._touch(read, at, packer=node if packed else None)

    def _is_folded(self, node: ir.Node | None) -> bool:
        return (
            node is not None and node in self.work.constant and node.op_type != "DequantizeLinear"
        )

    def _touch(self, placed: Placed, at: int, packer: ir.Node | None = None) -> None:
        value = placed.value
        if stored(value) is not None or self._is_folded(value.producer()):
            self._hold((value, packer), placed, at, is_weight=True)
            if packer is not None:
                loading = self.reordering if "Conv" in packer.op_type else self.packing
                loading[at] = max(loading[at], self._bytes(placed).max())
        elif value.is_graph_input() and value.graph is self.work.model.graph:
            self._hold(value, placed, at)
        else:
            self.spans.setdefault(placed, []).append(at)

    def _hold(self, key: object, placed: Placed, at: int, *, is_weight: bool = False) -> None:
        source = placed.value
        while is_weight and (node := source.producer()) is not None and reads(node):
            source = max(reads(node), key=self.work.bytes)
        held = Held(source.name or "", self._bytes(placed), is_weight)
        self.held.setdefault(key, held).positions.append(at)
