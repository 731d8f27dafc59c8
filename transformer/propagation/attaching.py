"""Putting a plan's annotations on a model's values and nodes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeVar

import onnx_ir as ir

from shardwright.errors import ShardwrightError, nearest
from shardwright.formats.annotations.fitting import fit_to_mesh
from shardwright.formats.plans import Plan
from shardwright.graph.names import matching, nodes_by_name, values_by_name
from shardwright.graph.values import REASON, SHARDING, STAGE, describe, dims
from shardwright.sharding.mesh import PIPELINE_AXIS, Mesh
from shardwright.sharding.spec import WrongRank, parse_spec
from shardwright.sharding.tensor import Sharding

Named = TypeVar("Named", ir.Value, ir.Node)
Setting = TypeVar("Setting", str, int)


def attach(model: ir.Model, plan: Plan) -> None:
    """Annotate a model whose shapes are inferred, in place.

    Where several entries match, an exact name wins, and then the later entry.
    """
    try:
        _check_stages(plan)
        fit_to_mesh(model, mesh := plan.mesh)
        if plan.shard:
            for value, (name, spec) in _resolved(
                plan.shard, values_by_name(model), "value"
            ).items():
                value.meta[SHARDING] = _sharding(value, name, spec, mesh)
                value.meta.pop(REASON, None)
        if plan.stages:
            for node, (_, stage) in _resolved(plan.stages, nodes_by_name(model), "node").items():
                node.meta[STAGE] = stage
    except ShardwrightError as error:
        raise ShardwrightError(f"{plan.origin}: {error}" if plan.origin else str(error)) from None


def _resolved(
    entries: Mapping[str, Setting], named: Mapping[str, Sequence[Named]], what: str
) -> dict[Named, tuple[str, Setting]]:
    found = {}
    for name in sorted(entries, key=lambda name: name in named):
        if not (matches := matching(name, named)):
            raise ShardwrightError(f"{name!r} matches no {what}. {nearest(name, named)}")
        found.update(dict.fromkeys(matches, (name, entries[name])))
    return found


def _check_stages(plan: Plan) -> None:
    if plan.stages and PIPELINE_AXIS not in plan.mesh.sizes:
        raise ShardwrightError(
            f"stages need a mesh axis named {PIPELINE_AXIS}. "
            f"Add {PIPELINE_AXIS} = {max(0, *plan.stages.values()) + 1} to the mesh."
        )
    for name, stage in plan.stages.items():
        if stage >= (count := plan.mesh.sizes[PIPELINE_AXIS]):
            raise ShardwrightError(
                f"{name!r} is on stage {stage}, but the mesh has {count} stages, counted from 0."
            )


def _sharding(value: ir.Value, name: str, spec: str, mesh: Mesh) -> Sharding:
    entry = f'"{name}" = "{spec}"'
    if (sizes := dims(value)) is None:
        raise ShardwrightError(
            f"{entry}: {value.name} is {describe(value)}, and only a tensor of known rank can be "
            "annotated. Leave it out."
        )
    try:
        sharding = parse_spec(spec, sizes, mesh)
    except WrongRank as error:
        example = ", ".join([*"_" * (len(sizes) - 1), mesh.axes[-1].name][: len(sizes)])
        raise ShardwrightError(
            f"{entry} {error}, but {value.name} is {describe(value)}.\n"
            f'Give one entry for each dimension, such as "{example}".'
        ) from None
    except ShardwrightError as error:
        raise ShardwrightError(f"{entry}, for {value.name} ({describe(value)}): {error}") from None
    if any(axis.name == PIPELINE_AXIS for axis in sharding.axes | sharding.unreduced):
        raise ShardwrightError(
            f"{entry}: {PIPELINE_AXIS} is the axis of pipeline stages, and splits no tensor. "
            "Give the axis another name."
        )
    return sharding
