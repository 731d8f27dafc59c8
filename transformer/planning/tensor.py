"""Tensor parallelism: which directions to split over one axis, as an integer program."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

import highspy
import numpy as np
import onnx_ir as ir

from shardwright.graph.repeats import find_repeats
from shardwright.graph.values import dims, nbytes, ranked, stored
from shardwright.planning.directions import Direction
from shardwright.planning.factoring import Extent
from shardwright.planning.workload import Workload
from shardwright.sharding.coverage import covers
from shardwright.sharding.layout import WHOLE, Layout, even, layout_of, tabulated
from shardwright.sharding.mesh import Axis
from shardwright.sharding.regrouping import divide
from shardwright.sharding.sizes import Size, evaluate
from shardwright.sharding.tensor import Sharding

_NOT_WORTH_IT = 0.02
"""The part of the weights that may stay whole, if that is faster, when they are to be divided."""
_AS_GOOD = 0.9
"""An option that splits this part of what another does for each collective is as good as it."""
_UNEVEN_SHARES = 1.15
"""To spare collectives, uneven shares may leave a device this many times the least weights."""

Bundle = tuple[Direction, ...]
"""One direction; or one with fewer shares than devices, and another that divides each further."""


@dataclass(eq=False)
class Option:
    """Splitting a bundle in every layer that has it. The figures are for all of those together."""

    bundles: list[Bundle]
    seconds: float
    """What it adds to a call; negative if it gains more than its collectives cost."""
    saved: float
    """The bytes of weights that it takes off a device."""
    collectives: int
    saved_if_even: float


def is_matrix(value: ir.Value) -> bool:
    """Whether a value is a weight worth splitting. Biases and scales follow by propagation."""
    return stored(value) is not None and sum(size != 1 for size in dims(value) or ()) > 1


def _size(direction: Direction) -> int:
    return evaluate(direction.size, {})


class TensorSearch:
    """The directions of a model that hold weights, with those of repeated layers together."""

    def __init__(self, work: Workload, fixed: Collection[ir.Value] = ()) -> None:
        """Directions that touch a `fixed` value are the user's, and are left alone."""
        self.work = work
        self.total = sum(nbytes(weight) for weight in work.weights if is_matrix(weight))
        place: dict[ir.Node, Hashable] = {
            node: (number, position)
            for number, repeat in enumerate(find_repeats(work.model.graph))
            for layer in repeat.layers
            for position, node in enumerate(layer)
        }
        alike: dict[Hashable, list[Direction]] = {}
        for d in work.directions.all:
            useful = d.nodes and isinstance(d.size, int) and any(map(is_matrix, d.values))
            if (
                useful
                and not any(stored(v) is not None for v in d.gathered)
                and not any(v in fixed for v in d.values)
            ):
                # Two directions of one layer may differ only in the dimensions that they split.
                where = tuple(work.directions.places(weight, d) for weight in d.weights)
                key = d.size, frozenset(place.get(node, node) for node in d.nodes), where
                alike.setdefault(key, []).append(d)
        self.classes = list(alike.values())

    def options(self, axis: Axis) -> list[Option]:
        """What could be split over an axis."""
        series: list[list[Bundle]] = [[(d,) for d in members] for members in self.classes]
        for members in self.classes:
            if (size := _size(members[0])) < axis.size and axis.size % size == 0:
                for others in self.classes:
                    pairs = list(zip(members, others, strict=False))
                    if len(others) == len(members) and all(_nests(a, b, axis) for a, b in pairs):
                        series.append([*pairs])
        priced = (self._priced(bundles, axis) for bundles in series)
        return [option for option in priced if option is not None]

    def _priced(self, bundles: list[Bundle], axis: Axis) -> Option | None:
        work, bundle, count = self.work, bundles[0], len(bundles)
        split = _layouts(bundle, axis, [0.0] * axis.size)
        seconds = -self._gain(bundle, split, axis)
        major, link = bundle[0], work.hardware.transfer
        transfers = [("all_reduce", work.bytes(node.outputs[0])) for node in major.reduced]
        transfers += [("all_gather", work.bytes(value)) for value in major.gathered]
        transfers += [("all_reduce", 0)] * 2 * len(major.exchanged)
        seconds += sum(link(kind, size, axis.size) for kind, size in transfers)
        saved = saved_if_even = 0.0
        for weight in filter(is_matrix, major.weights):
            sharding = work.directions.sharding(weight, split)
            if sharding is None or not covers(sharding.dims):
                return None
            held = sorted(_held(weight, sharding, axis))
            # The larger shares go round the devices from layer to layer.
            mean = sum(held) / axis.size
            saved += nbytes(weight) - (mean + (held[-1] - mean) / count)
            saved_if_even += nbytes(weight) - mean
        return Option(
            bundles, seconds * count, saved * count, len(transfers) * count, saved_if_even * count
        )

    def _gain(self, bundle: Bundle, split: Mapping[Extent, Layout], axis: Axis) -> float:
        """The seconds of arithmetic that the device with the largest shares is spared."""
        work = self.work

        @cache
        def length(extent: Extent) -> Size:
            return (extent.layout(split) or WHOLE).length(extent.size, {axis.name: 0})

        def shape(value: ir.Value | None) -> tuple[int, ...]:
            if value is None or value not in bundle[0].values:
                return work.numbers(dims(value) or ())
            return work.numbers(tuple(length(e.root()) for e in work.directions.extents(value)))

        gain = 0.0
        for node in (node for node in bundle[0].nodes if node not in work.constant):
            operands, results = [*map(shape, node.inputs)], [*map(shape, node.outputs)]
            gain += work.seconds(node) - work.hardware.compute(node, operands, results)
        return gain

    def shardings(
        self, chosen: Sequence[Option], axis: Axis
    ) -> dict[ir.Value, tuple[Sharding, Option]]:
        """The weights' shardings, with uneven shares placed so that the devices come out level."""
        load, found = [0.0] * axis.size, {}
        for option in sorted(chosen, key=lambda option: -option.saved / len(option.bundles)):
            for bundle in option.bundles:
                split = _layouts(bundle, axis, load)
                for weight in filter(is_matrix, bundle[0].weights):
                    sharding = self.work.directions.sharding(weight, split)
                    if sharding is not None and covers(sharding.dims):
                        found[weight] = sharding, option
                        held = _held(weight, sharding, axis)
                        load = [a + b for a, b in zip(load, held, strict=True)]
        return found

    def lean(self, options: Sequence[Option]) -> list[Option]:
        """The fewest collectives that divide nearly all the weights that can be, then the fastest.

        That holds up at any size of call, where the fastest choice is so only at the planned one.
        """
        most = sum(option.saved for option in _solve(options, [-o.saved for o in options]) or ())
        scale = 2 * sum(abs(option.seconds) for option in options) or 1
        costs = [option.collectives + option.seconds / scale for option in options]
        saving = most - _NOT_WORTH_IT * self.total
        # Six heads on four devices beat even shares inside each head, which must sum the scores.
        credited = {replace(option, saved=option.saved_if_even): option for option in options}
        chosen = [credited[option] for option in _solve([*credited], costs, saving) or ()]
        if self.total - sum(o.saved for o in chosen) > _UNEVEN_SHARES * (self.total - most):
            chosen = _solve(options, costs, saving) or []
        return _with_equals(chosen, options)


def _with_equals(chosen: list[Option], options: Sequence[Option]) -> list[Option]:
    """The chosen options, and those that split about as much for each collective as one of them.

    Otherwise the weights that may stay whole would be a first or last layer, unlike the others.
    """

    def rate(option: Option) -> float:
        # Not `saved`, which marks a lone layer down for uneven shares that the others level out.
        weights = (w for major, *_ in option.bundles for w in major.weights if is_matrix(w))
        return sum(map(nbytes, weights)) / option.collectives

    rates = {option: rate(option) for option in options if option.collectives}
    enough = _AS_GOOD * min((rates[o] for o in chosen if o in rates), default=math.inf)
    for option in sorted(rates, key=lambda option: -option.saved):
        if rates[option] >= enough and option not in chosen and not conflicts([*chosen, option]):
            chosen = [*chosen, option]
    return [option for option in options if option in chosen]


def _nests(major: Direction, minor: Direction, axis: Axis) -> bool:
    inside = minor is not major and minor.nodes.keys() <= major.nodes.keys()
    free = minor.reduced.keys() == major.reduced.keys() and not (minor.gathered or minor.exchanged)
    return inside and free and _size(minor) % (axis.size // _size(major)) == 0


def _held(weight: ir.Value, sharding: Sharding, axis: Axis) -> list[float]:
    shape = ranked(weight)
    each = nbytes(weight) / max(math.prod(evaluate(size, {}) for size in shape), 1)
    shares = (sharding.local_shape(shape, {axis.name: at}) for at in range(axis.size))
    return [each * math.prod(evaluate(size, {}) for size in share) for share in shares]


def _layouts(bundle: Bundle, axis: Axis, load: Sequence[float]) -> Mapping[Extent, Layout]:
    """Even shares, with the larger ones on the devices that hold the least so far."""
    sizes = tuple(map(_size, bundle))
    if len(bundle) > 1:
        layouts = divide(even(math.prod(sizes), axis), sizes)
        assert layouts is not None
        return {direction.leaf: layout for direction, layout in zip(bundle, layouts, strict=True)}
    least, extra = divmod(sizes[0], axis.size)
    lightest = set(sorted(range(axis.size), key=load.__getitem__)[:extra])
    edges = np.cumsum([0, *(least + (at in lightest) for at in range(axis.size))]).tolist()
    factor = tabulated(
        sizes[0], [axis], lambda at: (edges[at[axis.name]], edges[at[axis.name] + 1])
    )
    return {bundle[0].leaf: layout_of([[factor]])}


def conflicts(options: Sequence[Option]) -> list[dict[int, int]]:
    """How often each option would use the axis at one node or value. Once in all is allowed."""
    users: dict[object, list[int]] = {}
    for index, option in enumerate(options):
        for major, *_ in option.bundles:
            for place in (*major.nodes, *major.values):
                users.setdefault(place, []).append(index)
    return [Counter(row) for row in dict.fromkeys(map(tuple, users.values())) if len(row) > 1]


def fastest(options: Sequence[Option], saving: float = 0) -> list[Option] | None:
    """The options that take least time and save at least that many bytes, if any do."""
    return _solve(options, [option.seconds for option in options], saving)


def _solve(
    options: Sequence[Option], costs: Sequence[float], saving: float = 0
) -> list[Option] | None:
    if not options:
        return [] if saving <= 0 else None
    solver, count = highspy.Highs(), len(options)
    solver.silent()
    solver.setOptionValue("mip_rel_gap", 1e-9)
    solver.setOptionValue("mip_abs_gap", 1e-9)
    every = np.arange(count, dtype=np.int32)
    solver.addVars(count, np.zeros(count), np.ones(count))
    solver.changeColsIntegrality(count, every, np.full(count, highspy.HighsVarType.kInteger))
    solver.changeColsCost(count, every, np.array(costs) * 1e3 / (np.abs(costs).max() or 1))
    for row in conflicts(options):
        solver.addRow(0, 1, len(row), np.array([*row], np.int32), np.array([*row.values()], float))
    if saving > 0:
        solver.addRow(1, np.inf, count, every, np.array([o.saved for o in options]) / saving)
    solver.run()
    if solver.getModelStatus() != highspy.HighsModelStatus.kOptimal:
        return None
    solution = zip(options, solver.getSolution().col_value, strict=True)
    return [option for option, taken in solution if taken > 0.5]
