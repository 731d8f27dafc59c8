"""The meshes worth a look, each with its tensor-parallel choices and a quick estimate."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property

import onnx_ir as ir

from shardwright.errors import Infeasible
from shardwright.formats.plans import Plan
from shardwright.graph.values import dims
from shardwright.planning import spelling
from shardwright.planning.pipeline import PROCESS_BYTES
from shardwright.planning.tensor import Option, TensorSearch, fastest
from shardwright.planning.workload import Workload, batch_size
from shardwright.sharding.mesh import PIPELINE_AXIS, Axis, Mesh
from shardwright.sharding.sizes import Size

DATA_AXIS, SEQUENCE_AXIS, TENSOR_AXIS = "dp", "sp", "tp"
STRATEGIES = {
    "pipeline": PIPELINE_AXIS,
    "data": DATA_AXIS,
    "sequence": SEQUENCE_AXIS,
    "tensor": TENSOR_AXIS,
}
OBJECTIVES = ("latency", "throughput")

_WIDEST_TENSOR_AXIS = 64
_SHORTEST_SHARE = 16
"""Of a sequence."""
_ROOM_FOR_WEIGHTS = 0.8
"""The part of a device's room that a draft may fill with weights. Activations need the rest."""


@dataclass(frozen=True)
class Goal:
    """What the user asks for."""

    strategy: str | None = None
    objective: str = "latency"
    memory: int | None = None
    tensor_first: bool = False
    """Take tensor parallelism alone if it divides the weights, without comparing times."""

    @property
    def divides_weights(self) -> bool:
        """Whether the point is to divide the weights, there being no budget that says how far."""
        return self.memory is None and (
            self.strategy == "tensor" or (self.strategy, self.objective) == (None, "latency")
        )

    @property
    def room(self) -> float:
        """The bytes that the budget leaves a device for tensors."""
        return math.inf if self.memory is None else self.memory - PROCESS_BYTES


@dataclass
class Draft:
    """A mesh and its tensor-parallel choices, with the estimates by which it is ranked."""

    mesh: Mesh
    chosen: list[Option]
    seconds: float
    weights: float


def tensor_axis_of(given: Plan | None) -> str:
    """The last axis of the user's mesh that no other strategy names."""
    others = (PIPELINE_AXIS, DATA_AXIS, SEQUENCE_AXIS)
    names = [name for name in given.mesh.sizes if name not in others] if given else []
    return names[-1] if names else TENSOR_AXIS


class Drafter:
    """Drafts for one workload. `given` is the user's own plan, which settles the `fixed` values."""

    def __init__(
        self, work: Workload, goal: Goal, given: Plan | None, fixed: Collection[ir.Value]
    ) -> None:
        self.work, self.goal, self.given, self.fixed = work, goal, given, fixed
        self.tensor_axis = tensor_axis_of(given)
        self.batch = batch_size(work.model)
        (self.rows,) = work.numbers((self.batch,))
        """The batch of the planned call."""
        self._solved: dict[int, tuple[list[Option], list[Option]]] = {}

    @cached_property
    def tensor(self) -> TensorSearch:
        """The search over the tensor axis."""
        return TensorSearch(self.work, self.fixed)

    @cached_property
    def sequence(self) -> tuple[int, Size]:
        """The index and size of the first input's longest dimension after the batch.

        A symbolic one comes before any that is static, and features, which weights share, last.
        """
        first = next(filter(dims, self.work.model.graph.inputs), None)
        if first is None or len(shape := dims(first) or ()) < 2:
            return 0, 1
        directions, lengths = self.work.directions, self.work.numbers(shape)
        merits = [
            (not isinstance(size, int), n > 1, -directions.weight_bytes(extent), n)
            for size, n, extent in zip(shape, lengths, directions.extents(first), strict=True)
        ]
        index = max(range(1, len(shape)), key=merits.__getitem__)
        return index, shape[index]

    def meshes(self, devices: int) -> Iterator[Mesh]:
        """The meshes of that many devices that suit the goal. Tensor parallelism alone is first."""
        if strategy := self.goal.strategy:
            to_split = {"data": self.batch, "sequence": self.sequence[1]}
            if to_split.get(strategy) == 1 and devices > 1:
                raise Infeasible(
                    f"nothing to split: the first input has no {strategy} dimension "
                    "larger than 1. `shardwright batch` gives a model a symbolic batch."
                )
            yield Mesh.of({STRATEGIES[strategy]: devices})
            return
        (length,) = self.work.numbers((self.sequence[1],))
        divisors = [n for n in range(1, devices + 1) if devices % n == 0]
        for pp, dp, sp in itertools.product(divisors, repeat=3):
            tp, rest = divmod(devices, pp * dp * sp)
            if rest or not self._can_use_copies(dp):
                continue
            if sp > max(length // _SHORTEST_SHARE, 1) or _WIDEST_TENSOR_AXIS < tp < devices:
                continue
            sizes = zip(STRATEGIES.values(), (pp, dp, sp, tp), strict=True)
            yield Mesh.of({name: size for name, size in sizes if size > 1} or {TENSOR_AXIS: 1})

    def _can_use_copies(self, count: int) -> bool:
        if count == 1 or self.batch == 1:
            return count == 1
        # Copies of the model serve more calls, but only a larger batch makes one call faster.
        one_call_counts = self.goal.objective == "latency" and self.goal.memory is None
        return count <= self.rows or not one_call_counts

    def drafts(self, mesh: Mesh) -> list[Draft]:
        """The draft that divides the weights most, and a faster one if the budget allows it."""
        options, lean = self._options(mesh.sizes.get(self.tensor_axis, 1))
        drafts = [self._estimated(mesh, lean)]
        if not self.goal.divides_weights:
            room = _ROOM_FOR_WEIGHTS * self.goal.room * mesh.sizes.get(PIPELINE_AXIS, 1)
            quick = fastest(options, saving=self.tensor.total - room)
            if quick and quick != lean:
                drafts.append(self._estimated(mesh, quick))
        return drafts

    def _options(self, width: int) -> tuple[list[Option], list[Option]]:
        """All options for a tensor axis of that size, and those that divide the weights most."""
        if width not in self._solved:
            options = self.tensor.options(Axis(self.tensor_axis, width)) if width > 1 else []
            self._solved[width] = options, self.tensor.lean(options)
        return self._solved[width]

    def _estimated(self, mesh: Mesh, chosen: list[Option]) -> Draft:
        pp, dp, sp = (mesh.sizes.get(name, 1) for name in (PIPELINE_AXIS, DATA_AXIS, SEQUENCE_AXIS))
        seconds = self.work.total_seconds + sum(option.seconds for option in chosen)
        # Splitting the sequence seldom halves a call: each device still reads every weight.
        seconds *= math.ceil(self.rows / dp) / max(self.rows, 1) / math.sqrt(sp)
        if self.goal.objective == "throughput":
            seconds /= pp
        weights = self.tensor.total - sum(option.saved for option in chosen)
        return Draft(mesh, chosen, seconds, weights / pp)

    def plan(self, draft: Draft) -> Plan:
        """A draft as a plan without stages. The user's entries come last, and so win."""
        model, mesh = self.work.model, draft.mesh
        axis = Axis(self.tensor_axis, mesh.sizes.get(self.tensor_axis, 1))
        shardings = self.tensor.shardings(draft.chosen, axis)
        weights, comments = spelling.weight_entries(model, shardings)
        dimensions = {DATA_AXIS: (0, self.batch), SEQUENCE_AXIS: self.sequence}
        splits = {
            mesh.axis(name): dimension
            for name, dimension in dimensions.items()
            if mesh.sizes.get(name, 1) > 1
        }
        users = {value.name for value in self.fixed}
        entries = spelling.input_entries(model, splits)
        inputs = {name: spec for name, spec in entries.items() if name not in users}
        given = self.given or Plan(mesh)
        return Plan(
            mesh, inputs | weights | dict(given.shard), given.stages, comments, given.origin
        )
