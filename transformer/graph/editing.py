"""Changing a graph without losing names, types, metadata or annotations."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import onnx_ir as ir

from shardwright.graph.builder import Builder
from shardwright.graph.nodes import bodies, reads
from shardwright.graph.values import SHARDING, STAGE, sharding_of


def replace(node: ir.Node, results: Sequence[ir.Value | None], op: Builder) -> None:
    """Put the builder's nodes in a node's place, and `results` in the place of its outputs.

    A new value takes over the old one's name. An existing value keeps its own, behind an Identity
    if the old one was a graph output or had another sharding.
    """
    graph = node.graph
    assert graph is not None
    unnamed = {value for new in op.nodes for value in new.outputs}
    for old, result in zip(node.outputs, results, strict=False):
        if result is None:
            continue
        pinned = old.is_graph_output() or sharding_of(old) not in (None, sharding_of(result))
        if result not in unnamed and pinned:
            result = op.Identity(result)
            unnamed.add(result)
        if result in unnamed:
            unnamed.remove(result)
            _inherit(result, old)
        old.replace_all_uses_with(result, replace_graph_outputs=True)
    for new in op.nodes:
        for key, text in node.metadata_props.items():
            new.metadata_props.setdefault(key, text)
        if STAGE in node.meta:
            new.meta[STAGE] = node.meta[STAGE]
    if op.nodes:
        op.nodes[-1].name, op.nodes[-1].doc_string = node.name, node.doc_string
    graph.insert_before(node, op.nodes)
    remove(node)


def _inherit(new: ir.Value, old: ir.Value) -> None:
    new.name, new.doc_string = old.name, old.doc_string
    new.type = new.type or old.type
    if old.shape is not None:
        new.shape = old.shape
    new.metadata_props.update(old.metadata_props)
    if SHARDING in old.meta:
        new.meta[SHARDING] = old.meta[SHARDING]


def detach(node: ir.Node) -> None:
    """Make a node, and its subgraphs, no longer count as users of anything."""
    for index in range(len(node.inputs)):
        node.replace_input_with(index, None)
    for body in bodies(node):
        for inner in body:
            detach(inner)


def remove(node: ir.Node) -> None:
    """Take a node out of its graph, in constant time."""
    assert node.graph is not None
    detach(node)
    # Graph.remove builds a set of all the graph's outputs on each call.
    node.graph._nodes.remove(node)
    node.graph = None


def is_used(value: ir.Value) -> bool:
    """Whether anything reads the value. `uses()` would copy a list that can be long."""
    return bool(value._uses) or value.is_graph_output()


def remove_if_unused(values: Iterable[ir.Value]) -> None:
    """Remove whatever made these values, and what made its inputs in turn, if nothing needs it."""
    pending = list(values)
    while pending:
        value = pending.pop()
        if (graph := value.graph) is None or is_used(value):
            continue
        if (node := value.producer()) is None:
            if value.is_initializer() and not value.is_graph_input() and value.name:
                graph.initializers.pop(value.name)
        elif not any(map(is_used, node.outputs)):
            pending += reads(node)
            remove(node)


def remove_dead_code(graph: ir.Graph) -> None:
    """Remove the nodes and initializers that no output depends on, in subgraphs too."""
    for node in graph:
        for body in bodies(node):
            remove_dead_code(body)
    remove_if_unused([*graph.initializers.values(), *(v for node in graph for v in node.outputs)])
