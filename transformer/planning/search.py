"""Choosing the mesh: every mix of pipeline, data, sequence and tensor parallelism, by its cost.

Each mesh gets a quick estimate. The most promising are scheduled in full, and the best one wins.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import onnx_ir as ir

from shardwright.errors import Infeasible
from shardwright.formats.plans import Forecast, Plan
from shardwright.graph.nodes import all_values
from shardwright.graph.values import REASON, dims, final_sharding, nbytes, sharding_of, stage_of
from shardwright.planning import spelling
from shardwright.planning.pipeline import PROCESS_BYTES, Stager, Staging
from shardwright.planning.profiling import profile
from shardwright.planning.tensor import Option, TensorSearch, fastest
from shardwright.planning.workload import Workload, batch_size
from shardwright.sharding.mesh import MOST_DEVICES, PIPELINE_AXIS, Axis, Mesh
from shardwright.sharding.sizes import Size

STRATEGIES = {"pipeline": PIPELINE_AXIS, "data": "dp", "sequence": "sp", "tensor": "tp"}
OBJECTIVES = ("latency", "throughput")

MIB = 2**20

_WIDEST_TENSOR_AXIS = 64
_UNEVEN = 1.2
"""Without a budget a device may hold this many times the least weights that any plan gives it."""
_PIPELINE_MARGIN = 1.05
"""A pipeline is full only while calls queue up, so for throughput it must win by this much."""
_NODES_TO_SCHEDULE = 20_000
"""Meshes are scheduled in full until this many nodes have been, but at least two."""


class OverBudget(Infeasible):
    """No plan fits in the memory that was given."""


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


@dataclass
class Draft:
    """A mesh and its tensor-parallel choices, with the estimates by which it is ranked."""

    mesh: Mesh
    chosen: list[Option]
    seconds: float
    weights: float


@dataclass
class Candidate:
    """A draft, scheduled."""

    plan: Plan
    stager: Stager
    stages: int
    staging: Staging | None = None


class Search:
    """The plans for one workload. `given` holds the user's mesh and annotations, if any."""

    def __init__(self, work: Workload, goal: Goal, given: Plan | None) -> None:
        self.work, self.goal, self.given = work, goal, given
        self.batch = batch_size(work.model)
        names = [axis.name for axis in given.mesh.axes] if given else []
        self.tensor_axis = next(
            (n for n in reversed(names) if n not in ("dp", "sp", PIPELINE_AXIS)), "tp"
        )
        self.fixed: set[ir.Value] = set()
        self.stage_starts: list[int] = []
        if given is not None:
            self._respect(given)
        self._options: dict[int, list[Option]] = {}
        self._leanest: dict[int, list[Option]] = {}
        self._stagers: dict[tuple[object, ...], tuple[Plan, Stager]] = {}

    def _respect(self, given: Plan) -> None:
        with self.work.trying(given):
            for value in (v for graph in self.work.model.graphs() for v in all_values(graph)):
                uses = {axis.name for axis in final_sharding(value).axes}
                if self.tensor_axis in uses or (sharding_of(value) and REASON not in value.meta):
                    self.fixed.add(value)
            stages = [stage_of(node) or 0 for node in self.work.rules]
            if any(stage_of(node) is not None for node in self.work.model.graph):
                self.stage_starts = sorted({0, *(stages.index(s) for s in stages if s > 0)})

    @cached_property
    def tensor(self) -> TensorSearch:
        """The search over the tensor axis."""
        return TensorSearch(self.work, self.fixed)

    @cached_property
    def sequence(self) -> tuple[int, Size]:
        """The index and size of the first input's longest dimension after the batch."""
        shape = next(
            (shape for value in self.work.model.graph.inputs if (shape := dims(value))), ()
        )
        lengths = [
            (isinstance(size, int), -n)
            for size, n in zip(shape, self.work.numbers(shape), strict=True)
        ]
        index = min(range(1, len(shape)), key=lengths.__getitem__, default=0)
        return index, shape[index] if index else 1

    def best(self, devices: int | None, *, explain: bool) -> Plan:
        """The best plan for that many devices, or for the fewest that meet the budget."""
        if devices is None and self.given is None:
            return self._fewest()
        meshes = [self.given.mesh] if self.given else list(self._meshes(devices or 1))
        first = None
        if self.goal.tensor_first or (len(meshes) == 1 and self.goal.memory is None):
            first = self._outright(meshes)
            if first is not None and not explain:
                return self._spelled(first)
        ranked = self._ranked([d for mesh in meshes for d in self._drafts(mesh)], first)
        if ranked[0].staging is None:
            raise self._refusal(ranked)
        self._check_gain(ranked[0])
        return self._finished(ranked)

    def _outright(self, meshes: Sequence[Mesh]) -> Draft | None:
        """The draft that needs no comparison with others, if there is one."""
        mesh = meshes[0]
        if mesh.sizes.get(PIPELINE_AXIS, 1) > 1:
            return None
        draft = self._drafts(mesh)[0]
        if self.given or self.goal.strategy in ("data", "sequence") or mesh.size == 1:
            return draft
        even = draft.weights <= _UNEVEN * self.tensor.total / mesh.size
        return draft if draft.chosen and (even or len(meshes) == 1) else None

    def _meshes(self, devices: int) -> Iterator[Mesh]:
        """Tensor parallelism alone comes first."""
        batch, length = self.work.numbers((self.batch, self.sequence[1]))
        if self.goal.strategy:
            if {"data": self.batch, "sequence": self.sequence[1]}.get(
                self.goal.strategy
            ) == 1 and devices > 1:
                raise Infeasible(
                    f"nothing to split: the first input has no {self.goal.strategy} dimension "
                    "larger than 1. `shardwright batch` gives a model a symbolic batch."
                )
            yield Mesh.of({STRATEGIES[self.goal.strategy]: devices})
            return
        divisors = [n for n in range(1, devices + 1) if devices % n == 0]
        for pp, dp, sp in itertools.product(divisors, repeat=3):
            tp, rest = divmod(devices, pp * dp * sp)
            # Copies of the model serve more calls, but only a larger batch makes one call faster.
            too_many = dp > 1 and (
                self.batch == 1
                or (dp > batch and self.goal.objective == "latency" and self.goal.memory is None)
            )
            if (
                not rest
                and not too_many
                and sp <= max(length // 16, 1)
                and (tp <= _WIDEST_TENSOR_AXIS or tp == devices)
            ):
                sizes = dict(zip(STRATEGIES.values(), (pp, dp, sp, tp), strict=True))
                yield Mesh.of({name: n for name, n in sizes.items() if n > 1} or {"tp": 1})

    def _drafts(self, mesh: Mesh) -> list[Draft]:
        """The draft that divides the weights most, and a faster one if the budget allows it."""
        pp, dp, sp, tp = (
            mesh.sizes.get(n, 1) for n in (PIPELINE_AXIS, "dp", "sp", self.tensor_axis)
        )
        if tp not in self._options:
            self._options[tp] = self.tensor.options(Axis(self.tensor_axis, tp)) if tp > 1 else []
        options, total = self._options[tp], self.tensor.total
        choices = [self._lean(tp)]
        if not self.goal.divides_weights:
            room = (
                math.inf
                if self.goal.memory is None
                else 0.8 * (self.goal.memory - PROCESS_BYTES) * pp
            )
            quick = fastest(options, saving=total - room)
            choices += [quick] if quick and quick != choices[0] else []
        (batch,) = self.work.numbers((self.batch,))
        drafts = []
        for chosen in choices:
            seconds = self.work.total_seconds + sum(option.seconds for option in chosen)
            # Splitting the sequence seldom halves a call: each device still reads every weight.
            seconds *= math.ceil(batch / dp) / max(batch, 1) / sp**0.5
            seconds /= pp if self.goal.objective == "throughput" else 1
            drafts.append(Draft(mesh, chosen, seconds, (total - sum(o.saved for o in chosen)) / pp))
        return drafts

    def _lean(self, tp: int) -> list[Option]:
        if tp not in self._leanest:
            self._leanest[tp] = self.tensor.lean(self._options[tp])
        return self._leanest[tp]

    def _spelled(self, draft: Draft) -> Plan:
        """A draft as a plan without stages. The user's entries come last, and so win."""
        model, sizes = self.work.model, draft.mesh.sizes
        axis = Axis(self.tensor_axis, sizes.get(self.tensor_axis, 1))
        shard, comments = spelling.weight_entries(model, self.tensor.shardings(draft.chosen, axis))
        dimensions = {"dp": (0, self.batch), "sp": self.sequence}
        splits = {
            draft.mesh.axis(n): where for n, where in dimensions.items() if sizes.get(n, 1) > 1
        }
        own = {value.name for value in self.fixed}
        inputs = {
            name: spec
            for name, spec in spelling.input_entries(model, splits).items()
            if name not in own
        }
        given = self.given or Plan(draft.mesh)
        return Plan(
            draft.mesh, {**inputs, **shard, **given.shard}, given.stages, comments, given.origin
        )

    def _scheduled(self, draft: Draft) -> Candidate:
        stages = draft.mesh.sizes.get(PIPELINE_AXIS, 1)
        flat = Mesh(tuple(axis for axis in draft.mesh.axes if axis.name != PIPELINE_AXIS))
        key = flat, stages > 1, *draft.chosen
        if key not in self._stagers:
            plan = self._spelled(draft)
            costs = profile(self.work, plan, self.tensor_axis)
            self._stagers[key] = (
                plan,
                Stager(self.work, costs, cutting=stages > 1, at=self.stage_starts),
            )
        plan, stager = self._stagers[key]
        return Candidate(replace(plan, mesh=draft.mesh), stager, stages)

    def _ranked(self, drafts: list[Draft], first: Draft | None) -> list[Candidate]:
        """The scheduled candidates, best first. Those that miss the budget have no staging."""
        most = min(max(_NODES_TO_SCHEDULE // max(len(self.work.rules), 1), 2), 8)
        leanest = sorted(drafts, key=lambda draft: (draft.weights, draft.seconds))
        limit = math.inf if self.goal.memory is None else self.goal.memory - PROCESS_BYTES
        if self.goal.divides_weights:
            limit = leanest[0].weights * 2
        hopeful = sorted((d for d in drafts if d.weights <= limit), key=lambda draft: draft.seconds)
        candidates = [self._scheduled(d) for d in ([first] if first else []) + hopeful[:most]]
        if not self._stage(candidates):
            candidates += [self._scheduled(draft) for draft in leanest[:most]]
            self._stage(candidates)
        if first is not None:
            candidates[0].staging = self._staging(candidates[0], math.inf)
        return [*candidates[: bool(first)], *sorted(candidates[bool(first) :], key=self._cost)]

    def _stage(self, candidates: Sequence[Candidate]) -> bool:
        weights = math.inf
        if self.goal.divides_weights and candidates:
            least = min(c.stager.least(c.stager.weights, c.stages) for c in candidates)
            total = sum(map(nbytes, self.work.weights))
            weights = max(
                least * 1.02, min(least, total / candidates[0].plan.mesh.size) * (_UNEVEN - 0.03)
            )
        for candidate in candidates:
            candidate.staging = self._staging(candidate, weights)
        return any(candidate.staging for candidate in candidates)

    def _staging(self, candidate: Candidate, weights: float) -> Staging | None:
        memory = self.goal.memory or math.inf
        if not self.stage_starts:
            return candidate.stager.balanced(candidate.stages, memory, weights)
        staging = candidate.stager.at(self.stage_starts)
        return staging if staging.memory <= memory else None

    def _cost(self, candidate: Candidate) -> float:
        if (staging := candidate.staging) is None:
            return math.inf
        if self.goal.objective == "latency":
            return staging.seconds
        (batch,) = self.work.numbers((self.batch,))
        # Devices of the data axis beyond the batch are there for calls with more rows.
        period = staging.period / max(candidate.plan.mesh.sizes.get("dp", 1) / max(batch, 1), 1)
        return period * (_PIPELINE_MARGIN if candidate.stages > 1 else 1)

    def _check_gain(self, best: Candidate) -> None:
        assert best.staging is not None
        total = sum(map(nbytes, self.work.weights))
        if (
            self.goal.divides_weights
            and not self.given
            and best.plan.mesh.size > 1
            and best.staging.weights >= 0.95 * total
        ):
            raise _nothing_to_split()

    def _refusal(self, candidates: Sequence[Candidate]) -> Infeasible:
        needs = [(c.stager.least(c.stager.memory, c.stages), c) for c in candidates]
        least, best = min(needs, key=lambda need: need[0])
        if self.goal.memory is None or least == math.inf:
            return _nothing_to_split()
        largest = max(best.stager.profile.held, key=lambda held: held.bytes.max())
        budget, share, mesh = self.goal.memory / MIB, largest.bytes.max() / MIB, best.plan.mesh
        return OverBudget(
            f"no plan for {mesh.size} devices fits in {budget:,.1f} MiB. The smallest budget that "
            f"would do is {math.ceil(least / MIB)}MiB, on the mesh {mesh}.\n"
            f"The largest tensor in the way is {largest.name!r}, with {share:,.1f} MiB on one "
            f"device; a process takes {PROCESS_BYTES / MIB:.0f} MiB by itself.\n"
            "Raise --memory or --devices, or lower --dim."
        )

    def _fewest(self) -> Plan:
        assert self.goal.memory is not None
        room = self.goal.memory - PROCESS_BYTES
        start = math.ceil(self.tensor.total / room) if room > 0 else 8
        start = min(max(start, 1), MOST_DEVICES)
        refusal = None
        for devices in (
            range(start, min(start + 4 + min(start, 12), MOST_DEVICES + 1)) if room > 0 else [start]
        ):
            try:
                return self.best(devices, explain=True)
            except Infeasible as error:
                refusal = error if refusal is None or isinstance(error, OverBudget) else refusal
        assert refusal is not None
        raise refusal

    def _finished(self, ranked: Sequence[Candidate]) -> Plan:
        forecasts: dict[Mesh, Forecast] = {}
        for candidate in ranked:
            staging, costs = candidate.staging, candidate.stager.profile
            if staging is None and self.goal.memory is None:
                staging = self._staging(candidate, math.inf)
            if staging is not None:
                forecast = Forecast(
                    candidate.plan.mesh.sizes,
                    round(staging.weights),
                    round(staging.memory),
                    int(costs.collectives.sum()) + staging.sends,
                    round(costs.traffic.sum() + staging.sent),
                    staging.seconds,
                    1 / staging.period,
                )
                forecasts.setdefault(candidate.plan.mesh, forecast)
        best, plan = ranked[0], ranked[0].plan
        assert best.staging is not None
        if best.stages > 1 and not self.stage_starts:
            stages = best.stager.annotations(best.staging.starts)
            plan = replace(plan, stages=spelling.stage_entries(self.work.model, stages))
        return replace(plan, forecasts=tuple(forecasts.values()), sizes=dict(self.work.sizes))


def _nothing_to_split() -> Infeasible:
    return Infeasible(
        "nothing to split: no plan takes weights off a device, so splitting gains no memory. "
        "To divide the batch instead, use --strategy data; to choose yourself, --mesh and --shard."
    )
