"""The complete record of a model's annotations: one entry of its `metadata_props`, in JSON.

It is kept on the model, not on each value, because ONNX's text syntax drops those of values.
"""

from __future__ import annotations

from collections.abc import Iterator

import msgspec
import onnx_ir as ir

from shardwright.errors import ShardwrightError
from shardwright.graph.nodes import all_values, bodies
from shardwright.graph.values import ANY_STAGE, MESH, REASON, SHARDING, STAGE, sharding_of, stage_of
from shardwright.sharding.mesh import PIPELINE_AXIS, Mesh
from shardwright.sharding.sizes import parse_size
from shardwright.sharding.spec import format_spec, parse_spec
from shardwright.sharding.tensor import Sharding

KEY = "shardwright.annotations"
VERSION = 1


class _Entry(msgspec.Struct, omit_defaults=True):
    spec: str
    sizes: list[str | None]
    """The size of each dimension that is split, so that reading needs no shape inference."""
    reason: str | None = msgspec.field(default=None, name="from")


class _Graph(msgspec.Struct, omit_defaults=True):
    shard: dict[str, _Entry] = {}
    stages: dict[str, int] = {}
    """By the name of the node's first result: a node's own name is optional."""


class _Versioned(msgspec.Struct):
    version: int


class _Record(_Versioned):
    mesh: dict[str, int]
    graphs: dict[str, _Graph]


def _node_name(node: ir.Node) -> str:
    return next((value.name for value in node.outputs if value.name), "")


def _graphs(model: ir.Model) -> Iterator[tuple[str, ir.Graph]]:
    """Every graph under a path of its own: names of values are unique only within one graph."""
    pending = [("main", model.graph)]
    pending += [(":".join(key), function.graph) for key, function in model.functions.items()]
    for path, graph in pending:
        yield path, graph
        for node in graph:
            inner = enumerate(bodies(node))
            pending += [(f"{path}/{_node_name(node)}/{index}", body) for index, body in inner]


def write_record(model: ir.Model, mesh: Mesh) -> None:
    """Put the record into the model's metadata."""
    graphs = {}
    for path, graph in _graphs(model):
        shard = {
            value.name: _entry(sharding, value.meta.get(REASON))
            for value in all_values(graph)
            if value.name and (sharding := sharding_of(value)) is not None
        }
        stages = {_node_name(n): at for n in graph if (at := stage_of(n)) is not None}
        if shard or stages:
            graphs[path] = _Graph(dict(sorted(shard.items())), stages)
    model.metadata_props[KEY] = msgspec.json.encode(_Record(VERSION, mesh.sizes, graphs)).decode()


def _entry(sharding: Sharding, reason: str | None) -> _Entry:
    sizes = [str(layout.size) if layout else None for layout in sharding.dims]
    return _Entry(format_spec(sharding), sizes, reason)


def read_record(model: ir.Model) -> Mesh:
    """Annotate a model from its record. Another tool may have removed some of the values."""
    try:
        text = model.metadata_props[KEY]
        if (version := msgspec.json.decode(text, type=_Versioned).version) > VERSION:
            raise ShardwrightError(
                f"they have version {version}, and this release reads up to {VERSION}. "
                "Upgrade shardwright."
            )
        record = msgspec.json.decode(text, type=_Record)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ShardwrightError(f"the metadata entry {KEY} is damaged: {error}.") from None
    mesh = model.graph.meta[MESH] = Mesh.of(record.mesh)
    for path, graph in _graphs(model):
        if (found := record.graphs.get(path)) is None:
            continue
        for value in all_values(graph):
            if (entry := found.shard.get(value.name or "")) is not None:
                _annotate(value, entry, mesh)
        for node in graph if found.stages else ():
            if (stage := found.stages.get(name := _node_name(node))) is not None:
                if not ANY_STAGE <= stage < mesh.sizes.get(PIPELINE_AXIS, 1):
                    raise ShardwrightError(f"{name!r} is on stage {stage}, which {mesh} lacks.")
                node.meta[STAGE] = stage
    return mesh


def _annotate(value: ir.Value, entry: _Entry, mesh: Mesh) -> None:
    try:
        sizes = tuple([1 if size is None else parse_size(size) for size in entry.sizes])
        sharding = value.meta[SHARDING] = parse_spec(entry.spec, sizes, mesh)
        if any(axis.name == PIPELINE_AXIS for axis in sharding.axes | sharding.unreduced):
            raise ShardwrightError(f"{PIPELINE_AXIS} is the axis of stages, and splits no tensor.")
    except ShardwrightError as error:
        raise ShardwrightError(f'"{value.name}" = "{entry.spec}": {error}') from None
    if entry.reason is not None:
        value.meta[REASON] = entry.reason
