"""Choosing the mesh: every mix of pipeline, data, sequence and tensor parallelism, by its cost.

The most promising drafts are scheduled in full and cut into stages, and the best one wins.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import onnx_ir as ir

from shardwright.errors import Infeasible
from shardwright.formats.plans import Forecast, Plan
from shardwright.graph.nodes import graph_values
from shardwright.graph.values import REASON, final_sharding, nbytes, sharding_of, stage_of
from shardwright.planning import spelling
from shardwright.planning.drafting import DATA_AXIS, Draft, Drafter, Goal, tensor_axis_of
from shardwright.planning.pipeline import PROCESS_BYTES, Stager, Staging
from shardwright.planning.profiling import profile
from shardwright.planning.workload import Workload
from shardwright.sharding.mesh import MOST_DEVICES, PIPELINE_AXIS, Mesh

MIB = 2**20

_UNEVEN = 1.2
"""Without a budget a device may hold this many times an even share of the weights."""
_UNEVEN_STAGES = 1.17
"""The same for a scheduled plan, with a margin for what the estimate of its weights misses."""
_NEARLY_LEAST = 1.02
"""Where no plan is that even, a device may hold this many times the least that any gives it."""
_NO_GAIN = 0.95
"""A plan that leaves this part of the weights on one device has divided nothing."""
_PIPELINE_MARGIN = 1.05
"""A pipeline is full only while calls queue up, so for throughput it must win by this much."""
_NODES_TO_SCHEDULE = 20_000
"""Drafts are scheduled in full until this many nodes have been: two at least, eight at most."""


class OverBudget(Infeasible):
    """No plan fits in the memory that was given."""


@dataclass
class Candidate:
    """A draft, scheduled."""

    plan: Plan
    stager: Stager
    stages: int
    staging: Staging | None = None
    """None if no cuts keep it within the limits."""


class Search:
    """The plans for one workload. `given` holds the user's mesh and annotations, if any."""

    def __init__(self, work: Workload, goal: Goal, given: Plan | None) -> None:
        self.work, self.goal, self.given = work, goal, given
        fixed, self.stage_starts = _settled_by(given, work) if given else (set(), [])
        self.drafter = Drafter(work, goal, given, fixed)
        self._stagers: dict[tuple[object, ...], tuple[Plan, Stager]] = {}

    @cached_property
    def _all_weights(self) -> int:
        return sum(map(nbytes, self.work.weights))

    def best(self, devices: int | None, *, explain: bool) -> Plan:
        """The best plan for that many devices, or for the fewest that meet the budget."""
        if devices is None and self.given is None:
            return self._fewest()
        meshes = [self.given.mesh] if self.given else list(self.drafter.meshes(devices or 1))
        winner = self._outright(meshes)
        if winner is not None and not explain:
            return self.drafter.plan(winner)
        ranked = self._ranked([d for mesh in meshes for d in self.drafter.drafts(mesh)], winner)
        if (staging := ranked[0].staging) is None:
            raise self._refusal(ranked)
        meant_to_divide = self.goal.divides_weights and not self.given and meshes[0].size > 1
        if meant_to_divide and staging.weights >= _NO_GAIN * self._all_weights:
            raise _nothing_to_split()
        return self._finished(ranked, staging)

    def _fewest(self) -> Plan:
        """Try counts of devices from the least that could hold the weights."""
        if self.goal.room <= 0:  # Nothing fits, and any count serves to say what would.
            return self.best(8, explain=True)
        least = min(max(math.ceil(self.drafter.tensor.total / self.goal.room), 1), MOST_DEVICES)
        tries = 4 + min(least, 12)
        refusals: list[Infeasible] = []
        for devices in range(least, min(least + tries, MOST_DEVICES + 1)):
            try:
                return self.best(devices, explain=True)
            except Infeasible as refusal:
                refusals.append(refusal)
        raise next((r for r in reversed(refusals) if isinstance(r, OverBudget)), refusals[0])

    def _outright(self, meshes: Sequence[Mesh]) -> Draft | None:
        """The draft that needs no comparison with others, if there is one."""
        mesh, alone = meshes[0], len(meshes) == 1
        if not (self.goal.tensor_first or (alone and self.goal.memory is None)):
            return None
        if mesh.sizes.get(PIPELINE_AXIS, 1) > 1:
            return None
        draft = self.drafter.drafts(mesh)[0]
        if self.given or self.goal.strategy in ("data", "sequence") or mesh.size == 1:
            return draft
        even = draft.weights <= _UNEVEN * self.drafter.tensor.total / mesh.size
        return draft if draft.chosen and (even or alone) else None

    def _ranked(self, drafts: list[Draft], winner: Draft | None) -> list[Candidate]:
        """The scheduled candidates, best first. A `winner` leads, whatever the others cost."""
        count = min(max(_NODES_TO_SCHEDULE // max(len(self.work.rules), 1), 2), 8)
        leanest = sorted(drafts, key=lambda draft: (draft.weights, draft.seconds))
        limit = 2 * leanest[0].weights if self.goal.divides_weights else self.goal.room
        quickest = sorted((d for d in drafts if d.weights <= limit), key=lambda d: d.seconds)
        leading = [self._scheduled(winner)] if winner else []
        others = [self._scheduled(draft) for draft in quickest[:count]]
        if not self._stage(leading + others):
            others += [self._scheduled(draft) for draft in leanest[:count]]
            self._stage(leading + others)
        for candidate in leading:
            candidate.staging = self._staging(candidate)
        return leading + sorted(others, key=self._cost)

    def _scheduled(self, draft: Draft) -> Candidate:
        """Meshes that differ only in their number of stages share one schedule."""
        stages = draft.mesh.sizes.get(PIPELINE_AXIS, 1)
        flat = tuple(axis for axis in draft.mesh.axes if axis.name != PIPELINE_AXIS)
        key = flat, stages > 1, *draft.chosen
        if key not in self._stagers:
            plan = self.drafter.plan(draft)
            costs = profile(self.work, plan, self.drafter.tensor_axis)
            stager = Stager(self.work, costs, cutting=stages > 1, at=self.stage_starts)
            self._stagers[key] = plan, stager
        plan, stager = self._stagers[key]
        return Candidate(replace(plan, mesh=draft.mesh), stager, stages)

    def _stage(self, candidates: Sequence[Candidate]) -> bool:
        """Cut the candidates into stages, in place. True if any then meets the goal."""
        most_weights = math.inf
        if self.goal.divides_weights and candidates:
            least = min(c.stager.least(c.stager.weights, c.stages) for c in candidates)
            even_share = self._all_weights / candidates[0].plan.mesh.size
            most_weights = max(least * _NEARLY_LEAST, min(least, even_share) * _UNEVEN_STAGES)
        for candidate in candidates:
            candidate.staging = self._staging(candidate, most_weights)
        return any(candidate.staging for candidate in candidates)

    def _staging(self, candidate: Candidate, most_weights: float = math.inf) -> Staging | None:
        memory = self.goal.memory or math.inf
        if not self.stage_starts:
            return candidate.stager.balanced(candidate.stages, memory, most_weights)
        staging = candidate.stager.at(self.stage_starts)
        return staging if staging.memory <= memory else None

    def _cost(self, candidate: Candidate) -> float:
        if (staging := candidate.staging) is None:
            return math.inf
        if self.goal.objective == "latency":
            return staging.seconds
        # Devices of the data axis beyond the batch are there for calls with more rows.
        copies = candidate.plan.mesh.sizes.get(DATA_AXIS, 1)
        period = staging.period / max(copies / max(self.drafter.rows, 1), 1)
        return period * (_PIPELINE_MARGIN if candidate.stages > 1 else 1)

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

    def _finished(self, ranked: Sequence[Candidate], cuts: Staging) -> Plan:
        """The first candidate's plan with these cuts, and a forecast for each mesh."""
        forecasts: dict[Mesh, Forecast] = {}
        for candidate in ranked:
            staging = candidate.staging
            if staging is None and self.goal.memory is None:
                staging = self._staging(candidate)
            if staging is not None:
                forecasts.setdefault(candidate.plan.mesh, _forecast(candidate, staging))
        best, plan = ranked[0], ranked[0].plan
        if best.stages > 1 and not self.stage_starts:
            stages = best.stager.annotations(cuts.starts)
            plan = replace(plan, stages=spelling.stage_entries(self.work.model, stages))
        return replace(plan, forecasts=tuple(forecasts.values()), sizes=dict(self.work.sizes))


def _settled_by(given: Plan, work: Workload) -> tuple[set[ir.Value], list[int]]:
    """The values whose shardings the user's plan settles, and the node where each stage starts."""
    tensor_axis, fixed = tensor_axis_of(given), set()
    with work.trying(given):
        for value in graph_values(work.model.graph):
            annotated = sharding_of(value) is not None and REASON not in value.meta
            if annotated or any(axis.name == tensor_axis for axis in final_sharding(value).axes):
                fixed.add(value)
        if all(stage_of(node) is None for node in work.model.graph):
            return fixed, []
        stages = [stage_of(node) or 0 for node in work.rules]
    return fixed, sorted({0, *(stages.index(stage) for stage in set(stages) if stage > 0)})


def _forecast(candidate: Candidate, staging: Staging) -> Forecast:
    costs = candidate.stager.profile
    return Forecast(
        candidate.plan.mesh.sizes,
        round(staging.weights),
        round(staging.memory),
        int(costs.collectives.sum()) + staging.sends,
        round(costs.traffic.sum() + staging.sent),
        staging.seconds,
        1 / staging.period,
    )


def _nothing_to_split() -> Infeasible:
    return Infeasible(
        "nothing to split: no plan takes weights off a device, so splitting gains no memory. "
        "To divide the batch instead, use --strategy data; to choose yourself, --mesh and --shard."
    )
