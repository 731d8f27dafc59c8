"""Parts of a graph: finding their boundaries, and making graphs and models of them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import onnx_ir as ir

from shardwright.graph.names import Names
from shardwright.graph.nodes import all_graphs, all_values, is_random, reads
from shardwright.graph.values import CONTENTS

if TYPE_CHECKING:
    import networkx as nx


@dataclass(frozen=True)
class Region:
    """Some nodes of one graph, in its order, and the values that cross their boundary."""

    nodes: tuple[ir.Node, ...]
    inputs: tuple[ir.Value, ...]
    """What the nodes read or capture from outside, other than `weights`."""
    weights: tuple[ir.Value, ...]
    """The initializers that they read or capture, in the order of first use."""
    outputs: tuple[ir.Value, ...]

    def to_graph(self, name: str = "main") -> ir.Graph:
        """A copy that stands alone, with the same names and annotations. Weights stay unread."""
        view = ir.GraphView(self.inputs, self.outputs, nodes=self.nodes, initializers=self.weights)
        graph = view.clone()
        graph.name = name
        for value in graph.inputs:
            if not value.is_initializer():
                value.const_value = None
        self._prefer_inputs(graph)
        return graph

    def _prefer_inputs(self, graph: ir.Graph) -> None:
        """Where an input is also a result of one of the nodes, have its readers take the input."""
        given = dict(zip(self.inputs, graph.inputs, strict=True))
        for node, copy in zip(self.nodes, graph, strict=True):
            for value, result in zip(node.outputs, copy.outputs, strict=True):
                if value in given:
                    result.replace_all_uses_with(given[value], replace_graph_outputs=True)
                    result.name = Names(v.name for v in all_values(graph)).fresh("unused")

    def to_model(self, source: ir.Model) -> ir.Model:
        """`to_graph` as a model, with the source's opsets and metadata and the functions needed."""
        graph = self.to_graph(source.graph.name or "main")
        graph.opset_imports.update(source.opset_imports)
        graph.metadata_props.update(source.graph.metadata_props)
        graph.meta.update(source.graph.meta)
        for value in graph.inputs:
            value.meta.pop(CONTENTS, None)  # it is now whatever the caller passes
        model = ir.Model(
            graph,
            ir_version=source.ir_version,
            producer_name=source.producer_name,
            producer_version=source.producer_version,
            metadata_props=dict(source.metadata_props),
        )
        pending = list(all_graphs(model))
        while pending and source.functions:
            for node in pending.pop().all_nodes():
                key = node.op_identifier()
                if key in source.functions and key not in model.functions:
                    model.functions[key] = source.functions[key].clone()
                    pending.append(model.functions[key].graph)
        return model


class Regions:
    """Finds regions of a graph. Make one for many questions, and another if the graph changes."""

    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph
        self._position = {node: index for index, node in enumerate(graph)}

    def of(
        self,
        nodes: Iterable[ir.Node],
        *,
        inputs: Sequence[ir.Value] = (),
        outputs: Sequence[ir.Value] | None = None,
    ) -> Region:
        """The region of exactly these nodes, in time that depends on them alone.

        Its inputs are `inputs`, then whatever else it needs in the order of first use. Its outputs
        are by default the results that the rest of the graph reads, captures or returns.
        """
        inside = set(nodes)
        ordered = sorted(inside, key=self._position.__getitem__)
        if outputs is None:
            outputs = [v for node in ordered for v in node.outputs if self._escapes(v, inside)]
        read = dict.fromkeys([*(value for node in ordered for value in reads(node)), *outputs])
        given = set(inputs)
        outside = [v for v in read if v.producer() not in inside and v not in given]
        # An input's default is both: it stays an input, and keeps its initializer.
        others = [v for v in outside if v.is_graph_input() or not v.is_initializer()]
        weights = [v for v in outside if v.is_initializer()]
        return Region(tuple(ordered), (*inputs, *others), tuple(weights), tuple(outputs))

    def _escapes(self, value: ir.Value, inside: set[ir.Node]) -> bool:
        return value.is_graph_output() or any(n not in inside for n in self._readers.get(value, ()))

    @cached_property
    def _readers(self) -> dict[ir.Value, list[ir.Node]]:
        """Who reads each value. A node stands for the nodes in its subgraphs."""
        readers: dict[ir.Value, list[ir.Node]] = {}
        for node in self._graph:
            for value in reads(node):
                readers.setdefault(value, []).append(node)
        return readers

    def between(self, sources: Sequence[ir.Value], targets: Sequence[ir.Value]) -> Region:
        """The nodes on paths from `sources` to `targets`, with the constants that they need.

        Any other value that they need becomes an input, after the sources. A target that depends
        on no source is computed from the graph's inputs.
        """
        given, reached = set(sources), self.reached_from(sources)
        nodes = self._ancestors([t for t in targets if t not in reached], given)
        nodes |= self._ancestors(targets, given, within=reached | self._constants)
        return self.of(nodes, inputs=sources, outputs=targets)

    def with_constants(self, nodes: Iterable[ir.Node]) -> set[ir.Node]:
        """These nodes, and those that make their constant operands, such as a weight's Cast."""
        inside = set(nodes)
        read = [value for node in inside for value in reads(node)]
        return inside | self._ancestors(read, set(), within=self._constants)

    def hull(self, nodes: Iterable[ir.Node]) -> set[ir.Node]:
        """These nodes, other than constants, and all on the paths between them."""
        inside = {node for node in nodes if not self._constants.issuperset(node.outputs)}
        results = [value for node in inside for value in node.outputs]
        return self._ancestors(results, set(), within=self.reached_from(results))

    def reached_from(self, values: Iterable[ir.Value]) -> set[ir.Value]:
        """These values, and all that depend on them."""
        reached = set(values)
        for node in self._graph:
            if not reached.isdisjoint(reads(node)):
                reached.update(node.outputs)
        return reached

    @cached_property
    def _constants(self) -> set[ir.Value]:
        """The values that depend on no input."""
        found = {v for v in self._graph.initializers.values() if not v.is_graph_input()}
        for node in self._graph:
            if found.issuperset(reads(node)) and not is_random(node):
                found.update(node.outputs)
        return found

    def _ancestors(
        self, values: Iterable[ir.Value], stop: set[ir.Value], within: set[ir.Value] | None = None
    ) -> set[ir.Node]:
        found: set[ir.Node] = set()
        pending = list(values)
        while pending:
            value = pending.pop()
            if value in stop or (within is not None and value not in within):
                continue
            node = value.producer()
            if node is not None and node in self._position and node not in found:
                found.add(node)
                pending += reads(node)
        return found

    def is_convex(self, nodes: Iterable[ir.Node]) -> bool:
        """Whether no path leaves these nodes and comes back, as a call or a stage needs."""
        import networkx as nx

        inside, position = set(nodes), self._position
        last = max((position[node] for node in inside), default=0)
        before_last = nx.subgraph_view(self._view, filter_node=lambda n: position[n] <= last)
        exits = list(nx.node_boundary(before_last, inside))
        return all(inside.isdisjoint(layer) for layer in nx.bfs_layers(before_last, exits))

    @cached_property
    def _view(self) -> nx.DiGraph[ir.Node]:
        from shardwright.graph.view import dependencies  # networkx is slow to import

        return dependencies(self._graph)
