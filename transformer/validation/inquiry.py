"""Looking inside both models once an output differs: is it only rounding, and if not, where?"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir

from shardwright.graph.names import module_path
from shardwright.validation import noise
from shardwright.validation.cases import Case
from shardwright.validation.comparing import (
    SINGLE,
    Tolerance,
    compare,
    distance,
    is_float,
    scale_of,
)
from shardwright.validation.excerpts import name_of
from shardwright.validation.linking import Link
from shardwright.validation.locating import contrast, is_retuned, origin, unpaired_before
from shardwright.validation.observing import (
    Observation,
    Scene,
    Sight,
    observe_model,
    seen_in,
    typed_like,
)
from shardwright.validation.pairing import Pairing, operands
from shardwright.validation.partitions import PartitionSubject
from shardwright.validation.precision import jumps, varying
from shardwright.validation.programs import Probe, Program
from shardwright.validation.results import Divergence, Drift, OutputResult
from shardwright.validation.sessions import Values
from shardwright.validation.subjects import Subject

_PERIODIC = ("Sin", "Cos", "Tan")


class Inquiry:
    """The insides of a reference that is on view, and of its candidate, on one case."""

    def __init__(
        self,
        reference: Program,
        candidate: Subject,
        link: Link,
        tolerance: Callable[[str], Tolerance],
        case: Case,
        near: float,
    ) -> None:
        self._reference, self._candidate, self._link = reference, candidate, link
        self._tolerance, self._near, self.case = tolerance, near, case
        self._expected = case.feeds | Probe(reference).salvage(case.feeds)[0]
        self.dtypes = dtypes_of(self._expected)
        self._actual: Values = {}
        self._probes: tuple[object, Probe, Probe, noise.Shaker] | None = None
        self._free: Observation | None = None
        self._distances: dict[str, float] = {}
        self.pairs = {name: name for name in self._expected}
        if (program := candidate.program) is not None:
            feeds = link.feeds(case.feeds)
            self._actual, failure = Probe(program).salvage(feeds)
            pairing = Pairing(reference, self._expected, program, self._actual, near)
            pairing.pair({ours: theirs for theirs, ours in (link.inputs | link.outputs).items()})
            self.pairs, self._distances = pairing.pairs, pairing.distances
            scene = Scene(lambda: program, feeds | self._actual, self.pairs)
            self._free = seen_in(scene, self._actual, self.pairs, self._expected, failure)

    @cached_property
    def _usable(self) -> set[str]:
        """The reference's values that have a counterpart in the candidate."""
        if isinstance(self._candidate, PartitionSubject):
            return self._candidate.names_on_view()
        return {self.pairs[ours] for ours in self._alike}

    @cached_property
    def _alike(self) -> set[str]:
        """The candidate's paired values that can be given the reference's in their place."""
        return {
            ours
            for ours, gap in self._distances.items()
            if gap < 1
            or (
                ours == self.pairs[ours]
                and _shape(self._actual[ours]) == _shape(self._expected[ours])
            )
        }

    @cached_property
    def anchors(self) -> set[str]:
        """The values in which a last bit can decide a whole step, or paired ones before them."""
        graph, live = self._reference.graph, varying(self._reference.graph)
        pending = [
            name
            for node in graph
            if jumps(node) or self._winds(node)
            for name in operands(node)
            if name in self.dtypes and is_float(self.dtypes[name])
        ]
        found, seen = set(), set()
        while pending:
            value = self._reference.values[pending.pop()]
            if value in seen or value not in live or (node := value.producer()) is None:
                continue
            seen.add(value)
            if value.name in self._usable:
                found.add(name_of(value))
            else:
                pending += operands(node)
        return found

    def _winds(self, node: ir.Node) -> bool:
        """Whether a node takes the sine of a phase so large that its last bits matter."""
        phases = operands(node) if node.op_type in _PERIODIC else ()
        return any(scale_of(self._expected[name]) > 100 for name in phases if name in self.dtypes)

    def _observe(self, case: Case, reference: Values, forced: Collection[str]) -> Observation:
        feeds, candidate = self._link.feeds(case.feeds), self._candidate
        if isinstance(candidate, PartitionSubject):
            return candidate.observe(feeds, reference, forced)
        if candidate.program is None:
            return Observation()
        pairs = {
            ours: theirs
            for ours, theirs in self.pairs.items()
            if theirs not in forced or ours in self._alike
        }
        return observe_model(candidate.program, feeds, pairs, reference, forced, self._actual)

    def anchor_everything(self) -> bool:
        """Make each node a piece of its own. False if that changes nothing."""
        floats = {name for name, dtype in self.dtypes.items() if is_float(dtype)}
        live = set(map(name_of, varying(self._reference.graph))) - self.case.feeds.keys()
        added = (self._usable & floats & live) - self.anchors
        self.anchors = self.anchors | added
        self.__dict__.pop("_view", None)
        return bool(added)

    def unexplained(
        self, case: Case, names: Collection[str], epsilon: float
    ) -> tuple[set[str], float]:
        """Those of the named outputs whose errors rounding does not explain, piece by piece.

        With them comes the largest error of a piece, as a fraction of its scale.
        """
        wanted = (*sorted(self.anchors), *names)
        if self._probes is None or self._probes[0] != (wanted, epsilon):
            edit = noise.Shaker(self.dtypes, epsilon)
            probes = Probe(self._reference, wanted), Probe(self._reference, wanted, edit=edit)
            self._probes = (wanted, epsilon), *probes, edit
        _, plain, shaken, shaker = self._probes
        steady = plain.salvage(case.feeds)[0]
        sights = self._observe(case, steady, self.anchors).sights
        unseen = set(names) - {sight.source for sight in sights}
        verdicts = [(sight, self._verdict(sight, steady)) for sight in sights]
        doubts = [sight for sight, verdict in verdicts if not verdict.passed]
        given = {name: steady[name] for name in self.anchors if name in steady}
        doubted = {sight.source: steady[sight.source] for sight in doubts}
        trials = noise.movements(lambda: shaken.run(shaker.feeds(case.feeds), given), doubted)
        while doubts and (moved := next(trials, None)) is not None:
            doubts = [
                s
                for s in doubts
                if not noise.explains(
                    moved[s.source], self._typed(s), s.expected, self._bound(s, steady)
                )
            ]
        if not doubts and epsilon <= SINGLE and self._retuned:
            doubts = [self._retuned]
        wrong = unseen | (self._downstream(sight.source for sight in doubts) & set(names))
        return wrong, max((verdict.relative_error for _, verdict in verdicts), default=0.0)

    @cached_property
    def _retuned(self) -> Sight | None:
        """A value that is only a little off, but because a setting changed: that is no rounding."""
        program = self._candidate.program
        for node in program.graph if program else ():
            name = name_of(node.outputs[0])
            theirs = (
                self._reference.values[self.pairs[name]].producer() if name in self.pairs else None
            )
            if theirs is not None and is_retuned(node, theirs):
                gap, sight = self._view[1].get(name, (0.0, None))
                if 0 < gap < 1e-3:
                    return sight
        return None

    def _bound(self, sight: Sight, whole: Values) -> Tolerance:
        """A share is held to the scale of the whole value."""
        tolerance = self._tolerance(sight.source)
        if not sight.selection or not is_float(sight.expected.dtype):
            return tolerance
        slack, _ = tolerance.bounds(sight.expected.dtype, scale_of(whole[sight.source]))
        return replace(tolerance, slack=slack)

    def _verdict(self, sight: Sight, whole: Values) -> OutputResult:
        return compare(sight.name, self._typed(sight), sight.expected, self._bound(sight, whole))

    def _typed(self, sight: Sight) -> Any:
        """The candidate's value. Inside the model it is free to use another width of float."""
        if sight.source in self._link.outputs:
            return self._link.converted(sight.actual, getattr(sight.expected, "dtype", None))
        sides = sight.actual, sight.expected
        rounded = all(isinstance(side, np.ndarray) and is_float(side.dtype) for side in sides)
        return typed_like(*sides) if rounded else sight.actual

    def _downstream(self, names: Iterable[str]) -> set[str]:
        reached = set(names)
        for node in self._reference.graph if reached else ():
            if not reached.isdisjoint(operands(node)):
                reached.update(map(name_of, node.outputs))
        return reached

    @cached_property
    def _view(self) -> tuple[Observation, dict[str, tuple[float, Sight]], set[str]]:
        """Every paired value with its distance, worst device first, and those that were forced."""
        forced = self.anchors
        free = self._free if not forced else None
        observation = free or self._observe(self.case, self._expected, forced)
        worst: dict[str, tuple[float, Sight]] = {}
        for sight in observation.sights:
            key = sight.name if self._candidate.program else sight.source
            gap = self._distances.get(key, 0) if free else distance(sight.actual, sight.expected)
            if key not in worst or gap > worst[key][0]:
                worst[key] = gap, sight
        return observation, worst, {key for key, (_, s) in worst.items() if s.source in forced}

    def profile(self) -> list[Drift]:
        """The distance of each paired value, in the reference's order."""
        gaps = {sight.source: gap for gap, sight in self._view[1].values()}
        made = (name for name in self._expected if name not in self.case.feeds)
        return [Drift(name, gaps[name]) for name in made if name in gaps]

    def locate(
        self, failed: Collection[str], epsilon: float
    ) -> tuple[Divergence, Sight | None] | None:
        """Where the difference in the `failed` outputs starts."""
        observation, worst, forced = self._view
        graph = (self._candidate.program or self._reference).graph
        roots = [
            key
            for key, (_, sight) in worst.items()
            if sight.source in failed or key in forced
            if not self._verdict(sight, self._expected).passed
        ]
        if observation.failure:
            roots += [name for name in operands(observation.failure[0]) if name in worst]
            roots += [
                n for m in unpaired_before(observation.failure[0], worst) for n in operands(m)
            ]
        distances = {key: gap for key, (gap, _) in worst.items()}
        if (key := origin(graph, distances, roots, forced, max(epsilon, SINGLE))) is not None:
            return self._describe(worst[key][1]), worst[key][1]
        if self._retuned and not observation.failure:
            return self._describe(self._retuned), self._retuned
        if observation.failure:
            node, reason, scene = observation.failure
            name, module = name_of(node.outputs[0]), module_path(node)
            detail = f"it fails: {reason}"
            return Divergence(
                name, node.name or None, node.op_type, module, scene.device, detail=detail
            ), None
        return None

    def _describe(self, sight: Sight) -> Divergence:
        theirs = self._reference.values[sight.source].producer()
        scene = sight.scene
        ours = scene.open().values[sight.name].producer() if scene.open else None
        result = compare(sight.name, self._typed(sight), sight.expected, Tolerance(atol=0))
        name, device, hint = sight.name, sight.scene.device, None
        if isinstance(self._candidate, PartitionSubject):
            if ours is None:  # What several devices made together is no one's alone.
                device, hint = None, "once the devices' parts are put together"
            elif theirs is not None and ours.op_type != theirs.op_type:
                hint = f"the device computes it with {ours.op_type}"
            if theirs is not None and (wrong := self._candidate.wrong_weight(theirs)):
                device, hint = wrong[0], f"its share of the weight {wrong[1]!r} differs"
            name, ours = sight.source, theirs
        elif ours is not None and theirs is not None:
            if sight.source in self._link.outputs and (start := self._unmatched_start(ours)):
                ours, name = start, name_of(start.outputs[0])
                hint = f"from here on nothing matches the reference; output {sight.source!r}"
            else:
                hint = contrast(ours, theirs, self.pairs)
        index = sight.whole_index(result.index)
        size = result.problem
        if result.max_abs_error and index is not None and result.scale is not None:
            size = f"off by {result.max_abs_error:.3g} at {list(index)} (scale {result.scale:.3g})"
        modules = (module_path(node) for node in (ours, theirs) if node is not None)
        return Divergence(
            name,
            ours.name or None if ours is not None else None,
            ours.op_type if ours is not None else None,
            next(filter(None, modules), None),
            device,
            sight.source,
            result.max_abs_error,
            result.scale,
            index,
            "; ".join(filter(None, (hint, size))),
        )

    def _unmatched_start(self, last: ir.Node) -> ir.Node | None:
        """The first node that works on data in a stretch before an output where nothing pairs."""
        assert self._candidate.program is not None
        graph = self._candidate.program.graph
        stretch, live = set(unpaired_before(last, self.pairs)) - {last}, varying(graph)
        return next((node for node in graph if node in stretch and node.outputs[0] in live), None)


def dtypes_of(values: Values) -> dict[str, np.dtype[Any]]:
    """The element types of those values that are tensors."""
    return {name: v.dtype for name, v in values.items() if isinstance(v, np.ndarray)}


def _shape(value: Any) -> tuple[int, ...] | None:
    return value.shape if isinstance(value, np.ndarray) else None
