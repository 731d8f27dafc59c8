"""Which devices hold what: whether layouts cover a tensor, and whether one lies inside another."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from functools import lru_cache

import numpy as np

from shardwright.sharding import sizes as sz
from shardwright.sharding.layout import Factor, Layout
from shardwright.sharding.mesh import Axis, Place, places
from shardwright.sharding.regrouping import divide
from shardwright.sharding.sizes import Size


def axes_of(layouts: Iterable[Layout]) -> frozenset[Axis]:
    """The mesh axes that any of the layouts is split over."""
    return frozenset[Axis]().union(*(layout.axes for layout in layouts if layout))


def entangled(factors: Iterable[Factor]) -> list[tuple[Factor, ...]]:
    """The split factors, in groups that have no mesh axis in common with each other.

    Two factors may use one axis if their shares are in step: 8 heads on 4 devices, reshaped to 2
    groups of 4, give each device one group and half of that group's heads.
    """
    groups: list[tuple[Factor, ...]] = []
    for factor in factors:
        if factor.axes:
            touching = [g for g in groups if any(set(f.axes) & set(factor.axes) for f in g)]
            groups = [group for group in groups if group not in touching]
            groups.append((*itertools.chain(*touching), factor))
    return groups


@lru_cache(maxsize=4096)
def _holders(group: tuple[Factor, ...]) -> tuple[int, int]:
    """The fewest and the most devices, along the group's axes, that hold any one element."""
    if not all(factor.static for factor in group):
        return (0, 0) if len(group) > 1 else (1, 2) if group[0].shares else (1, 1)
    grid = places({axis for factor in group for axis in factor.axes})
    boxes = [[factor.range(place) for factor in group] for place in grid]
    sizes = [sz.evaluate(factor.size, {}) for factor in group]
    if sum(math.prod(b - a for a, b in box) for box in boxes) < math.prod(sizes):
        return 0, 0
    edges = [
        {edge: i for i, edge in enumerate(sorted({0, size, *itertools.chain(*ranges)}))}
        for size, ranges in zip(sizes, zip(*boxes, strict=True), strict=True)
    ]
    counts = np.zeros([len(cells) - 1 for cells in edges], np.int32)
    for box in boxes:
        counts[tuple(slice(at[a], at[b]) for at, (a, b) in zip(edges, box, strict=True))] += 1
    return int(counts.min()), int(counts.max())


def _blocks(layouts: Iterable[Layout]) -> list[list[Factor]]:
    choices = itertools.product(*(layout.parts for layout in layouts if layout))
    return [list(itertools.chain(*parts)) for parts in choices]


@lru_cache(maxsize=4096)
def covers(layouts: tuple[Layout, ...]) -> bool:
    """Whether every element of a tensor with these dimensions is on some device."""
    return all(_holders(g)[0] > 0 for block in _blocks(layouts) for g in entangled(block))


@lru_cache(maxsize=4096)
def disjoint(layouts: tuple[Layout, ...]) -> bool:
    """Whether every element has one owner along the layouts' axes, so a sum counts it once."""
    axes = axes_of(layouts)
    # A device that holds a copied row gives up its whole partial result (see `Factor.owned`), so
    # all parts must have their copies on the same devices.
    symbolic = {
        frozenset(f for f in block if f.axes and not f.static) for block in _blocks(layouts)
    }
    return len(symbolic) == 1 and all(
        {axis for factor in block for axis in factor.axes} == axes
        and all(_holders(group) == (1, 1) for group in entangled(block))
        for block in _blocks(layouts)
    )


@lru_cache(maxsize=4096)
def has_empty_share(layout: Layout) -> bool:
    """Whether some device holds nothing of a split dimension, whatever the call."""
    return bool(layout) and any(layout.length(0, place) == 0 for place in places(layout.axes))


def _paired(inner: Layout, outer: Layout) -> list[tuple[Factor, Factor]] | None:
    """Each factor of `inner` beside the same factor of `outer`."""
    if len(inner.parts) != 1:
        return None
    sizes = tuple(factor.size for factor in inner.parts[0])
    pieces = divide(outer, sizes)
    if pieces is None or any(len(piece.factors) > 1 for piece in pieces):
        return None
    outers = [piece.spelled(size)[0][0] for piece, size in zip(pieces, sizes, strict=True)]
    return list(zip(inner.parts[0], outers, strict=True))


def _factor_within(inner: Factor, outer: Factor) -> bool:
    if inner == outer or not outer.axes:
        return True
    if not inner.static:
        evenly = not inner.shares and not outer.shares
        return evenly and inner.axes[: len(outer.axes)] == outer.axes
    ranges = ((inner.range(p), outer.range(p)) for p in places({*inner.axes, *outer.axes}))
    return all(a == b or (low <= a and b <= high) for (a, b), (low, high) in ranges)


@lru_cache(maxsize=4096)
def within(inner: Layout, outer: Layout) -> bool:
    """Whether each device can slice its share of `inner` out of its share of `outer`."""
    if not outer or inner == outer:
        return True
    pairs = _paired(inner, outer)
    return pairs is not None and all(_factor_within(*pair) for pair in pairs)


Window = tuple[Size, Size, Size]
"""Of one factor: how much a device has, and the start and stop of what it wants in that."""


def windows(inner: Layout, outer: Layout, size: Size, place: Place) -> list[list[Window]]:
    """For each part and factor, where `inner` lies in a device's share of `outer`."""
    if not outer:
        return [[(f.size, *f.share(place)) for f in part] for part in inner.spelled(size)]
    pairs = _paired(inner, outer)
    assert pairs is not None
    found = []
    for wanted, held in pairs:
        length = wanted.length(place)
        start = 0 if length == 0 else wanted.share(place)[0] - held.share(place)[0]
        found.append((held.length(place), start, start + length))
    return [found]
