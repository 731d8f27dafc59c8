"""What is seen of a candidate's insides on one run."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from shardwright.formats.weights import Selection
from shardwright.validation.programs import Probe, Program
from shardwright.validation.sessions import Values


@dataclass(frozen=True)
class Scene:
    """A graph that ran (a model, or a device's segment), and the values that its nodes read."""

    open: Callable[[], Program] | None
    """A partition has too many segments to keep their files open."""
    values: Values
    paired: Collection[str]
    device: int | None = None


@dataclass(frozen=True)
class Sight:
    """A value of the candidate, or a device's share of one, beside the reference's."""

    name: str
    source: str
    """What the reference calls it."""
    actual: Any
    expected: Any
    scene: Scene
    selection: Selection = ()
    """The positions of the whole value that a share holds."""

    def whole_index(self, index: tuple[int, ...] | None) -> tuple[int, ...] | None:
        """Where an element of the share lies in the whole value."""
        if index is None or not self.selection:
            return index
        kept = zip(index, self.selection, strict=True)
        return tuple(at if positions is None else int(positions[at]) for at, positions in kept)


@dataclass
class Observation:
    """The sights of one run, and the node that ended it, if one did."""

    sights: list[Sight] = field(default_factory=list)
    failure: tuple[ir.Node, str, Scene] | None = None


def typed_like(value: Any, like: Any) -> Any:
    """A value in the element type of another, if both are tensors."""
    if isinstance(value, np.ndarray) and isinstance(like, np.ndarray):
        with np.errstate(all="ignore"):
            return value.astype(like.dtype, copy=False)
    return value


def observe_model(
    program: Program,
    feeds: Values,
    pairs: Mapping[str, str],
    reference: Values,
    forced: Collection[str],
    examples: Values,
) -> Observation:
    """Run a model with the readers of `forced` values fed the reference's.

    Every paired value that is in `reference` is seen. `examples` give the candidate's types.
    """
    wanted = {ours: theirs for ours, theirs in pairs.items() if theirs in reference}
    given = {
        ours: typed_like(reference[theirs], examples.get(ours))
        for ours, theirs in wanted.items()
        if theirs in forced
    }
    actual, failure = Probe(program, wanted).salvage(feeds, given)
    return seen_in(
        Scene(lambda: program, feeds | actual | given, pairs), actual, pairs, reference, failure
    )


def seen_in(
    scene: Scene,
    actual: Values,
    pairs: Mapping[str, str],
    reference: Values,
    failure: tuple[ir.Node, str] | None,
) -> Observation:
    """The observation of a model that computed `actual`."""
    sights = [
        Sight(ours, theirs, actual[ours], reference[theirs], scene)
        for ours, theirs in pairs.items()
        if ours in actual and theirs in reference
    ]
    return Observation(sights, (*failure, scene) if failure else None)
