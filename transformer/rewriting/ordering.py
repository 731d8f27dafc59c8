"""Finding a place for one replacement of several nodes, so that the graph stays in order."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from shardwright.errors import ShardwrightError
from shardwright.graph.nodes import reads


class Order:
    """Comparable positions of nodes. A graph is numbered only when a rule first needs that."""

    def __init__(self) -> None:
        self._positions: dict[ir.Node, tuple[int, ...]] = {}

    def record(self, nodes: Sequence[ir.Node], anchor: ir.Node) -> None:
        """Note that these nodes now stand just before the anchor."""
        if (position := self._positions.get(anchor)) is not None:
            for index, node in enumerate([*nodes, anchor]):
                self._positions[node] = (*position, index)

    def make_room(
        self, root: ir.Node, pairs: Mapping[ir.Value, ir.Value], new: Sequence[ir.Node]
    ) -> ir.Node | None:
        """The first of the nodes to be replaced, with all that the replacement reads before it.

        None, with nothing moved, if the replacement depends on what it replaces.
        """
        graph, positions = root.graph, self._positions
        replaced = [node for value in pairs if (node := value.producer()) is not None]
        if graph is None or any(node.graph is not graph for node in replaced):
            raise ShardwrightError("a rule can replace only values of its own node's graph.")
        if root not in positions:
            positions.update({node: (index,) for index, node in enumerate(graph)})
        first = min(replaced, key=positions.__getitem__)
        late: set[ir.Node] = set()
        pending = [*pairs.values(), *(value for node in new for value in reads(node))]
        while pending:
            node = pending.pop().producer()
            if node is None or node.graph is not graph or node in late:
                continue
            if node in replaced:
                return None
            if positions[node] > positions[first]:
                late.add(node)
                pending += reads(node)
        moved = sorted(late, key=positions.__getitem__)
        graph.insert_before(first, moved)
        self.record(moved, first)
        return first
