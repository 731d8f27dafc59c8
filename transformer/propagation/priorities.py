"""Propagation in rounds: a dimension with a later priority waits for the earlier ones."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir
from msgspec.structs import replace

from shardwright.graph.internals import notes
from shardwright.graph.nodes import graph_values
from shardwright.graph.values import SHARDING, sharding_of
from shardwright.sharding.coverage import axes_of
from shardwright.sharding.hints import HINTS, Hints
from shardwright.sharding.layout import WHOLE
from shardwright.sharding.mesh import Axis
from shardwright.sharding.tensor import Sharding

Barred = dict[ir.Value, frozenset[Axis]]
"""The axes that propagation must not add to a value."""


def rounds(graph: ir.Graph) -> Iterator[Barred]:
    """Yield once for each priority, with the dimensions of later ones hidden: whole and closed."""
    hinted: dict[ir.Value, Hints] = {
        value: hints
        for value in graph_values(graph)
        if (hints := notes(value).get(HINTS)) and hints.sharding == sharding_of(value)
    }
    for priority in sorted({0, *(p for hints in hinted.values() for p in hints.priorities)}):
        barred, hidden = {}, {}
        for value, hints in hinted.items():
            later = frozenset(d for d, own in enumerate(hints.priorities) if own > priority)
            if axes := hints.replicated | axes_of(hints.sharding.dims[d] for d in later):
                barred[value] = axes
            if later:
                hidden[value] = later
                _take(value, later, Sharding((WHOLE,) * len(hints.priorities)))
        yield barred
        for value, later in hidden.items():
            _take(value, later, hinted[value].sharding)


def _take(value: ir.Value, chosen: frozenset[int], source: Sharding) -> None:
    """Make some dimensions of a value lie as they do in another sharding."""
    own: Sharding = value.meta[SHARDING]
    layouts = tuple((source if d in chosen else own).dims[d] for d in range(len(own.dims)))
    value.meta[SHARDING] = replace(own, dims=layouts, open=own.open - chosen | source.open & chosen)


def permitted(offer: Sharding, before: Sharding, barred: frozenset[Axis]) -> Sharding:
    """An offer without the dimensions to which it would add a barred axis."""
    pairs = zip(offer.dims, before.dims, strict=True)
    layouts = tuple(old if (new.axes - old.axes) & barred else new for new, old in pairs)
    return replace(offer, dims=layouts)
