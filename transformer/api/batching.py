"""Giving a model a batch dimension, and the stacked calls that the result must equal."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir

from shardwright.api import models
from shardwright.api.models import ModelLike
from shardwright.api.pacing import rare_collections
from shardwright.errors import ShardwrightError, nearest
from shardwright.graph.editing import remove_dead_code
from shardwright.graph.names import Names, matching
from shardwright.graph.nodes import is_random, model_values
from shardwright.graph.shapes.inference import infer_shapes
from shardwright.graph.values import dims
from shardwright.rules.batching.signature import OLDEST_OPSET, Batched, add_batch
from shardwright.rules.inlining import inline
from shardwright.rules.opsets import convert_opset
from shardwright.sharding.sizes import symbols

if TYPE_CHECKING:
    from shardwright.validation.sessions import Values


@dataclass
class Batching:
    """A batched model, and the account of what was done."""

    model: ir.Model
    dimension: str
    batched: Batched
    opsets: tuple[int | None, int | None]
    is_random: bool
    """Whether it draws random numbers, so that no other run can be compared with it."""


def batch(
    model: ModelLike,
    inputs: str | Iterable[str] = (),
    *,
    existing_axis: int | None = None,
    name: str | None = None,
) -> ir.Model:
    """Give those inputs (by default all), and every output, a new symbolic first dimension.

    With `existing_axis`, free that axis instead, which was frozen at export. `name` names the
    dimension; by default it is `batch`.
    """
    return batch_with_record(model, inputs, existing_axis=existing_axis, name=name).model


@rare_collections()
def batch_with_record(
    source: ModelLike,
    inputs: str | Iterable[str] = (),
    *,
    existing_axis: int | None = None,
    name: str | None = None,
) -> Batching:
    """`batch`, with which ops fell back to a loop."""
    model = models.load_as_onnx(source)
    chosen = _inputs(model.graph, [inputs] if isinstance(inputs, str) else list(inputs))
    before = model.opset_imports.setdefault("", OLDEST_OPSET)
    if inline(model):
        infer_shapes(model)
    if before < OLDEST_OPSET:
        convert_opset(model, OLDEST_OPSET)
        infer_shapes(model)
    remove_dead_code(model.graph)
    dimension, draws = _dimension(model, name), any(map(is_random, model.graph))
    batched = add_batch(model, chosen, existing_axis, dimension)
    return Batching(model, dimension, batched, (before, model.opset_imports[""]), draws)


def _inputs(graph: ir.Graph, patterns: list[str]) -> list[ir.Value]:
    named = {v.name or "": [v] for v in graph.inputs if not v.is_initializer()}
    if not named:
        raise ShardwrightError("the model has no input, so there is nothing to batch.")
    chosen: set[ir.Value] = set()
    for pattern in patterns or ["*"]:
        if not (found := matching(pattern, named)):
            raise ShardwrightError(f"{pattern!r} matches no input. {nearest(pattern, named)}")
        chosen.update(found)
    return [value for value in graph.inputs if value in chosen]


def _dimension(model: ir.Model, name: str | None) -> str:
    taken = {s for value in model.graph.inputs for size in dims(value) or () for s in symbols(size)}
    if name is not None and (name in taken or not name.strip()):
        raise ShardwrightError(f"the new dimension cannot be named {name!r}. Give an unused name.")
    shapes = (value.shape or () for value in model_values(model))
    labels = {d.value for shape in shapes for d in shape if not isinstance(d, int)}
    return name or Names(taken | labels).fresh("batch")


def stacked_calls(source: ModelLike, batched: Batched) -> Callable[[Values], Values]:
    """What a batched model must compute: its source, called once for each example."""
    from shardwright.api import validating  # onnxruntime is loaded only if it is needed
    from shardwright.validation.sessions import RunFailed

    run = validating.runner(source)

    def one(feeds: Values, index: int) -> Values:
        # A source that is frozen at several examples gets as many copies of this one.
        own = {
            name: np.asarray(
                feeds[name].take(index if axis is None else [index] * batched.frozen_at, axis or 0),
                feeds[name].dtype,
            )
            for name, axis in batched.inputs.items()
        }
        results = run(feeds | own)
        return {
            name: np.asarray(results[name])[None] if axis is None else results[name].take([0], axis)
            for name, axis in batched.outputs.items()
        }

    def stacked(feeds: Values) -> dict[str, Any]:
        name, along = next(iter(batched.inputs.items()))
        calls = [one(feeds, index) for index in range(feeds[name].shape[along or 0])]
        try:
            return {
                name: np.concatenate([call[name] for call in calls], axis or 0)
                for name, axis in batched.outputs.items()
            }
        except ValueError:
            raise RunFailed("the examples' outputs differ in shape, or there are none") from None

    return stacked
