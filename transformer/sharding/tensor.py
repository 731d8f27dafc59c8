"""A tensor's sharding: a layout for each dimension, and the axes over which it is unreduced."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Literal

from msgspec import Struct

from shardwright.sharding.coverage import axes_of
from shardwright.sharding.layout import WHOLE, Layout
from shardwright.sharding.mesh import Axis, Place
from shardwright.sharding.sizes import Bindings, Size

Combiner = Literal["sum", "max", "min", "product"]


class Sharding(Struct, frozen=True, cache_hash=True):
    """How a tensor lies on the mesh. It is repeated along every axis that is not named.

    Propagation may split the `open` dimensions further. The true value is the combination of what
    the devices along the `unreduced` axes hold.
    """

    dims: tuple[Layout, ...] = ()
    open: frozenset[int] = frozenset()
    unreduced: frozenset[Axis] = frozenset()
    combiner: Combiner = "sum"

    @staticmethod
    @cache
    def whole(rank: int) -> Sharding:
        """Every device holds all of it."""
        return Sharding((WHOLE,) * rank)

    @staticmethod
    @cache
    def undecided(rank: int) -> Sharding:
        """Every dimension is left to propagation."""
        return Sharding((WHOLE,) * rank, frozenset(range(rank)))

    @property
    def axes(self) -> frozenset[Axis]:
        """The axes that some dimension is split over."""
        return axes_of(self.dims)

    @property
    def is_whole(self) -> bool:
        """Whether every device holds the true value, all of it."""
        return not self.unreduced and not any(self.dims)

    def closed(self) -> Sharding:
        """The same, with no dimension open."""
        return Sharding(self.dims, frozenset(), self.unreduced, self.combiner)

    def reduced(self) -> Sharding:
        """The closed sharding that the value has after an all-reduce."""
        return Sharding(self.dims)

    def local_shape(self, shape: Sequence[Size], place: Place) -> tuple[Size, ...]:
        """The shape of a device's share."""
        return tuple(d.length(size, place) for d, size in zip(self.dims, shape, strict=True))

    def bind(self, bindings: Bindings) -> Sharding:
        """The static sharding that this one is on a call with those sizes."""
        dims = tuple(layout.bind(bindings) for layout in self.dims)
        return Sharding(dims, self.open, self.unreduced, self.combiner)
