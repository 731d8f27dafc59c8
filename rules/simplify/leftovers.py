"""Removing what nothing needs."""

from __future__ import annotations

import onnx_ir as ir

from shardwright.formats.stablehlo.dialects import is_stablehlo
from shardwright.graph import editing
from shardwright.graph.nodes import all_graphs, producer
from shardwright.graph.origins import nested_nodes
from shardwright.rewriting.scopes import scopes


def remove_dead_code(model: ir.Model) -> int:
    """Remove the nodes, weights and functions that no output depends on, and count them."""

    def size() -> int:
        graphs = all_graphs(model)
        return len(model.functions) + sum(len(g) + len(g.initializers) for g in graphs)

    before = size()
    for scope in scopes(model):
        editing.remove_dead_code(scope.graph)
    # StableHLO ops can name a function in an attribute, so only ONNX's are known to be unused.
    if model.functions and not is_stablehlo(model):
        unused, pending = dict(model.functions), [model.graph]
        for graph in pending:
            called = (unused.pop(node.op_identifier(), None) for node in nested_nodes(graph))
            pending += [function.graph for function in called if function is not None]
        for key in unused:
            del model.functions[key]
    return before - size()


def name_outputs_directly(model: ir.Model) -> int:
    """Remove each Identity that only gives a node's result the name of an output."""
    count = 0
    for graph in all_graphs(model):
        for output in list(graph.outputs):
            identity = producer(output, "Identity")
            if identity is None or identity.graph is None or (source := identity.inputs[0]) is None:
                continue
            made_here = source.producer() is not None and source.graph is graph
            if made_here and not editing.is_pinned(source, output):
                editing.inherit(source, output)
                editing.move_uses(output, source)
                editing.remove(identity)
                count += 1
    return count
