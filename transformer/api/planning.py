"""From the options that say how to split, to a plan."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TypedDict, Unpack

import onnx_ir as ir

from shardwright.api.models import ModelLike
from shardwright.api.pacing import rare_collections
from shardwright.api.preparing import Prepared, prepare
from shardwright.dimensions import DimSizes, parse_bytes
from shardwright.errors import ShardwrightError, nearest
from shardwright.files import PathLike
from shardwright.formats.plans import Plan, read_plan
from shardwright.graph.nodes import graph_values
from shardwright.graph.values import mesh_of, sharding_of, stage_of
from shardwright.sharding.mesh import MOST_DEVICES, Mesh
from shardwright.sharding.sizes import symbol_name

_HARDWARE = ("link", "device", "latency", "bandwidth", "flops")
_PLANNING = ("devices", "strategy", "memory", "objective", *_HARDWARE)


class SplitOptions(TypedDict, total=False):
    """How to split, as `partition`, `plan` and `annotate` take it. docs/planning.md explains."""

    devices: int | None
    mesh: Mapping[str, int] | str | None
    shard: Mapping[str, str] | None
    plan: Plan | PathLike | None
    dims: DimSizes | None
    strategy: str | None
    memory: int | str | None
    objective: str | None
    link: str | None
    device: str | None
    latency: float | None
    bandwidth: float | None
    flops: float | None


@rare_collections()
def plan(model: ModelLike, **options: Unpack[SplitOptions]) -> Plan:
    """The plan that `partition` would follow with these options. No weight is read."""
    return choose_plan(prepare(model, options.get("dims")), options, explain=True)


def choose_plan(prepared: Prepared, options: SplitOptions, *, explain: bool = False) -> Plan:
    """The user's plan as it is; or, if an option asks for the planner, completed by that."""
    for name in options:
        _check_choice("option", name, SplitOptions.__optional_keys__)
    devices, given = options.get("devices"), _given(prepared.model, options)
    if devices is not None and not (type(devices) is int and 1 <= devices <= MOST_DEVICES):
        raise ShardwrightError(
            f"--devices is {devices!r}. Give a whole number, at least 1. "
            f"The limit is {MOST_DEVICES}."
        )
    if given is not None and devices not in (None, given.mesh.size):
        raise ShardwrightError(
            f"--devices is {devices}, but the mesh {given.mesh} has {given.mesh.size}."
        )
    asked = {name for name in _PLANNING if options.get(name) is not None}
    written = options.get("plan") is not None
    if (
        given is not None
        and not asked
        and (written or given.mesh.size == 1 or _annotated(prepared.model, given))
    ):
        return given
    if given is None and not asked & {"devices", "memory"}:
        raise ShardwrightError(
            "the model carries no shardings. Say how to split it: --devices 2, --memory 4GiB, "
            "--mesh with --shard, or --plan."
        )
    return _planned(prepared, options, given, asked, explain=explain)


def _planned(
    prepared: Prepared, options: SplitOptions, given: Plan | None, asked: set[str], *, explain: bool
) -> Plan:
    from shardwright.planning.drafting import OBJECTIVES, STRATEGIES, Goal
    from shardwright.planning.hardware import Hardware
    from shardwright.planning.search import Search
    from shardwright.planning.workload import USUAL_LENGTH, Workload, batch_size

    devices, strategy, memory = (
        options.get("devices"),
        options.get("strategy"),
        options.get("memory"),
    )
    objective = options.get("objective") or OBJECTIVES[0]
    _check_choice("strategy", strategy, STRATEGIES)
    _check_choice("objective", objective, OBJECTIVES)
    hardware = Hardware.of(
        options.get("link"),
        options.get("device"),
        latency=options.get("latency"),
        bandwidth=options.get("bandwidth"),
        flops=options.get("flops"),
    )
    sizes = dict.fromkeys(prepared.sizes, USUAL_LENGTH)
    if (batch := symbol_name(batch_size(prepared.model))) is not None:
        sizes[batch] = (devices or 1) if strategy == "data" else 1
    sizes |= {name: prepared.sizes[name] for name in options.get("dims") or ()}
    budget = None if memory is None else parse_bytes(memory)
    goal = Goal(strategy, objective, budget, tensor_first=asked <= {"devices"})
    work = Workload(prepared.model, prepared.rules, sizes, hardware)
    return Search(work, goal, given).best(devices, explain=explain)


def _check_choice(what: str, name: str | None, known: Collection[str]) -> None:
    if name is not None and name not in known:
        raise ShardwrightError(f"there is no {what} {name!r}. {nearest(name, sorted(known))}")


def _annotated(model: ir.Model, given: Plan) -> bool:
    """Whether there is more than a bare mesh."""
    values = graph_values(model.graph)
    carried = any(map(sharding_of, values)) or any(stage_of(n) is not None for n in model.graph)
    return bool(given.shard or carried)


def _given(model: ir.Model, options: SplitOptions) -> Plan | None:
    written, mesh, shard = options.get("plan"), options.get("mesh"), options.get("shard") or {}
    if written is not None:
        if mesh or shard:
            raise ShardwrightError("give --plan, or --mesh with --shard, but not both.")
        return written if isinstance(written, Plan) else read_plan(written)
    devices, carried = options.get("devices"), mesh_of(model)
    if mesh:
        return Plan(Mesh.of(mesh), shard)
    if carried is not None:
        return Plan(carried, shard)
    if shard and devices is None:
        raise ShardwrightError("--shard needs a mesh. Add one, such as --mesh tp=2.")
    return Plan(Mesh.of({"tp": devices}), shard) if shard and devices is not None else None
