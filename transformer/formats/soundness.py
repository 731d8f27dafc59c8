"""The least that a model must satisfy to be worked on. onnx.checker rejects models that run."""

from __future__ import annotations

import graphlib

import onnx_ir as ir

from shardwright.errors import ShardwrightError
from shardwright.graph.nodes import all_graphs, bodies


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
    calls = {
        key: {node.op_identifier() for node in function.all_nodes()}
        for key, function in model.functions.items()
    }
    try:
        graphlib.TopologicalSorter(calls).prepare()
    except graphlib.CycleError as error:
        raise ShardwrightError(
            f"{where}: the function {error.args[1][0][1]!r} calls itself, which ONNX forbids."
        ) from None
    for graph in all_graphs(model):
        for name, value in graph.initializers.items():
            if (
                value.const_value is not None
                and min(value.const_value.shape.numpy(), default=0) < 0
            ):
                raise ShardwrightError(f"{where}: the weight {name!r} has a negative size.")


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
