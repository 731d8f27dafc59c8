"""Saying a sharding in ONNX's own multi-device annotations, where they can say it exactly."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

import onnx_ir as ir

from shardwright.graph.nodes import all_graphs
from shardwright.graph.values import ANY_STAGE, sharding_of, stage_of
from shardwright.sharding.layout import Factor
from shardwright.sharding.mesh import PIPELINE_AXIS, Mesh, Place, places, position
from shardwright.sharding.sizes import symbol_name
from shardwright.sharding.tensor import Sharding

IR_VERSION = 11


def write_native(model: ir.Model, mesh: Mesh) -> None:
    """Give the model one configuration, named after the mesh, and each node its part in it."""
    configuration = ir.ModelConfiguration(str(mesh), mesh.size)
    model.device_configurations = (configuration,)
    model.ir_version = max(model.ir_version, IR_VERSION)
    for graph in all_graphs(model):
        for node in graph:
            specs, stage = tuple(node_specs(node, mesh)), fixed_stage(node)
            said = ir.NodeDeviceConfiguration(configuration, specs, stage)
            node.device_configurations = (said,) if specs or stage is not None else ()


def fixed_stage(node: ir.Node) -> int | None:
    """A node's stage, if it has just one."""
    stage = stage_of(node)
    return None if stage == ANY_STAGE else stage


def node_specs(node: ir.Node, mesh: Mesh) -> Iterator[ir.ShardingSpec]:
    """How those of a node's annotated operands and results lie that ONNX can describe."""
    for value in dict.fromkeys([*node.inputs, *node.outputs]):
        sharding = sharding_of(value) if value is not None and value.name else None
        if sharding is not None and (spec := _spec(sharding, mesh, fixed_stage(node))):
            yield replace(spec, value=value)


@lru_cache(maxsize=4096)
def _spec(sharding: Sharding, mesh: Mesh, stage: int | None) -> ir.ShardingSpec | None:
    if sharding.unreduced or any(len(layout.parts) > 1 for layout in sharding.dims):
        return None
    counts = {f: _shard_count(f) for layout in sharding.dims for f in layout.factors}
    if 0 in counts.values():
        return None
    # Shards are numbered through all the factors, the last changing fastest.
    holders: dict[int, list[int]] = {}
    for device in range(mesh.size):
        place, shard = mesh.place(device), 0
        for factor in (factor for layout in sharding.dims for factor in layout.factors):
            shard = shard * counts[factor] + _shard_index(factor, place)
        if stage in (None, place.get(PIPELINE_AXIS, 0)):
            holders.setdefault(shard, []).append(device)
    devices, groups = [], list[ir.IndexToDeviceGroupMapEntry]()
    for _, group in sorted(holders.items()):
        if len(group) > 1:
            groups.append(ir.IndexToDeviceGroupMapEntry(-1 - len(groups), tuple(group)))
        devices.append(groups[-1].key if len(group) > 1 else group[0])
    split = [
        ir.ShardedDim(axis, tuple(ir.SimpleShardedDim(_dim(f), counts[f]) for f in layout.factors))
        for axis, layout in enumerate(sharding.dims)
        if layout
    ]
    return ir.ShardingSpec(None, tuple(devices), tuple(groups), tuple(split))


def _shard_count(factor: Factor) -> int:
    """Into how many equal blocks a factor is cut, or 0 if its shares are anything else."""
    if not isinstance(factor.size, int):
        return 0 if factor.shares else len(places(factor.axes))
    ranges = sorted({factor.range(place) for place in places(factor.axes)})
    step = factor.size // len(ranges)
    blocks = [(index * step, (index + 1) * step) for index in range(len(ranges))]
    return len(ranges) if ranges == blocks and step * len(ranges) == factor.size else 0


def _shard_index(factor: Factor, place: Place) -> int:
    if not factor.static:
        return position(factor.axes, place)
    start, stop = factor.range(place)
    return start // (stop - start)


def _dim(factor: Factor) -> int | ir.SymbolicDim:
    size = factor.size
    return size if isinstance(size, int) else ir.SymbolicDim(symbol_name(size) or str(size))
