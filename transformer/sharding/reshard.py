"""The steps that take a tensor from one sharding to another."""

from __future__ import annotations

import itertools
from functools import lru_cache
from typing import Literal

from msgspec import Struct

from shardwright.sharding.coverage import entangled, within
from shardwright.sharding.layout import Factor, Layout, StaticRange, layout_of, tabulated
from shardwright.sharding.mesh import Axis, Place, places
from shardwright.sharding.tensor import Sharding

CollectiveKind = Literal["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send"]


class Reshard(Struct, frozen=True):
    """A local slice, or a collective among the devices that differ on `axes` only."""

    kind: CollectiveKind | Literal["slice"]
    axes: frozenset[Axis]
    result: Sharding


def _inside(inner: tuple[Layout, ...], outer: tuple[Layout, ...]) -> bool:
    return all(within(a, b) for a, b in zip(inner, outer, strict=True))


@lru_cache(maxsize=4096)
def reshard(source: Sharding, target: Sharding) -> tuple[Reshard, ...]:
    """The cheapest steps from `source` to `target`, which is closed and fully reduced."""
    if source == target:
        return ()
    assert not target.unreduced, "a slice of the true value would be counted on every device"
    sliceable = _inside(target.dims, source.dims)
    if source.unreduced:
        if sliceable and target.axes & source.unreduced:
            return (Reshard("reduce_scatter", source.unreduced, target),)
        reduced = source.reduced()
        return (Reshard("all_reduce", source.unreduced, reduced), *reshard(reduced, target))
    if sliceable:
        return (Reshard("slice", frozenset(), target),)
    split = sorted(source.axes)
    subsets = (s for n in range(len(split)) for s in itertools.combinations(split, n + 1))
    for axes in map(frozenset, subsets):
        pooled = _pooled(source.dims, axes)
        if pooled is not None and _inside(target.dims, pooled):
            return (Reshard("all_to_all" if target.axes & axes else "all_gather", axes, target),)
    raise AssertionError("all of a sharding's axes together hold the whole tensor")


def _pooled(dims: tuple[Layout, ...], axes: frozenset[Axis]) -> tuple[Layout, ...] | None:
    """What the devices along `axes` hold between them, if layouts can say it."""
    pooled: dict[Factor, Factor] = {}
    for group in entangled(factor for layout in dims for factor in layout.factors):
        used = {axis for factor in group for axis in factor.axes}
        if used <= axes:
            pooled.update({factor: Factor(factor.size) for factor in group})
        elif used & axes:
            if len(group) > 1 or (union := _union(group[0], axes)) is None:
                return None
            pooled[group[0]] = union
    return tuple(layout_of([pooled.get(f, f) for f in part] for part in d.parts) for d in dims)


def _union(factor: Factor, axes: frozenset[Axis]) -> Factor | None:
    kept = tuple(axis for axis in factor.axes if axis not in axes)
    if not isinstance(factor.size, int):
        nested = not factor.shares and factor.axes[: len(kept)] == kept
        return Factor(factor.size, kept) if nested else None

    def ranges(place: Place) -> list[StaticRange]:
        held = {factor.range({**place, **other}) for other in places(axes)}
        return sorted(held - {(0, 0)}) or [(0, 0)]

    if any(a[1] != b[0] for place in places(kept) for a, b in itertools.pairwise(ranges(place))):
        return None
    return tabulated(factor.size, kept, lambda place: (ranges(place)[0][0], ranges(place)[-1][1]))
