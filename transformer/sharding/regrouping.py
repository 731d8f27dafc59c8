"""Layouts across reshapes and concatenations. Each answer is None where data would have to move."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from shardwright.sharding import sizes as sz
from shardwright.sharding.layout import (
    WHOLE,
    Factor,
    Layout,
    Part,
    StaticRange,
    layout_of,
    part_size,
    tabulated,
)
from shardwright.sharding.mesh import Place, places
from shardwright.sharding.sizes import Size


@lru_cache(maxsize=4096)
def multiply(layouts: tuple[Layout, ...], sizes: tuple[Size, ...]) -> Layout | None:
    """The layout of the dimension that flattens dimensions of these sizes."""
    if not any(layouts):
        return WHOLE
    parts: Sequence[Part] = [()]
    for layout, size in zip(layouts, sizes, strict=True):
        minor = layout.spelled(size)
        if len(minor) > 1 and any(f != Factor(1) for part in parts for f in part):
            return None
        parts = [major + part for major in parts for part in minor]
    return layout_of(parts)


@lru_cache(maxsize=4096)
def divide(layout: Layout, sizes: tuple[Size, ...]) -> tuple[Layout, ...] | None:
    """The inverse of `multiply`."""
    if not layout or len(sizes) == 1:
        return (layout,) * len(sizes)
    halves = [_split_off(part, sizes[-1]) for part in layout.parts]
    found = [pair for pair in halves if pair]
    minors = {layout_of([minor]) for _, minor in found}
    if len(found) < len(halves) or len(minors) > 1:
        return None
    majors = divide(layout_of(major for major, _ in found), sizes[:-1])
    return majors and (*majors, minors.pop())


def _split_off(part: Part, size: Size) -> tuple[Part, Part] | None:
    major, minor = list(part), list[Factor]()
    while size != 1:
        if not major:
            return None
        factor = major.pop()
        if (rest := sz.exact_quotient(size, factor.size)) is not None:
            size = rest
        elif pair := _split_factor(factor, size):
            major.append(pair[0])
            factor, size = pair[1], 1
        else:
            return None
        minor.insert(0, factor)
    return tuple(major), tuple(minor)


def _split_factor(factor: Factor, step: Size) -> tuple[Factor, Factor] | None:
    count = sz.exact_quotient(factor.size, step)
    if count is not None and not factor.axes:
        return Factor(count), Factor(step)
    if not (isinstance(count, int) and isinstance(step, int)):
        return None

    def major(place: Place) -> StaticRange:
        start, stop = factor.range(place)
        return start // step, -(-stop // step)

    def minor(place: Place) -> StaticRange:
        start, stop = factor.range(place)
        return start % step, (stop - 1) % step + 1

    for place in places(factor.axes):
        first, last = major(place)
        if last - first > 1 and minor(place) != (0, step):
            return None
    return tabulated(count, factor.axes, major), tabulated(step, factor.axes, minor)


def concatenate(layouts: Sequence[Layout], sizes: Sequence[Size]) -> Layout:
    """The layout of the dimension that joins dimensions of these sizes end to end."""
    pieces = zip(layouts, sizes, strict=True)
    return layout_of(part for layout, size in pieces for part in layout.spelled(size))


@lru_cache(maxsize=4096)
def cut(layout: Layout, sizes: tuple[Size, ...]) -> tuple[Layout, ...] | None:
    """The inverse of `concatenate`."""
    if not layout or len(sizes) == 1:
        return (layout,) * len(sizes)
    rest, pieces = list(layout.parts), []
    for size in sizes:
        taken = []
        while size != 0:
            if not rest:
                return None
            part = rest.pop(0)
            if not sz.at_most(part_size(part), size):
                if (pair := _cut_part(part, size)) is None:
                    return None
                part, rest = pair[0], [pair[1], *rest]
            taken.append(part)
            size -= part_size(part)
        pieces.append(layout_of(taken))
    return None if rest else tuple(pieces)


def _cut_part(part: Part, size: Size) -> tuple[Part, Part] | None:
    major, minor = part[0], part[1:]
    seam = sz.exact_quotient(size, part_size(minor))
    if seam is None or not sz.at_most(seam, major.size):
        return None
    if not major.axes:
        return (Factor(seam), *minor), (Factor(major.size - seam), *minor)
    if not (isinstance(seam, int) and isinstance(major.size, int)):
        return None

    def window(low: int, high: int) -> Part:
        def share(place: Place) -> StaticRange:
            start, stop = major.range(place)
            return max(start, low) - low, min(stop, high) - low

        return (tabulated(high - low, major.axes, share), *minor)

    return window(0, seam), window(seam, major.size)
