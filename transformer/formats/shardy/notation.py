"""Shardy's meshes and shardings as values, from MLIR text and to it."""

from __future__ import annotations

import importlib
import math
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from msgspec import Struct

from shardwright.formats.stablehlo.bindings import mlir, shared_context

# Imported after the bindings, which say what to install if jaxlib is missing.
sdy: Any = importlib.import_module("jaxlib.mlir.dialects.sdy")

ATTRIBUTE = "sdy.sharding"
EXACT = "shardwright.sharding"
"""Stands beside `ATTRIBUTE` with our own spec, where Shardy has no words for a layout."""

LOOP = "shardwright.loop_sharding"
"""Stands for `ATTRIBUTE` on a `while`. XLA fails to compile a loop that has that one and reads a
value from outside, and Shardy finds the same shardings from those in the body."""

IMPLIED_WORD = "implied"
"""In place of a spec there: the sharding is `hints.IMPLIED`, as long as it is still open."""

CONSTRAINTS = ("sharding_constraint", "reshard")
_PREFIX = "#sdy.sharding"


class Grid(Struct, frozen=True):
    """A mesh of Shardy's: names with sizes, and its devices if they are not in counting order."""

    axes: tuple[tuple[str, int], ...]
    device_ids: tuple[int, ...] = ()

    @property
    def size(self) -> int:
        """The number of devices."""
        return math.prod(size for _, size in self.axes)


class AxisRef(Struct, frozen=True, order=True):
    """`size` of an axis, after a major part of `pre_size`. A size of None is all of it."""

    name: str
    pre_size: int = 1
    size: int | None = None

    def __str__(self) -> str:
        return quoted(self.name) + ("" if self.size is None else f":({self.pre_size}){self.size}")


class Dimension(Struct, frozen=True):
    """The axes that split a dimension, the major one first."""

    axes: tuple[AxisRef, ...] = ()
    is_open: bool = False
    priority: int = 0

    def __str__(self) -> str:
        entries = _braced([*self.axes, *"?" * self.is_open])
        # Shardy allows no priority where there is nothing to spread or to receive.
        return f"{entries}p{self.priority}" if self.priority and entries != "{}" else entries


class Notation(Struct, frozen=True):
    """One tensor's sharding. `mesh` is a symbol such as `@mesh`, or a mesh written in place."""

    mesh: str | Grid
    dims: tuple[Dimension, ...]
    replicated: tuple[AxisRef, ...] = ()
    unreduced: tuple[AxisRef, ...] = ()

    def __str__(self) -> str:
        mesh = self.mesh if isinstance(self.mesh, str) else f"mesh{_grid_text(self.mesh)}"
        parts = [mesh, f"[{', '.join(map(str, self.dims))}]"]
        for word, axes in (("replicated", self.replicated), ("unreduced", self.unreduced)):
            if axes:
                parts.append(f"{word}={_braced(axes)}")
        return f"{_PREFIX}<{', '.join(parts)}>"


def exact_key(key: str) -> str:
    """The name of our attribute that goes with one of Shardy's."""
    return "shardwright.in_shardings" if key == "in_shardings" else EXACT


def _braced(items: Iterable[object]) -> str:
    return "{" + ", ".join(map(str, items)) + "}"


def quoted(text: str) -> str:
    """A string as MLIR writes it."""
    return str(mlir.StringAttr.get(text, shared_context()))


def _grid_text(grid: Grid) -> str:
    axes = ", ".join(f"{quoted(name)}={size}" for name, size in grid.axes)
    return f"<[{axes}], device_ids={list(grid.device_ids)}>" if grid.device_ids else f"<[{axes}]>"


def declaration(symbol: str, grid: Grid) -> str:
    """The op that declares a mesh."""
    return f"sdy.mesh {symbol} = {_grid_text(grid)}"


@lru_cache(maxsize=256)
def parse_declaration(text: str) -> tuple[str, Grid] | None:
    """The symbol and the mesh that a declaration of a module introduces, if it is a mesh."""
    if not text.startswith("sdy.mesh "):
        return None
    module = mlir.Module.parse(text, shared_context())
    attributes = module.body.operations[0].attributes
    symbol = mlir.FlatSymbolRefAttr.get(attributes["sym_name"].value, shared_context())
    return str(symbol), _grid(attributes["mesh"])


def _grid(attribute: Any) -> Grid:
    mesh = sdy.MeshAttr(attribute)
    axes = map(sdy.MeshAxisAttr, mesh.axes)
    return Grid(tuple((axis.name, axis.size) for axis in axes), tuple(mesh.device_ids))


@lru_cache(maxsize=4096)
def parse_sharding(text: str) -> Notation | None:
    """The sharding in an attribute's text, or None if it is something else."""
    attribute = mlir.Attribute.parse(text, shared_context())
    if not sdy.TensorShardingAttr.isinstance(attribute):
        return None
    read = sdy.TensorShardingAttr(attribute)
    mesh = read.mesh_or_ref
    each = map(sdy.DimensionShardingAttr, read.dimension_shardings)
    return Notation(
        _grid(mesh) if sdy.MeshAttr.isinstance(mesh) else str(mesh),
        tuple(Dimension(_refs(d.axes), not d.is_closed, max(d.priority or 0, 0)) for d in each),
        _refs(read.replicated_axes),
        _refs(read.unreduced_axes),
    )


def _refs(attributes: Iterable[Any]) -> tuple[AxisRef, ...]:
    refs = []
    for ref in map(sdy.AxisRefAttr, attributes):
        if ref.sub_axis_info is None:
            refs.append(AxisRef(ref.name))
        else:
            part = sdy.SubAxisInfoAttr(ref.sub_axis_info)
            refs.append(AxisRef(ref.name, part.pre_size, part.size))
    return tuple(refs)


@lru_cache(maxsize=4096)
def split_per_value(text: str) -> tuple[str, ...]:
    """The text of each sharding in an attribute that holds one, or one for each of some values."""
    attribute = mlir.Attribute.parse(text, shared_context())
    if not sdy.TensorShardingPerValueAttr.isinstance(attribute):
        return (text,)
    return tuple(map(str, sdy.TensorShardingPerValueAttr(attribute).shardings))


def join_per_value(texts: Iterable[str]) -> str:
    """The inverse of `split_per_value`."""
    return f"{_PREFIX}_per_value<[{', '.join(text.removeprefix(_PREFIX) for text in texts)}]>"
