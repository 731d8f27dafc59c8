"""The least that a model must satisfy to be worked on. onnx.checker rejects models that run."""

from __future__ import annotations

import graphlib
from functools import cache

import onnx_ir as ir

from shardwright.errors import ShardwrightError
from shardwright.graph.internals import attributes_of, listed
from shardwright.graph.nodes import all_graphs, all_nodes, bodies, opset, schema, subgraphs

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


def check_signatures(model: ir.Model, where: str) -> None:
    """Refuse a node that does not fit its op's definition, which every rule takes for granted."""
    fitting = set()
    for node in all_nodes(model):
        inputs, attributes = node.inputs, attributes_of(node)
        given = tuple([x is None for x in inputs]) if None in inputs else len(inputs)
        kinds = [(name, a.type, a.is_ref()) for name, a in attributes.items()] if attributes else ()
        key = node.op_identifier(), node.version, not node.outputs, given, *kinds
        if key in fitting:
            continue
        if node.op_identifier() not in model.functions and (problem := _misfit(node)):
            name = node.name or (node.outputs[0].name if node.outputs else "")
            raise ShardwrightError(
                f"{where}: the {node.op_type} node {name!r} {problem}. Export the model again."
            )
        fitting.add(key)


def _misfit(node: ir.Node) -> str | None:
    if not node.outputs:
        return "has no outputs"
    if node.version is None or not (
        signature := _signature(node.op_type, opset(node), node.domain)
    ):
        return None
    needed, most, types, required = signature
    at = f"at opset {opset(node)}"
    for index, name in needed:
        if index >= len(node.inputs) or node.inputs[index] is None:
            return f"lacks the input {name!r}, which it needs {at}"
    if any(value is not None for value in node.inputs[most:]):
        return f"has {len(node.inputs)} inputs, and takes {most} {at}"
    for name in required:
        if name not in node.attributes:
            return f"lacks the attribute {name!r}, which it needs {at}"
    for name, attribute in node.attributes.items():
        if not attribute.is_ref() and types.get(name, attribute.type) != attribute.type:
            return f"has {attribute.type.name} for {name!r}, which must be {types[name].name}"
    return None


@cache
def _signature(
    op_type: str, version: int, domain: str
) -> tuple[list[tuple[int, str]], int, dict[str, ir.AttributeType], list[str]] | None:
    """The inputs that must be there, the most inputs, the attributes' types, the required ones."""
    if (found := schema(op_type, version, domain)) is None:
        return None
    single, attributes = found.FormalParameterOption.Single, found.attributes.items()
    return (
        [(i, formal.name) for i, formal in enumerate(found.inputs) if formal.option == single],
        found.max_input,
        {name: ir.AttributeType(each.type.value) for name, each in attributes},  # type: ignore[attr-defined]
        [name for name, each in attributes if each.required],
    )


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
        nodes = listed(graph)
        inner = [measure(body) for body in subgraphs(nodes)]
        if inlined:
            inner += filter(None, [inlined.get(node.op_identifier()) for node in nodes])
        deepest = max((depth + 1 for _, depth in inner), default=0)
        return len(nodes) + sum(count for count, _ in inner), deepest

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

    for node in listed(graph):
        for value in node.inputs:
            if value is not None and value not in defined:
                ordered &= is_ready(value, f"an input of the {node.op_type} node {node.name!r}")
        for body in bodies(node):
            ordered &= _in_order(body, defined, where)
        defined.update(node.outputs)
    return all([is_ready(value, "an output") for value in graph.outputs]) and ordered  # noqa: C419
