"""The least that a model must satisfy to be worked on. onnx.checker rejects models that run."""

from __future__ import annotations

import graphlib

import onnx_ir as ir

from shardwright.errors import ShardwrightError
from shardwright.graph.nodes import all_graphs, bodies

MOST_NODES = 2_000_000
DEEPEST = 30
"""Protobuf itself reads subgraphs only a little deeper than this."""


def check_structure(model: ir.Model, where: str) -> None:
    """Refuse undefined values, cycles and recursion, and put nodes that are out of order right."""
    if not model.graph.outputs:
        raise ShardwrightError(f"{where} has no outputs. Export the model again.")
    if not model.opset_imports:
        raise ShardwrightError(f"{where} names no opset, or is cut short. Export it again.")
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        if not _in_order(graph, set(), where):
            try:
                graph.sort()
            except ValueError:
                raise ShardwrightError(
                    f"{where} has a cycle: a node needs its own result. Export the model again."
                ) from None
    _check_calls(model, where)
    for graph in all_graphs(model):
        for name, value in graph.initializers.items():
            if (
                value.const_value is not None
                and min(value.const_value.shape.numpy(), default=0) < 0
            ):
                raise ShardwrightError(f"{where}: the weight {name!r} has a negative size.")


def check_node_count(count: int, where: str) -> None:
    """Refuse more nodes than can be worked on."""
    if count > MOST_NODES:
        raise ShardwrightError(
            f"{where} comes to {count:,} nodes with its functions inlined, and the limit is "
            f"{MOST_NODES:,}. Export it with loops in place of repeated nodes."
        )


def too_deep(where: str) -> ShardwrightError:
    """The error for subgraphs and calls that nest past the limit."""
    return ShardwrightError(
        f"{where} nests subgraphs or calls more than {DEEPEST} deep, which is the limit. "
        "Export it with less nesting."
    )


def _check_calls(model: ir.Model, where: str) -> None:
    calls = {
        key: {node.op_identifier() for node in function.all_nodes()} & model.functions.keys()
        for key, function in model.functions.items()
    }
    try:
        order = list(graphlib.TopologicalSorter(calls).static_order())
    except graphlib.CycleError as error:
        raise ShardwrightError(
            f"{where}: the function {error.args[1][0][1]!r} calls itself, which ONNX forbids."
        ) from None
    inlined: dict[ir.OperatorIdentifier, tuple[int, int]] = {}

    def measure(graph: ir.Graph) -> tuple[int, int]:
        """The nodes of a graph with its calls inlined, and how deep they nest."""
        count, depth = len(graph), 0
        for node in graph:
            inner = [measure(body) for body in bodies(node)] if node.attributes else []
            if inlined and (called := inlined.get(node.op_identifier())):
                inner.append(called)
            for nodes, deep in inner:
                count, depth = count + nodes, max(depth, deep + 1)
        return count, depth

    for key in order:
        inlined[key] = measure(model.functions[key].graph)
    count, depth = measure(model.graph)
    check_node_count(count, where)
    if depth > DEEPEST:
        raise too_deep(where)


def _in_order(graph: ir.Graph, defined: set[ir.Value], where: str) -> bool:
    defined.update(graph.inputs, graph.initializers.values())
    ordered = True

    def is_ready(value: ir.Value, reader: str) -> bool:
        if value not in defined and value.producer() is None:
            raise ShardwrightError(
                f"{where}: {reader} is {value.name!r}, which nothing defines. "
                "Export the model again."
            )
        return value in defined

    for node in graph:
        for value in node.inputs:
            if value is not None and value not in defined:
                ordered &= is_ready(value, f"an input of the {node.op_type} node {node.name!r}")
        for body in bodies(node):
            ordered &= _in_order(body, defined, where)
        defined.update(node.outputs)
    return all([is_ready(value, "an output") for value in graph.outputs]) and ordered  # noqa: C419
