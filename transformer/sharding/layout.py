"""How one dimension lies on the mesh: parts, each a product of factors, each with its shares.

A device holds its share of every part, one after the other; its share of a part is the row-major
product of its ranges of the factors. The constructors here keep layouts in a normal form, so
`(3:tp[2,1], 192)` and `(9:tp[6,3], 64)` are the same object.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from shardwright.sharding import sizes as sz
from shardwright.sharding.mesh import Axis, Place, places, position
from shardwright.sharding.sizes import Bindings, Size

Range = tuple[Size, Size]
StaticRange = tuple[int, int]


class Factor(Struct, frozen=True, cache_hash=True):
    """A factor of a dimension, with a range for each place on its axes.

    It is whole if it has no axes. A symbolic factor without `shares` is split evenly on each call.
    """

    size: Size
    axes: tuple[Axis, ...] = ()
    shares: tuple[Range, ...] = ()

    def share(self, place: Place) -> Range:
        """The range that a device holds."""
        if self.shares:
            return self.shares[position(self.axes, place)]
        start: Size = 0
        length = self.size
        for axis in self.axes:
            start += sz.share_start(length, axis.size, place[axis.name])
            length = sz.share_size(length, axis.size, place[axis.name])
        return start, start + length

    def length(self, place: Place) -> Size:
        """The length of the range that a device holds."""
        start, stop = self.share(place)
        return stop - start

    def owned(self, place: Place) -> Size:
        """0 if the device holds only a copy of another's row (see `share_start`), else 1."""
        owned: Size = 1
        length = self.size
        for axis in () if self.shares else self.axes:
            if index := place[axis.name]:
                owned *= sz.minimum(sz.maximum(length - index, 0), 1)
            length = sz.share_size(length, axis.size, index)
        return owned

    @property
    def static(self) -> bool:
        """Whether the size, and so every share, is a number."""
        return isinstance(self.size, int)

    def range(self, place: Place) -> StaticRange:
        """The share of a static factor."""
        start, stop = self.share(place)
        assert isinstance(start, int) and isinstance(stop, int)
        return start, stop


Part = tuple[Factor, ...]


class Layout(Struct, frozen=True, cache_hash=True):
    """A dimension's parts. A whole dimension has none, and is false."""

    parts: tuple[Part, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.parts)

    @property
    def factors(self) -> list[Factor]:
        """The factors of all parts."""
        return [factor for part in self.parts for factor in part]

    @property
    def axes(self) -> frozenset[Axis]:
        """The mesh axes that the dimension is split over."""
        return _axes(self)

    @property
    def size(self) -> Size:
        """The size of a split dimension."""
        return sz.total(map(part_size, self.parts))

    @property
    def contiguous(self) -> bool:
        """Whether every device holds one range."""
        return not self or (len(self.parts) == 1 and not any(f.axes for f in self.parts[0][1:]))

    def spelled(self, size: Size) -> tuple[Part, ...]:
        """The parts, with a whole dimension of that size as one whole factor."""
        return self.parts or ((Factor(size),),)

    def length(self, size: Size, place: Place) -> Size:
        """How much of a dimension of that size a device holds."""
        if not self:
            return size
        return sz.total(sz.product(f.length(place) for f in part) for part in self.parts)

    def offset(self, place: Place) -> Size:
        """Where a device's range of a contiguous layout starts."""
        if not self:
            return 0
        assert self.contiguous
        major, *minor = self.parts[0]
        return major.share(place)[0] * part_size(minor)

    def indices(self, size: int, place: Place) -> NDArray[np.int64]:
        """The positions in a static dimension that a device holds, in the order it holds them."""
        pieces, offset = [], 0
        for part in self.spelled(size):
            held = np.zeros(1, np.int64)
            for factor in part:
                step = sz.evaluate(factor.size, {})
                held = np.add.outer(held * step, np.arange(*factor.range(place))).ravel()
            pieces.append(held + offset)
            offset += sz.evaluate(part_size(part), {})
        return np.concatenate(pieces)

    def bind(self, bindings: Bindings) -> Layout:
        """The static layout that this one is on a call with those sizes."""

        def bound(factor: Factor) -> Factor:
            def share(place: Place) -> StaticRange:
                start, stop = factor.share(place)
                return sz.evaluate(start, bindings), sz.evaluate(stop, bindings)

            return tabulated(sz.evaluate(factor.size, bindings), factor.axes, share)

        return layout_of([bound(factor) for factor in part] for part in self.parts)


WHOLE = Layout()


@lru_cache(maxsize=4096)
def _axes(layout: Layout) -> frozenset[Axis]:
    return frozenset(axis for factor in layout.factors for axis in factor.axes)


def part_size(part: Iterable[Factor]) -> Size:
    """The product of the factors' sizes."""
    return sz.product(factor.size for factor in part)


def tabulated(size: int, axes: Iterable[Axis], share: Callable[[Place], StaticRange]) -> Factor:
    """The static factor with these shares, on just the axes that they depend on."""
    everywhere = sorted(set(axes))
    grid = places(everywhere)
    table = [(a, b) if a < b else (0, 0) for a, b in map(share, grid)]

    def at(place: Place) -> StaticRange:
        return table[position(everywhere, place)]

    uniform = len(set(table)) == 1
    if uniform and table[0] == (0, size):
        return Factor(size)
    used = [a for a in everywhere if uniform or any(at(p) != at({**p, a.name: 0}) for p in grid)]
    return Factor(size, tuple(used), tuple(at({**grid[0], **place}) for place in places(used)))


@lru_cache(maxsize=4096)
def even_factor(size: Size, axes: tuple[Axis, ...]) -> Factor:
    """A factor split evenly over the first axis, each share again over the next, and so on."""
    if not isinstance(size, int):
        return Factor(size, tuple(axis for axis in axes if axis.size > 1))

    def share(place: Place) -> StaticRange:
        start, stop = 0, size
        for axis in axes:
            low, high = sz.even_share(stop - start, axis.size, place[axis.name])
            start, stop = start + low, start + high
        return start, stop

    return tabulated(size, axes, share)


def even(size: Size, *axes: Axis) -> Layout:
    """A dimension split evenly over these axes, the major one first."""
    return layout_of([[even_factor(size, axes)]])


def layout_of(parts: Iterable[Sequence[Factor]]) -> Layout:
    """The normal form of these parts."""
    return _normal(tuple(tuple(part) for part in parts))


@lru_cache(maxsize=4096)
def _normal(parts: tuple[Part, ...]) -> Layout:
    kept = [_merged(part) for part in parts if part_size(part) != 0]
    if not any(factor.axes for part in kept for factor in part):
        return WHOLE
    joined = kept[:1]
    for part in kept[1:]:
        both = _end_to_end(joined[-1], part) or _repeated(joined[-1], part)
        joined[-1:] = [both] if both else [joined[-1], part]
    return Layout(tuple(joined))


def _merged(part: Part) -> Part:
    merged: list[Factor] = []
    for factor in part:
        if factor == Factor(1):
            continue
        while merged and (both := _nested(merged[-1], factor)):
            merged.pop()
            factor = both
        merged.append(factor)
    return tuple(merged) or (Factor(1),)


def _nested(major: Factor, minor: Factor) -> Factor | None:
    """One factor for two neighbours, if every device holds one range of their product."""
    if not major.axes and not minor.axes:
        return Factor(major.size * minor.size)
    if not (isinstance(major.size, int) and isinstance(minor.size, int) and major.axes):
        return None
    step = minor.size

    def share(place: Place) -> StaticRange:
        (a, b), (c, d) = major.range(place), minor.range(place)
        return (a * step + c, (b - 1) * step + d) if a < b and c < d else (0, 0)

    axes = {*major.axes, *minor.axes}
    for place in places(axes):
        if minor.length(place) not in (0, step) and major.length(place) not in (0, 1):
            return None
    return tabulated(major.size * step, axes, share)


def _repeated(first: Part, second: Part) -> Part | None:
    """One part for two neighbours that are each some copies of the same split factors."""
    (a, *left), (b, *right) = ((Factor(1), *p) if p[0].axes else p for p in (first, second))
    return (Factor(a.size + b.size), *left) if left == right else None


def _end_to_end(first: Part, second: Part) -> Part | None:
    """One part for two neighbours, if every device holds one range of their concatenation."""
    if len(first) > 1 or len(second) > 1:
        return None
    (left,), (right,) = first, second
    if not left.axes and not right.axes:
        return (Factor(left.size + right.size),)
    if not (isinstance(left.size, int) and isinstance(right.size, int)):
        return None
    seam, axes = left.size, {*left.axes, *right.axes}

    def share(place: Place) -> StaticRange:
        (a, b), (c, d) = left.range(place), right.range(place)
        return (a if a < b else seam + c), (seam + d if c < d else b)

    for place in places(axes):
        start, stop = share(place)
        if max(stop - start, 0) != left.length(place) + right.length(place):
            return None
    return (tabulated(seam + right.size, axes, share),)
