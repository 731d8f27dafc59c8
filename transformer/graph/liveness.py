"""Which nodes of a graph have work to do."""

from __future__ import annotations

import onnx_ir as ir

from shardwright.graph.nodes import reads
from shardwright.graph.values import contents, stored
from shardwright.sharding import sizes as sz


def needed_nodes(graph: ir.Graph, *, sizes_from_executor: bool) -> list[ir.Node]:
    """The nodes that must run. Constants need none, nor does shape arithmetic that is settled."""
    settled = sz.is_known if sizes_from_executor else lambda size: isinstance(size, int)

    def is_given(value: ir.Value) -> bool:
        if stored(value) is not None:
            return True
        return (known := contents(value)) is not None and all(map(settled, known.flat))

    wanted, nodes = set(graph.outputs), []
    for node in reversed(graph):
        if any(value in wanted and not is_given(value) for value in node.outputs):
            nodes.append(node)
            wanted.update(reads(node))
    return nodes[::-1]
