"""`annotate`: a model that carries its own shardings."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Unpack

import onnx_ir as ir

from shardwright.api.models import ModelLike
from shardwright.api.pacing import rare_collections
from shardwright.api.partitioning import propagated
from shardwright.api.planning import SplitOptions
from shardwright.api.preparing import Prepared
from shardwright.api.tracing import carried_back, traced_program
from shardwright.graph.internals import notes
from shardwright.graph.nodes import graph_values
from shardwright.graph.values import (
    MESH,
    REASON,
    SHARDING,
    dims,
    final_sharding,
    nbytes,
    sharding_of,
    stage_of,
    stored,
)
from shardwright.propagation.spreading import propagate
from shardwright.sharding.spec import format_spec
from shardwright.sharding.tensor import Sharding


@rare_collections()
def annotate(model: ModelLike, **options: Unpack[SplitOptions]) -> ir.Model:
    """The model with a plan's annotations and all that follows from them. `sw.save` writes them.

    `partition` of the result, with no options, splits it as these options split the original.
    A StableHLO program keeps its own ops.
    """
    program = traced_program(model)
    prepared, _ = propagated(program or model, options)
    _settle(prepared)
    prepared.restore_interface()
    return carried_back(prepared.model, program) if program else prepared.model


def _settle(prepared: Prepared) -> None:
    """Close the shardings that propagating again would change. The rest stay open to more axes.

    Once written, a derived sharding counts as much as a user's, and can win a conflict it had lost.
    """
    values = graph_values(prepared.model.graph)
    while True:
        before = [(sharding_of(value), REASON in notes(value)) for value in values]
        propagate(prepared.model.graph, prepared.rules)
        moved = [
            (v, *old) for v, old in zip(values, before, strict=True) if sharding_of(v) != old[0]
        ]
        if not moved:
            return
        for value, sharding, was_derived in moved:
            value.meta[SHARDING] = (sharding or Sharding.whole(len(dims(value) or ()))).closed()
            if not was_derived:
                value.meta.pop(REASON, None)


@dataclass(frozen=True)
class SpecCount:
    """How many split values have one spec, with the first of them."""

    spec: str
    values: int
    example: str


@dataclass(frozen=True)
class AnnotationSummary:
    """What an annotated model says."""

    mesh: dict[str, int]
    values: int
    split_values: int
    weight_bytes: int
    split_weight_bytes: int
    staged_nodes: int
    specs: list[SpecCount]


def summarize_annotations(model: ir.Model) -> AnnotationSummary:
    """Count the annotations of a model that `annotate` returned."""
    values = graph_values(model.graph)
    specs = {v: format_spec(s) for v in values if not (s := final_sharding(v)).is_whole}
    examples = {spec: value.name or "" for value, spec in reversed(specs.items())}
    weights = [value for value in values if stored(value) is not None]
    return AnnotationSummary(
        mesh=model.graph.meta[MESH].sizes,
        values=len(values),
        split_values=len(specs),
        weight_bytes=sum(map(nbytes, weights)),
        split_weight_bytes=sum(nbytes(value) for value in weights if value in specs),
        staged_nodes=sum(stage_of(node) is not None for node in model.graph),
        specs=[SpecCount(s, n, examples[s]) for s, n in Counter(specs.values()).most_common()],
    )
