"""The edge of a file: annotations go into `meta` on reading, and out of it on writing."""

from __future__ import annotations

import onnx
import onnx_ir as ir

from shardwright.errors import ShardwrightError
from shardwright.formats.annotations import record
from shardwright.formats.annotations.foreign import read_foreign
from shardwright.formats.annotations.native import fixed_stage, node_specs, write_native
from shardwright.graph.nodes import all_graphs, all_nodes, all_values
from shardwright.graph.values import MESH, REASON, SHARDING, STAGE, mesh_of
from shardwright.sharding.mesh import Mesh

PROBLEM = "shardwright.annotation_problem"
"""In a main graph's `meta`: why its annotations were left unread."""


def deserialize(proto: onnx.ModelProto, *, owned: bool) -> ir.Model:
    """`ir.serde.deserialize_model` in linear time. An `owned` message may be changed.

    For each annotated node, onnx-ir copies the table of all the names in scope.
    """
    if not proto.configuration:
        return ir.serde.deserialize_model(proto)
    if not owned:
        original, proto = proto, onnx.ModelProto()
        proto.CopyFrom(original)
    lifted = []
    for node in proto.graph.node:
        lifted.append(list(node.device_configurations))
        node.ClearField("device_configurations")
    model = ir.serde.deserialize_model(proto)
    for made, said in zip(model.graph, lifted, strict=True):
        own = {v.name: v for v in (*made.inputs, *made.outputs) if v is not None and v.name}
        read = (ir.serde.deserialize_node_device_configuration(each, own) for each in said)
        made.device_configurations = tuple(read)
    return model


def read_annotations(model: ir.Model, where: str) -> None:
    """Move a model's annotations into `meta`.

    A model that runs must load. So annotations that make no sense stay as they are, and are an
    error only for whoever needs them: see `require_annotations`.
    """
    nodes = [node for node in all_nodes(model) if node.device_configurations]
    if PROBLEM in model.graph.meta or not (nodes or record.KEY in model.metadata_props):
        return
    try:
        mesh = record.read_record(model) if record.KEY in model.metadata_props else None
        if mesh is None or not _agree(model, nodes, mesh):
            _clear_meta(model)
            read_foreign(model, nodes)
    except ShardwrightError as error:
        _clear_meta(model)
        model.graph.meta[PROBLEM] = f"{where} has multi-device annotations that are wrong: {error}"
    else:
        _clear_written(model)


def _agree(model: ir.Model, nodes: list[ir.Node], mesh: Mesh) -> bool:
    """Whether ONNX's annotations still say what the record does. If edited since, they win."""
    declared = {c.name: c.num_devices for c in model.device_configurations}
    for node in nodes:
        expected = list(node_specs(node, mesh))
        for said in node.device_configurations:
            if (
                declared.get(said.configuration.name if said.configuration else "") != mesh.size
                or said.pipeline_stage != fixed_stage(node)
                or any(spec not in expected for spec in said.sharding_specs)
            ):
                return False
    return True


def require_annotations(model: ir.Model) -> None:
    """Refuse a model whose annotations could not be read."""
    if problem := model.graph.meta.get(PROBLEM):
        raise ShardwrightError(
            f"{problem}\nCorrect them, or remove them with `shardwright rewrite --rule "
            "clear-shardings`."
        )


def write_annotations(model: ir.Model) -> None:
    """Put the annotations in `meta` where serializing finds them. The IR version may rise."""
    if (mesh := mesh_of(model)) is not None:
        write_native(model, mesh)
        record.write_record(model, mesh)


def clear_annotations(model: ir.Model) -> bool:
    """Remove every annotation, read or unread. Say whether there was any."""
    had = MESH in model.graph.meta or PROBLEM in model.graph.meta
    model.graph.meta.pop(PROBLEM, None)
    _clear_meta(model)
    _clear_written(model)
    return had


def _clear_meta(model: ir.Model) -> None:
    model.graph.meta.pop(MESH, None)
    for graph in all_graphs(model):
        for value in all_values(graph):
            value.meta.pop(SHARDING, None)
            value.meta.pop(REASON, None)
        for node in graph:
            node.meta.pop(STAGE, None)


def _clear_written(model: ir.Model) -> None:
    model.metadata_props.pop(record.KEY, None)
    model.device_configurations = ()
    for graph in all_graphs(model):
        for node in graph:
            node.device_configurations = ()
