"""Shardings as text, such as `dp, ?, (3, 12:tp, 64)`. docs/plans.md has the grammar."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import cast, get_args

from shardwright.errors import ShardwrightError
from shardwright.sharding import sizes as sz
from shardwright.sharding.coverage import covers
from shardwright.sharding.layout import (
    WHOLE,
    Factor,
    Layout,
    Range,
    even,
    even_factor,
    layout_of,
    part_size,
    tabulated,
)
from shardwright.sharding.mesh import Axis, Mesh, places, position
from shardwright.sharding.sizes import Size
from shardwright.sharding.tensor import Combiner, Sharding

_TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|.""", re.DOTALL)


class WrongRank(ShardwrightError):
    """A spec has more or fewer entries than its tensor has dimensions."""

    def __init__(self, entries: int) -> None:
        super().__init__(f"names {entries} dimension{'s' * (entries != 1)}")


def _split(text: str, separator: str) -> list[str]:
    """Split at the separators that stand outside brackets and quotes."""
    pieces, depth = [""], 0
    for token in _TOKEN.findall(text):
        depth += (token in "([") - (token in ")]")
        if token == separator and depth == 0:
            pieces.append("")
        else:
            pieces[-1] += token
    if depth:
        raise ShardwrightError(f"the brackets in {text!r} do not match.")
    return [piece.strip() for piece in pieces]


@lru_cache(maxsize=4096)
def parse_spec(text: str, shape: tuple[Size, ...], mesh: Mesh) -> Sharding:
    """The sharding that a spec gives a tensor of this shape."""
    body, *pending = _split(text, ";")
    entries = _split(body, ",") if body else []
    if entries.count("...") == 1:
        at = entries.index("...")
        entries[at : at + 1] = ["_"] * (len(shape) - len(entries) + 1)
    if len(entries) != len(shape):
        raise WrongRank(len(entries))
    dims = tuple(
        _parse_entry(entry.removesuffix("?").strip() or "_" * bool(entry), size, mesh)
        for entry, size in zip(entries, shape, strict=True)
    )
    if not covers(dims):
        raise ShardwrightError(
            "it leaves part of the tensor on no device. Use each mesh axis for one dimension only, "
            "with shares that cover it."
        )
    opened = frozenset(i for i, entry in enumerate(entries) if entry.endswith("?"))
    if not pending:
        return Sharding(dims, opened)
    found = re.fullmatch(r"(\w+)\s*\((.*)\)", ";".join(pending))
    if not found or found[1] not in get_args(Combiner):
        raise ShardwrightError("after ';' name a combiner and its axes, such as '; sum(tp)'.")
    unreduced = frozenset(axis for axis in _parse_axes(found[2], mesh) if axis.size > 1)
    if unreduced & Sharding(dims).axes:
        raise ShardwrightError("a value cannot be both split and unreduced over one axis.")
    return Sharding(dims, opened, unreduced, cast(Combiner, found[1]))


def _parse_axes(text: str, mesh: Mesh) -> tuple[Axis, ...]:
    axes = tuple(mesh.axis(name.strip()) for name in text.split("+"))
    if len(set(axes)) < len(axes):
        raise ShardwrightError(f"{text!r} names an axis twice.")
    return axes


def _parse_entry(entry: str, size: Size, mesh: Mesh) -> Layout:
    if entry == "_":
        return WHOLE
    if not entry:
        raise ShardwrightError("an entry is empty. Write '_' for a dimension that stays whole.")
    if "(" not in entry and ":" not in entry:
        layout = layout_of([[_split_factor(size, entry, mesh)]])
    else:
        bare = [p[1:-1] if p[:1] + p[-1:] == "()" else p for p in _split(entry, "|")]
        parts = [[_parse_factor(text, mesh) for text in _split(part, ",")] for part in bare]
        if (spelled := sz.total(map(part_size, parts))) != size:
            raise ShardwrightError(
                f"the factors of {entry} come to {spelled}, but the dimension has size {size}."
            )
        layout = layout_of(parts)
    if layout and not sz.is_known(size):
        raise ShardwrightError(
            f"{entry!r} splits a dimension whose size depends on the data. Write '_' there."
        )
    return layout


def _parse_factor(text: str, mesh: Mesh) -> Factor:
    written, *split = _split(text, ":")
    size = sz.parse_size(written)
    if isinstance(size, int) and size < 0:
        raise ShardwrightError(f"the factor {size} is negative.")
    return _split_factor(size, ":".join(split), mesh) if split else Factor(size)


def _split_factor(size: Size, text: str, mesh: Mesh) -> Factor:
    names, bracket, listed = text.partition("[")
    axes = _parse_axes(names, mesh)
    if not bracket:
        return even_factor(size, axes)
    shares: list[Range] = []
    stop: Size = 0
    for share in _split(listed.removesuffix("]"), ","):
        first, *second = map(sz.parse_size, _split(share, ":"))
        start, stop = (first, second[-1]) if second else (stop, stop + first)
        shares.append((start, stop))
    if len(shares) != len(places(axes)):
        raise ShardwrightError(f"{text} needs {len(places(axes))} shares, one for each device.")
    numbers = [(a, b) for a, b in shares if isinstance(a, int) and isinstance(b, int)]
    if not isinstance(size, int):
        if len(numbers) == len(shares):
            raise ShardwrightError(
                f"{text} gives fixed shares of the symbolic size {size}. Write just {names!r}."
            )
        return Factor(size, axes, tuple(shares))
    if len(numbers) < len(shares) or not all(0 <= a <= b <= size for a, b in numbers):
        raise ShardwrightError(f"the shares of {text} do not lie within the size {size}.")
    return tabulated(size, axes, lambda place: numbers[position(axes, place)])


@lru_cache(maxsize=4096)
def format_spec(sharding: Sharding) -> str:
    """The inverse of `parse_spec`."""
    entries = []
    for index, layout in enumerate(sharding.dims):
        opened = "?" * (index in sharding.open)
        entries.append(format_layout(layout) + opened if layout else opened or "_")
    text = ", ".join(entries)
    if sharding.unreduced:
        text += f"; {sharding.combiner}({_names(sorted(sharding.unreduced))})"
    return text


def format_layout(layout: Layout) -> str:
    """One entry of a spec."""
    if not layout:
        return "_"
    if len(layout.factors) == 1 and (axes := even_axes(layout.factors[0])):
        return _names(axes)
    return " | ".join(f"({', '.join(map(_format_factor, part))})" for part in layout.parts)


def even_axes(factor: Factor) -> tuple[Axis, ...] | None:
    """The axes, major first, over which a factor is split evenly, if it is."""
    orders = itertools.permutations(factor.axes)
    return next((o for o in orders if even(factor.size, *o).factors == [factor]), None)


def _names(axes: Sequence[Axis]) -> str:
    return "+".join(axis.name for axis in axes)


def _format_factor(factor: Factor) -> str:
    if not factor.axes:
        return str(factor.size)
    if axes := even_axes(factor):
        return f"{factor.size}:{_names(axes)}"
    held = [share for share in factor.shares if share != (0, 0)]
    in_order = [start for start, _ in held] == [0, *(stop for _, stop in held[:-1])]
    shares = (str(b - a) if in_order else f"{a}:{b}" for a, b in factor.shares)
    return f"{factor.size}:{_names(factor.axes)}[{','.join(shares)}]"
