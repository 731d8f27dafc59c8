"""From the options that say how to split, to a plan."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypedDict, Unpack

import onnx_ir as ir

from shardwright.api.models import ModelLike
from shardwright.api.preparing import Prepared, prepare
from shardwright.dimensions import DimSizes
from shardwright.errors import ShardwrightError
from shardwright.files import PathLike
from shardwright.formats.plans import Plan, read_plan
from shardwright.graph.values import mesh_of
from shardwright.planning.tensor_parallel import tensor_parallel
from shardwright.sharding.mesh import Mesh


class SplitOptions(TypedDict, total=False):
    """How to split, as `partition`, `plan` and `annotate` take it."""

    devices: int | None
    mesh: Mapping[str, int] | str | None
    shard: Mapping[str, str] | None
    plan: Plan | PathLike | None
    dims: DimSizes | None


def plan(model: ModelLike, **options: Unpack[SplitOptions]) -> Plan:
    """The plan that `partition` would follow with these options."""
    return choose_plan(prepare(model, options.get("dims")), options)


def choose_plan(prepared: Prepared, options: SplitOptions) -> Plan:
    """The user's plan, or the planner's. It adds to the shardings that the model carries."""
    for name in options.keys() - SplitOptions.__optional_keys__:
        raise ShardwrightError(f"there is no option {name!r}.")
    devices, given = options.get("devices"), _given(prepared.model, options)
    if given is not None:
        if devices not in (None, given.mesh.size):
            raise ShardwrightError(
                f"--devices is {devices}, but the mesh {given.mesh} has {given.mesh.size}."
            )
        return given
    if devices is None:
        raise ShardwrightError(
            "the model carries no shardings. Say how to split it: --devices 2, "
            "--mesh with --shard, or --plan."
        )
    return tensor_parallel(prepared.rules, Mesh.of({"tp": devices}).size)


def _given(model: ir.Model, options: SplitOptions) -> Plan | None:
    written, mesh, shard = options.get("plan"), options.get("mesh"), options.get("shard") or {}
    if written is not None:
        if mesh or shard:
            raise ShardwrightError("give --plan, or --mesh with --shard, but not both.")
        return written if isinstance(written, Plan) else read_plan(written)
    if (chosen := Mesh.of(mesh) if mesh else mesh_of(model)) is not None:
        return Plan(chosen, shard)
    if shard:
        raise ShardwrightError("--shard needs a mesh. Add one, such as --mesh tp=2.")
    return None
