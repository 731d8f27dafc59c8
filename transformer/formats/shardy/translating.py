"""Between Shardy's lists of axes and our layouts.

A sub-axis, or an axis of a second mesh, becomes explicit shares on the axes of the one mesh.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

from shardwright.errors import ShardwrightError
from shardwright.formats.shardy.notation import AxisRef, Dimension, Grid, Notation
from shardwright.graph.names import Names
from shardwright.sharding import sizes as sz
from shardwright.sharding.layout import (
    WHOLE,
    Factor,
    Layout,
    StaticRange,
    even,
    layout_of,
    tabulated,
)
from shardwright.sharding.mesh import PIPELINE_AXIS, Axis, Mesh, Place
from shardwright.sharding.sizes import Size
from shardwright.sharding.spec import even_axes
from shardwright.sharding.tensor import Sharding

MAIN_GRID = "shardy.main_grid"
"""In a main graph's `meta`: the mesh of the file that ours was made from."""


class Translator:
    """Translates for one of Shardy's meshes, the main one, which `mesh` stands for."""

    def __init__(self, main: Grid) -> None:
        self.main = main
        self.mesh = _our_mesh(main)
        self._ours = {name: a for (name, _), a in zip(main.axes, self.mesh.axes, strict=True)}
        self._theirs = {axis: name for name, axis in self._ours.items()}
        self.sharding = lru_cache(maxsize=None)(self._sharding)
        self.notation = lru_cache(maxsize=None)(self._notation)

    def _sharding(self, said: Notation, grid: Grid, sizes: tuple[Size, ...]) -> Sharding:
        """Our sharding for one of Shardy's, which is on `grid`."""
        if grid.axes and grid.size != self.mesh.size:
            raise ShardwrightError(
                f"one mesh has {grid.size} devices, and another has {self.mesh.size}."
            )
        layouts, opened = [], set()
        for index, (dim, size) in enumerate(zip(said.dims, sizes, strict=True)):
            layout = self._layout(dim.axes, grid, size)
            layouts.append(layout or WHOLE)
            if dim.is_open or layout is None:
                opened.add(index)
        unreduced = self.whole_axes(said.unreduced, grid)
        return Sharding(tuple(layouts), frozenset(opened), unreduced)

    def whole_axes(self, refs: Iterable[AxisRef], grid: Grid) -> frozenset[Axis]:
        """Those of the references that name all of one of our axes."""
        named = [self._ours[ref.name] for ref in refs if ref.size is None and grid == self.main]
        return frozenset(axis for axis in named if axis.size > 1)

    def _layout(self, refs: Sequence[AxisRef], grid: Grid, size: Size) -> Layout | None:
        """None for a symbolic size that would need explicit shares."""
        if not refs or size == 0:
            return WHOLE
        if grid == self.main and all(ref.size is None for ref in refs):
            return even(size, *(self._ours[ref.name] for ref in refs))
        if not isinstance(size, int):
            return None
        positions = {device: at for at, device in enumerate(grid.device_ids)}

        def share(place: Place) -> StaticRange:
            device = self.mesh.device(place)
            device = self.main.device_ids[device] if self.main.device_ids else device
            start, stop = 0, size
            for ref in refs:
                count, index = _coordinate(ref, grid, positions.get(device, device))
                low, high = sz.even_share(stop - start, count, index)
                start, stop = start + low, start + high
            return start, stop

        return layout_of([[tabulated(size, self.mesh.axes, share)]])

    def _notation(
        self,
        symbol: str | Grid,
        sharding: Sharding,
        priorities: tuple[int, ...] = (),
        replicated: frozenset[Axis] = frozenset(),
    ) -> tuple[Notation, bool]:
        """Shardy's words for a sharding, and whether they say all of it. The rest is left open."""
        dims, used = [], list[AxisRef]()
        is_exact = sharding.combiner == "sum" or not sharding.unreduced
        for index, layout in enumerate(sharding.dims):
            refs = self._refs(layout)
            if refs is None or not _fit_together([*used, *refs]):
                dims.append(Dimension(is_open=True))
                is_exact = False
            else:
                used += refs
                priority = priorities[index] if index < len(priorities) else 0
                dims.append(Dimension(refs, index in sharding.open, priority))
        unreduced = sharding.unreduced if sharding.combiner == "sum" else frozenset()
        kept = replicated - sharding.axes - unreduced if sharding.open else frozenset()
        return Notation(symbol, tuple(dims), self._listed(kept), self._listed(unreduced)), is_exact

    def _listed(self, axes: frozenset[Axis]) -> tuple[AxisRef, ...]:
        return tuple(AxisRef(self._theirs[axis]) for axis in self.mesh.axes if axis in axes)

    def _refs(self, layout: Layout) -> tuple[AxisRef, ...] | None:
        if not layout:
            return ()
        factor, *others = layout.factors
        if not others and (axes := even_axes(factor)):
            return tuple(AxisRef(self._theirs[axis]) for axis in axes)
        if others or not factor.static:
            return None
        pieces = [piece for axis in factor.axes for piece in self._sub_axes(factor, axis)]
        refs = tuple(ref for _, ref in sorted(pieces, reverse=True))
        return refs if self._layout(refs, self.main, factor.size) == layout else None

    def _sub_axes(self, factor: Factor, axis: Axis) -> list[tuple[int, AxisRef]]:
        """A guess at the parts of an axis that split a factor, each with how far a step moves."""
        origin = self.mesh.place(0)
        starts = [factor.range({**origin, axis.name: at})[0] for at in range(axis.size)]
        found, stride = [], 1
        while stride < axis.size:
            along = starts[::stride]
            run = next((i for i, start in enumerate(along) if start != i * along[1]), len(along))
            size = next((n for n in range(run, 1, -1) if len(along) % n == 0), None)
            if size is None:
                break
            stride *= size
            if along[1]:
                part = None if size == axis.size else size
                found.append((along[1], AxisRef(self._theirs[axis], axis.size // stride, part)))
        return found


def _our_mesh(grid: Grid) -> Mesh:
    """Our axes are identifiers, and `pp` means pipeline stages: other names are adapted."""

    def is_fit(name: str) -> bool:
        return name.isidentifier() and name not in ("_", PIPELINE_AXIS)

    names = Names(name for name, _ in grid.axes if is_fit(name))

    def adapted(name: str) -> str:
        plain = re.sub(r"\W", "_", name, flags=re.ASCII)
        return names.fresh(plain if is_fit(plain) else f"axis_{plain}")

    return Mesh.of({name if is_fit(name) else adapted(name): size for name, size in grid.axes})


def _coordinate(ref: AxisRef, grid: Grid, position: int) -> tuple[int, int]:
    """The size of an axis or a sub-axis, and where on it the device at a position of a mesh is."""
    for name, size in reversed(grid.axes):
        position, index = divmod(position, size)
        if name == ref.name:
            count = ref.size or size
            return count, index // (size // (ref.pre_size * count)) % count
    raise ShardwrightError(f"the mesh has no axis {ref.name!r}.")


def _fit_together(refs: Sequence[AxisRef]) -> bool:
    """Whether the parts of each axis belong to one way of factoring it, as Shardy demands."""
    pairs = itertools.pairwise(sorted(refs, key=lambda ref: (ref.name, ref.pre_size)))
    return all(
        a.name != b.name or (a.size and b.size and b.pre_size % (a.pre_size * a.size) == 0)
        for a, b in pairs
    )
