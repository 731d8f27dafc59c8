"""Reading ONNX's own multi-device annotations, as any tool may have written them.

Neither onnxruntime nor the checker looks at them, so nothing in them is taken on trust.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from shardwright.errors import ShardwrightError
from shardwright.graph.nodes import model_values
from shardwright.graph.shapes.inference import infer_shapes
from shardwright.graph.values import MESH, SHARDING, STAGE, Dims, dims
from shardwright.sharding import sizes as sz
from shardwright.sharding.layout import WHOLE, Factor, even_factor, layout_of, tabulated
from shardwright.sharding.mesh import MOST_DEVICES, PIPELINE_AXIS, Mesh, position
from shardwright.sharding.sizes import Size
from shardwright.sharding.tensor import Sharding


@dataclass(frozen=True)
class _Cut:
    """A factor of one dimension in `count` shards, and the shard that each device holds."""

    axis: int
    size: Size
    count: int
    held: dict[int, int]


def read_foreign(model: ir.Model, nodes: Sequence[ir.Node]) -> None:
    """Annotate a model from these of its nodes, which have device configurations.

    A value lies as the node that makes it says, or else as its first reader does.
    """
    name, count = _configuration(model, nodes)
    stages = _stages(nodes)
    named = _named_mesh(name, count, max(stages.values(), default=0))
    if named is None:
        # Stages are only compared, so their numbers may have gaps.
        ranks = {stage: rank for rank, stage in enumerate(sorted(set(stages.values())))}
        stages = {node: ranks[stage] for node, stage in stages.items() if len(ranks) > 1}
    shapes = _shapes(model)
    cuts: dict[ir.Value, list[_Cut]] = {}
    for node in nodes:
        for spec in (spec for c in node.device_configurations for spec in c.sharding_specs):
            value = spec.value
            try:
                if value is None or value not in (*node.inputs, *node.outputs):
                    raise ShardwrightError("the node neither reads nor makes that value.")
                found = _cuts(spec, shapes[value], count)
            except ShardwrightError as error:
                about = f"{value and value.name!r} at the node {node.name or node.op_type!r}"
                raise ShardwrightError(f"{about}: {error}") from None
            cuts.setdefault(value, found)
    mesh = named or _fitting_mesh(count, stages, [c for found in cuts.values() for c in found])
    model.graph.meta[MESH] = mesh
    for node, stage in stages.items():
        node.meta[STAGE] = stage
    for value, found in cuts.items():
        if (sizes := shapes[value]) is not None:
            value.meta[SHARDING] = _sharding(value, len(sizes), found, mesh)


def _configuration(model: ir.Model, nodes: Sequence[ir.Node]) -> tuple[str, int]:
    said = (c.configuration for node in nodes for c in node.device_configurations)
    first, *others = sorted({configuration.name if configuration else "" for configuration in said})
    if others:
        raise ShardwrightError(f"they give several configurations, {first!r} and {others[0]!r}.")
    declared = {c.name: c.num_devices for c in model.device_configurations}
    if first not in declared:
        raise ShardwrightError(f"nodes name the configuration {first!r}, which is not declared.")
    if not 1 <= declared[first] <= MOST_DEVICES:
        raise ShardwrightError(
            f"{first!r} has {declared[first]} devices, and must have from 1 to {MOST_DEVICES}."
        )
    return first, declared[first]


def _stages(nodes: Sequence[ir.Node]) -> dict[ir.Node, int]:
    stages = {}
    for node in nodes:
        for stage in (c.pipeline_stage for c in node.device_configurations):
            if stage is not None and stage < 0:
                raise ShardwrightError(f"the node {node.name!r} is on stage {stage}.")
            if stage is not None:
                stages[node] = stage
    return stages


def _shapes(model: ir.Model) -> dict[ir.Value, Dims | None]:
    """Inferred on a copy, since loading leaves a model's declared shapes as they are."""
    copy = model.clone()
    infer_shapes(copy)
    ours, theirs = map(model_values, (model, copy))
    return dict(zip(ours, map(dims, theirs), strict=True))


def _cuts(spec: ir.ShardingSpec, shape: Dims | None, devices: int) -> list[_Cut]:
    if shape is None and spec.sharded_dims:
        raise ShardwrightError("it is split, but is not a tensor of known rank.")
    factors: list[tuple[int, Size, int]] = []
    rank = len(shape or ())
    for dim in spec.sharded_dims:
        if shape is None or not -rank <= dim.axis < rank:
            raise ShardwrightError(f"it has {rank} dimensions, and so no axis {dim.axis}.")
        axis = dim.axis % rank
        if any(axis == other for other, _, _ in factors):
            raise ShardwrightError(f"its axis {axis} is listed twice.")
        sizes = _factor_sizes(dim, shape[axis])
        factors += [
            (axis, n, s.num_shards) for n, s in zip(sizes, dim.simple_shardings, strict=True)
        ]
    counts = [count for _, _, count in factors]
    if min(counts, default=1) < 1 or math.prod(counts) > devices:
        shards = " × ".join(map(str, counts))
        raise ShardwrightError(f"it cannot lie in {shards} shards on {devices} devices.")
    shard_of = _shard_of_each_device(spec, math.prod(counts), devices)
    indices = {device: np.unravel_index(shard, counts) for device, shard in shard_of.items()}
    return [
        _Cut(axis, size, count, {device: int(index[at]) for device, index in indices.items()})
        for at, (axis, size, count) in enumerate(factors)
    ]


def _factor_sizes(dim: ir.ShardedDim, size: Size) -> list[Size]:
    """The sizes of a dimension's factors. One that is not a number is whatever remains."""
    given = [simple.dim for simple in dim.simple_shardings]
    if not given:
        raise ShardwrightError(f"its axis {dim.axis} has no number of shards.")
    if not sz.is_known(size):
        raise ShardwrightError(f"the size of its axis {dim.axis} depends on the data.")
    numbers = [n for n in given if isinstance(n, int)]
    if len(given) - len(numbers) == 1:
        rest = sz.exact_quotient(size, math.prod(numbers)) or 0
        sizes = [n if isinstance(n, int) else rest for n in given]
    else:
        sizes = [n if isinstance(n, int) else sz.parse_size(n.value or "?") for n in given]
    if sz.product(sizes) != size or min(numbers, default=0) < 0:
        spelled = " × ".join(map(str, given))
        raise ShardwrightError(
            f"its axis {dim.axis} has size {size}, and is said to have {spelled}."
        )
    return sizes


def _shard_of_each_device(spec: ir.ShardingSpec, shards: int, devices: int) -> dict[int, int]:
    groups = {entry.key: entry.value for entry in spec.index_to_device_group_map}
    listed = [groups.get(device, (device,)) for device in spec.device]
    for device in itertools.chain(*listed):
        if not 0 <= device < devices:
            raise ShardwrightError(f"there is no device {device} among {devices}.")
    if shards == 1:
        return {}
    if not listed:
        return {device: device % shards for device in range(devices)}
    if len(listed) != shards or not all(listed):
        raise ShardwrightError(f"it has {shards} shards, and devices for {sum(map(bool, listed))}.")
    found: dict[int, int] = {}
    for shard, group in enumerate(listed):
        for device in group:
            if found.setdefault(device, shard) != shard:
                raise ShardwrightError(f"device {device} holds two shards, which is not supported.")
    return found


def _named_mesh(name: str, devices: int, last_stage: int) -> Mesh | None:
    """The mesh that a configuration's name spells, as ours do."""
    with suppress(ShardwrightError):
        mesh = Mesh.of(name)
        if mesh.size == devices and last_stage < mesh.sizes.get(PIPELINE_AXIS, 1):
            return mesh
    return None


def _fitting_mesh(devices: int, stages: dict[ir.Node, int], cuts: Sequence[_Cut]) -> Mesh:
    """Stages take consecutive devices. Within one, each cut's stride starts an axis."""
    depth = max(stages.values(), default=0) + 1
    width, spare = divmod(devices, depth)
    if spare:
        raise ShardwrightError(f"{devices} devices do not divide among {depth} stages.")
    found = {1, width}
    for cut in (cut for cut in cuts if cut.count > 1):
        stride = min(device % width for device, shard in cut.held.items() if shard == 1) or 1
        if all(shard == d % width // stride % cut.count for d, shard in cut.held.items()):
            found |= {stride, stride * cut.count}
    steps = list(itertools.pairwise(sorted(found, reverse=True)))
    regular = max(found) == width and not any(a % b for a, b in steps)
    sizes = [a // b for a, b in steps] if regular else [width]
    names = ["tp"] if len(sizes) == 1 else [f"axis{index}" for index in range(len(sizes))]
    axes = dict(zip(names, sizes, strict=True))
    return Mesh.of({PIPELINE_AXIS: depth, **axes} if depth > 1 else axes or {"tp": 1})


def _sharding(value: ir.Value, rank: int, cuts: Sequence[_Cut], mesh: Mesh) -> Sharding:
    layouts = [WHOLE] * rank
    for axis, factors in itertools.groupby(cuts, key=lambda cut: cut.axis):
        layouts[axis] = layout_of([[_factor(value, cut, mesh) for cut in factors]])
    return Sharding(tuple(layouts))


def _factor(value: ir.Value, cut: _Cut, mesh: Mesh) -> Factor:
    if cut.count == 1:
        return Factor(cut.size)
    inner = [axis for axis in mesh.axes if axis.name != PIPELINE_AXIS and axis.size > 1]
    held: dict[int, int] = {}
    for device, shard in cut.held.items():
        if held.setdefault(position(inner, mesh.place(device)), shard) != shard:
            raise ShardwrightError(f"{value.name!r} is split across pipeline stages.")
    if isinstance(size := cut.size, int):
        shares = {at: sz.even_share(size, cut.count, shard) for at, shard in held.items()}
        return tabulated(size, inner, lambda place: shares.get(position(inner, place), (0, 0)))
    for length in range(1, min(len(inner), 4) + 1):
        for axes in itertools.permutations(inner, length):
            spread = math.prod(axis.size for axis in axes) == cut.count
            if spread and all(position(axes, mesh.place(d)) == s for d, s in cut.held.items()):
                return even_factor(size, axes)
    raise ShardwrightError(
        f"{value.name!r} has the symbolic size {size}, whose shards must lie in device order."
    )
