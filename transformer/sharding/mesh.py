"""The mesh: devices on a grid with named axes."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Collection, Iterable, Mapping

from msgspec import Struct

from shardwright.errors import ShardwrightError, nearest

MOST_DEVICES = 4096
PIPELINE_AXIS = "pp"

Place = Mapping[str, int]
"""A device's coordinate on each axis."""


class Axis(Struct, frozen=True, order=True, cache_hash=True):
    """One axis of a mesh."""

    name: str
    size: int


def places(axes: Collection[Axis]) -> list[Place]:
    """Every combination of coordinates on these axes, the last axis changing fastest."""
    names = [axis.name for axis in axes]
    grid = itertools.product(*(range(axis.size) for axis in axes))
    return [dict(zip(names, point, strict=True)) for point in grid]


def position(axes: Iterable[Axis], place: Place) -> int:
    """The index of a place in `places(axes)`."""
    index = 0
    for axis in axes:
        index = index * axis.size + place[axis.name]
    return index


class Mesh(Struct, frozen=True):
    """Named axes. Devices are numbered with the last axis changing fastest."""

    axes: tuple[Axis, ...]

    @classmethod
    def of(cls, sizes: Mapping[str, int] | str) -> Mesh:
        """A mesh from `{"dp": 2, "tp": 2}` or `"dp=2,tp=2"`."""
        if isinstance(sizes, str):
            sizes = _parse(sizes)
        for name, size in sizes.items():
            if not isinstance(name, str) or not name.isidentifier() or name == "_":
                raise ShardwrightError(
                    f"{name!r} cannot name a mesh axis. Use letters and digits, such as 'tp'."
                )
            if type(size) is not int or size < 1:
                raise ShardwrightError(
                    f"mesh axis {name!r} has size {size!r}. Give a whole number, at least 1."
                )
        mesh = cls(tuple(Axis(name, size) for name, size in sizes.items()))
        if mesh.size > MOST_DEVICES:
            raise ShardwrightError(
                f"the mesh {mesh} has {mesh.size} devices. The limit is {MOST_DEVICES}."
            )
        return mesh

    @property
    def size(self) -> int:
        """The number of devices."""
        return math.prod(axis.size for axis in self.axes)

    @property
    def sizes(self) -> dict[str, int]:
        """The size of each axis, by name."""
        return {axis.name: axis.size for axis in self.axes}

    def axis(self, name: str) -> Axis:
        """The axis of that name."""
        if name not in self.sizes:
            raise ShardwrightError(f"the mesh has no axis {name!r}. {nearest(name, self.sizes)}")
        return Axis(name, self.sizes[name])

    def place(self, device: int) -> Place:
        """A device's coordinates."""
        place = {}
        for axis in reversed(self.axes):
            device, place[axis.name] = divmod(device, axis.size)
        return place

    def device(self, place: Place) -> int:
        """The device at these coordinates."""
        return position(self.axes, place)

    def group(self, device: int, axes: Collection[str]) -> tuple[int, ...]:
        """The devices, in order, that differ from this one on the named axes only."""
        place = self.place(device)
        varying = [axis for axis in self.axes if axis.name in axes]
        return tuple(self.device({**place, **other}) for other in places(varying))

    def __str__(self) -> str:
        return ",".join(f"{axis.name}={axis.size}" for axis in self.axes)


def _parse(text: str) -> dict[str, int]:
    entries = [re.fullmatch(r"\s*(\S+?)\s*=\s*([0-9]{1,18})\s*", e) for e in text.split(",")]
    sizes = {entry[1]: int(entry[2]) for entry in entries if entry}
    if len(sizes) != len(entries):
        raise ShardwrightError(
            f"{text!r} is not a mesh. Name each axis once, with its size, such as dp=2,tp=2."
        )
    return sizes
