"""Tensor parallelism: the directions that split the most weight for the fewest collectives."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

import onnx_ir as ir

from shardwright.errors import Infeasible
from shardwright.formats.plans import Plan
from shardwright.graph.values import nbytes
from shardwright.ops.factors import FactorRule
from shardwright.planning.directions import Direction, Directions
from shardwright.planning.factoring import Extent
from shardwright.propagation.bodies import with_bodies
from shardwright.sharding.coverage import covers
from shardwright.sharding.layout import Layout, layout_of, tabulated
from shardwright.sharding.mesh import Axis, Mesh
from shardwright.sharding.spec import format_spec

_LEFT_WHOLE = 0.02
"""The part of the weights that is not worth further collectives."""


def tensor_parallel(rules: Mapping[ir.Node, FactorRule], devices: int) -> Plan:
    """A plan that annotates only weights. Propagation finds the rest."""
    axis, directions = Axis("tp", devices), Directions(with_bodies(rules))
    chosen = _chosen(directions)
    if not chosen:
        raise Infeasible(
            "nothing to split: no weight has a dimension along which its readers can be divided. "
            "To split an input instead, annotate it with --mesh and --shard."
        )
    load = [0.0] * devices
    split: dict[Extent, Layout] = {d.leaf: _level(d, axis, load) for d in chosen}
    shard = {}
    for weight in (weight for direction in chosen for weight in direction.weights):
        if (sharding := directions.sharding(weight, split)) and covers(sharding.dims):
            shard[weight.name or ""] = format_spec(sharding)
    return Plan(Mesh((axis,)), shard)


def _chosen(directions: Directions) -> list[Direction]:
    candidates = [d for d in directions.all if isinstance(d.size, int) and d.weights]
    remaining = sum(map(nbytes, {weight for d in candidates for weight in d.weights}))
    enough = remaining * _LEFT_WHOLE
    candidates.sort(key=lambda d: -d.weight_bytes / (d.collectives + 0.1))
    chosen: list[Direction] = []
    taken: set[ir.Node | ir.Value] = set()
    # Layers that are alike are all split, or none of them.
    for (_, cost), alike in itertools.groupby(
        candidates, lambda d: (d.weight_bytes, d.collectives)
    ):
        for direction in alike if remaining > enough or not cost else ():
            if taken.isdisjoint([*direction.nodes, *direction.values]):
                chosen.append(direction)
                taken.update(direction.nodes, direction.values)
                remaining -= direction.weight_bytes
    return chosen


def _level(direction: Direction, axis: Axis, load: list[float]) -> Layout:
    """Even shares, with the larger ones on the devices that hold the least so far."""
    size = direction.size
    assert isinstance(size, int)
    least, extra = divmod(size, axis.size)
    lightest = sorted(range(axis.size), key=load.__getitem__)[:extra]
    edges = [0]
    for device in range(axis.size):
        share = least + (device in lightest)
        edges.append(edges[-1] + share)
        load[device] += direction.weight_bytes * share / size
    factor = tabulated(size, [axis], lambda at: (edges[at[axis.name]], edges[at[axis.name] + 1]))
    return layout_of([[factor]])
