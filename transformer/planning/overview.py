"""A model at a glance: its edge, its ops, its weights and the directions in which it splits."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

import msgspec
import onnx_ir as ir
from msgspec import Struct

from shardwright.graph.names import weight_aliases
from shardwright.graph.nodes import all_graphs, graph_values
from shardwright.graph.values import SMALL, describe, mesh_of, nbytes, sharding_of, stored
from shardwright.manifest import WrittenSize, write_size
from shardwright.ops.factors import FactorRule
from shardwright.planning.directions import Directions
from shardwright.sharding.spec import format_spec


class ValueSummary(Struct, omit_defaults=True):
    """An input, an output or a weight."""

    name: str
    type: str
    bytes: int | None = None
    alias: str | None = None
    """Another name that a weight answers to."""
    sharding: str | None = None


class DirectionSummary(Struct):
    """A factor that can be split throughout, what that splits, and what it costs."""

    size: WrittenSize
    values: list[str]
    """The inputs and weights that have it."""
    weight_bytes: int
    collectives: int


class ModelSummary(Struct):
    """What `inspect` says of a model."""

    ir_version: int
    opsets: dict[str, int]
    nodes: int
    functions: int
    ops: dict[str, int]
    weight_bytes: int
    mesh: dict[str, int] | None
    inputs: list[ValueSummary]
    outputs: list[ValueSummary]
    weights: list[ValueSummary]
    directions: list[DirectionSummary]
    ops_without_rules: dict[str, int]

    def to_json(self) -> dict[str, Any]:
        """As `--json` prints it."""
        return dict(msgspec.to_builtins(self))


def overview(
    source: ir.Model, model: ir.Model, rules: Mapping[ir.Node, FactorRule]
) -> ModelSummary:
    """The summary of `source`, given its prepared form `model` and that form's rules."""
    ops = Counter(node.op_type for graph in all_graphs(source) for node in graph)
    aliases = weight_aliases(model.graph)
    constants = [v for v in graph_values(model.graph) if stored(v) is not None]
    weights = {
        value: None for value in constants if value.is_initializer() or nbytes(value) > SMALL
    }

    def about(value: ir.Value) -> ValueSummary:
        sharding, size = sharding_of(value), nbytes(value) if value in weights else None
        spec = format_spec(sharding) if sharding else None
        return ValueSummary(value.name or "", describe(value), size, aliases.get(value), spec)

    directions = []
    for direction in Directions(rules).all:
        own = [v for v in direction.values if v.is_graph_input() or v in weights]
        own.sort(key=lambda value: (not value.is_graph_input(), -nbytes(value)))
        if own and direction.nodes:
            names = [aliases.get(value) or value.name or "" for value in own]
            size, cost = write_size(direction.size), direction.collectives
            directions.append(DirectionSummary(size, names, direction.weight_bytes, cost))
    mesh = mesh_of(model)
    return ModelSummary(
        ir_version=source.ir_version,
        opsets={domain or "ai.onnx": version for domain, version in source.opset_imports.items()},
        nodes=ops.total(),
        functions=len(source.functions),
        ops=dict(ops.most_common()),
        weight_bytes=sum(map(nbytes, constants)),
        mesh=None if mesh is None else mesh.sizes,
        inputs=[*map(about, model.graph.inputs)],
        outputs=[*map(about, model.graph.outputs)],
        weights=[*map(about, weights)],
        directions=sorted(directions, key=lambda d: -d.weight_bytes / (d.collectives + 0.1)),
        ops_without_rules=dict(
            Counter(node.op_type for node, rule in rules.items() if rule.reason)
        ),
    )
