"""A model as a networkx graph."""

from __future__ import annotations

import networkx as nx
import onnx_ir as ir

from shardwright.graph.names import Names, module_path
from shardwright.graph.nodes import reads
from shardwright.graph.values import dims, nbytes, sharding_of, stage_of, stored
from shardwright.sharding.sizes import Bindings
from shardwright.sharding.spec import format_spec


def dependencies(graph: ir.Graph) -> nx.DiGraph[ir.Node]:
    """The nodes of one graph, with an edge wherever one reads, or captures, another's result."""
    view: nx.DiGraph[ir.Node] = nx.DiGraph()
    view.add_nodes_from(graph)
    for node in graph:
        sources = (value.producer() for value in reads(node))
        view.add_edges_from((s, node) for s in sources if s is not None and s.graph is graph)
    return view


def to_networkx(model: ir.Model, bindings: Bindings | None = None) -> nx.MultiDiGraph[str]:
    """A vertex for each node, input, weight and output, and an edge for each use of a value."""
    view: nx.MultiDiGraph[str] = nx.MultiDiGraph(name=model.graph.name)
    names = Names()
    source: dict[ir.Value, str] = {}

    def connect(value: ir.Value, user: str) -> None:
        sharding = sharding_of(value)
        shape = dims(value)
        view.add_edge(
            source[value],
            user,
            name=value.name,
            value=value,
            dtype=value.dtype,
            shape=None if shape is None else [d if isinstance(d, int) else str(d) for d in shape],
            bytes=nbytes(value, bindings),
            sharding=format_spec(sharding) if sharding else None,
        )

    keys = {node: names.fresh(node.name or node.op_type) for node in model.graph}
    for value in dict.fromkeys([*model.graph.inputs, *model.graph.initializers.values()]):
        source[value] = names.fresh(value.name or "input")
        view.add_node(
            source[value], kind="input" if stored(value) is None else "weight", value=value
        )
    for node, key in keys.items():
        about = {"op_type": node.op_type, "module": module_path(node), "stage": stage_of(node)}
        view.add_node(key, kind="op", node=node, **about)
        source.update(dict.fromkeys(node.outputs, key))
        for value in reads(node):
            connect(value, key)
    for value in model.graph.outputs:
        key = names.fresh(value.name or "output")
        view.add_node(key, kind="output", value=value)
        connect(value, key)
    return view
