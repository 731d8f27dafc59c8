"""Dimensions of which each range of the result reads a range of the operand.

The operand's shares then overlap, and the reshard that makes them is the halo exchange.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Mapping

import onnx_ir as ir

from shardwright.ops.factors import Derived
from shardwright.ops.local import Local
from shardwright.sharding import sizes as sz
from shardwright.sharding.coverage import covers
from shardwright.sharding.layout import (
    Factor,
    Layout,
    Range,
    StaticRange,
    even,
    layout_of,
    tabulated,
)
from shardwright.sharding.mesh import Place, places
from shardwright.sharding.sizes import Size
from shardwright.sharding.spec import even_axes


class Halo(Derived, frozen=True):
    """An operand's dimension of `size`, read by a factor of size `count`."""

    size: Size
    count: Size

    def reads(self, start: Size, stop: Size) -> Range:
        """The rows that a range of results needs. Neither end falls as the range moves on.

        It may stick out of the dimension, but has at least one row inside.
        """
        raise NotImplementedError

    def held(self, start: Size, stop: Size) -> Range:
        """What a device holds for a range of results. Rows that nobody reads need a home too."""
        low, high = self.reads(start, stop)
        high = sz.maximum(high, self.reads(stop, stop + 1)[0])
        return (
            sz.minimum(sz.maximum(low, 0), self.size * start),
            sz.maximum(sz.minimum(high, self.size), self.size * (stop - self.count + 1)),
        )

    def from_factor(self, layout: Layout) -> Layout | None:
        major = layout.parts[0][0]
        if not layout.contiguous or not sz.is_known(self.size):
            return None

        def share(place: Place) -> Range:
            start, length = layout.offset(place), layout.length(self.count, place)
            return (0, 0) if length == 0 else self.held(start, start + length)

        if isinstance(self.size, int) and isinstance(self.count, int):
            return layout_of([[tabulated(self.size, major.axes, lambda at: _numbers(share(at)))]])
        # Symbolic halos of halos would double in length with each layer.
        if major.shares or isinstance(self.size, int):
            return None
        return layout_of([[Factor(self.size, major.axes, tuple(map(share, places(major.axes))))]])

    def to_factor(self, layout: Layout) -> Layout | None:
        major, size, count = layout.parts[0][0], self.size, self.count
        if not layout.contiguous or not sz.is_known(count):
            return None
        if not (isinstance(size, int) and isinstance(count, int)):
            return even(count, *major.axes)

        def at_hand(place: Place) -> StaticRange:
            start, stop = major.range(place)
            rows = range(count if start < stop else 0)
            return (
                bisect_left(rows, start, key=lambda i: max(_numbers(self.reads(i, i + 1))[0], 0)),
                bisect_right(
                    rows, stop, key=lambda i: min(_numbers(self.reads(i, i + 1))[1], size)
                ),
            )

        def in_proportion(place: Place) -> StaticRange:
            start, stop = major.range(place)
            return -(-start * count // size), -(-stop * count // size)

        free = layout_of([[tabulated(count, major.axes, at_hand)]])
        if free and covers((free,)):
            return free
        if axes := even_axes(major):
            return even(count, *axes)
        return layout_of([[tabulated(count, major.axes, in_proportion)]])


class Windows(Halo, frozen=True):
    """The input of a sliding window."""

    reach: int
    stride: int
    before: Size

    def reads(self, start: Size, stop: Size) -> Range:
        last = (stop - 1) * self.stride
        return start * self.stride - self.before, last - self.before + self.reach


def _numbers(ends: Range) -> StaticRange:
    return sz.evaluate(ends[0], {}), sz.evaluate(ends[1], {})


def halo_ranges(local: Local) -> dict[int, tuple[Range, Range]]:
    """For each split halo of the first operand: the results that a device makes, and its rows."""
    found = {}
    for index, entry in enumerate(local.rule.operands[0]):
        if isinstance(entry, Halo) and local.layout(entry.label):
            start = local.offset(entry.label)
            made = start, start + local.length(entry.label)
            found[index] = made, entry.held(*made)
    return found


def cropped(local: Local, value: ir.Value, ranges: Mapping[int, Range]) -> ir.Value:
    """A value with some of its dimensions cut to these ranges."""
    if not ranges:
        return value
    starts, stops = map(local.device.sizes, zip(*ranges.values(), strict=True))
    return local.op.Slice(value, starts, stops, list(ranges))
