"""Replacing calls of a model's own functions by their bodies."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from shardwright.errors import ShardwrightError
from shardwright.graph import editing
from shardwright.graph.builder import Builder, copy_attribute
from shardwright.graph.names import Names
from shardwright.graph.nodes import all_values, nested_graphs, operand, stamp_versions
from shardwright.graph.origins import as_called, nested_nodes
from shardwright.graph.values import SHARDING, sharding_of
from shardwright.rewriting.passes import model_rule
from shardwright.rewriting.rule import Declined, decline


@model_rule("inline")
def inline_functions(model: ir.Model) -> int | Declined:
    """Replace each call of a local function by its body."""
    return inline(model) or decline("the model calls no local function")


def inline(model: ir.Model) -> int:
    """Replace each call of a local function by its body, in place. Return how many there were.

    A value or node keeps the name that it has in the function, with a number if that is taken.
    """
    functions = model.functions
    if not functions:
        return 0
    for function in functions.values():
        for domain, version in function.opset_imports.items():
            model.opset_imports.setdefault(domain, version)
    names = Names(
        x.name for graph in nested_graphs(model.graph) for x in (*all_values(graph), *graph)
    )
    op, count = Builder(model.opset_imports, names, infer=False), 0
    pending = list(nested_nodes(model.graph))[::-1]
    while pending:
        call = pending.pop()
        if call.graph is None or (called := functions.get(call.op_identifier())) is None:
            continue
        called = as_called(called, call)
        operands = [_passed(operand(call, i), formal, op) for i, formal in enumerate(called.inputs)]
        results = paste(called.graph, operands, op, {**called.attributes, **call.attributes})
        _check_call(call, called, results)
        editing.replace(call, results, op)
        pending += reversed(list(nested_nodes(op.take())))
        count += 1
    used = {node.domain for node in nested_nodes(model.graph)}
    for domain in {function.domain for function in functions.values()} - used - {""}:
        model.opset_imports.pop(domain, None)
    functions.clear()
    stamp_versions(model)
    return count


def _check_call(call: ir.Node, called: ir.Function, results: Sequence[ir.Value | None]) -> None:
    given = [*results, *[None] * len(call.outputs)]
    unmet = any(
        new is None and editing.is_used(old) for old, new in zip(call.outputs, given, strict=False)
    )
    if unmet or len(call.inputs) > len(called.inputs):
        raise ShardwrightError(
            f"the node {call.name!r} calls {called.name} with {len(call.inputs)} inputs and "
            f"{len(call.outputs)} outputs, which that function does not have. Export it again."
        )


def _passed(actual: ir.Value | None, formal: ir.Value, op: Builder) -> ir.Value | None:
    """An operand as the body sees it: a parameter's own sharding still applies."""
    if actual is None or sharding_of(formal) in (None, sharding_of(actual)):
        return actual
    passed = op.Identity(actual)
    passed.type, passed.shape = actual.type, actual.shape
    passed.name, passed.meta[SHARDING] = op.names.fresh(formal.name or "x"), sharding_of(formal)
    return passed


def paste(
    body: ir.Graph,
    operands: Sequence[ir.Value | None],
    op: Builder,
    attributes: Mapping[str, ir.Attr] | None = None,
) -> list[ir.Value | None]:
    """Add a copy of a body to the builder's nodes, and return its results.

    References to a function's attributes are resolved if `attributes` is given.
    """
    copies: dict[ir.Value, ir.Value | None] = dict(zip(body.inputs, operands, strict=True))

    def copy_value(value: ir.Value) -> ir.Value:
        made = copies[value] = ir.Value()
        editing.inherit(made, value)
        made.name = value.name and op.names.fresh(value.name)
        made.const_value = value.const_value
        return made

    def copy_graph(graph: ir.Graph) -> ir.Graph:
        inputs = [copy_value(value) for value in graph.inputs]
        weights = [
            copies.get(v) if v in graph.inputs else copy_value(v)
            for v in graph.initializers.values()
        ]
        nodes = [copy_node(node) for node in graph]
        outputs = [copies.get(value) or value for value in graph.outputs]
        return ir.Graph(
            inputs, outputs, nodes=nodes, initializers=list(filter(None, weights)), name=graph.name
        )

    def resolve(attribute: ir.Attr) -> ir.Attr | None:
        if attribute.ref_attr_name is not None and attributes is not None:
            actual = attributes.get(attribute.ref_attr_name)
            if actual is None or actual.value is None:
                return None
            return copy_attribute(ir.Attr(attribute.name, actual.type, actual.value))
        if attribute.type == ir.AttributeType.GRAPH and not attribute.is_ref():
            return ir.AttrGraph(attribute.name, copy_graph(attribute.value))
        if attribute.type == ir.AttributeType.GRAPHS and not attribute.is_ref():
            return ir.AttrGraphs(attribute.name, [copy_graph(graph) for graph in attribute.value])
        return attribute

    def copy_node(node: ir.Node) -> ir.Node:
        made = ir.Node(
            node.domain,
            node.op_type,
            [value and copies.get(value, value) for value in node.inputs],
            [found for found in map(resolve, node.attributes.values()) if found is not None],
            overload=node.overload,
            outputs=[copy_value(value) for value in node.outputs],
            version=node.version,
            name=op.names.fresh(node.name or node.op_type),
            doc_string=node.doc_string,
            metadata_props=dict(node.metadata_props),
        )
        made.meta.update(node.meta)
        return made

    for value in body.initializers.values():
        if value not in copies:
            made = copies[value] = op.constant(value.const_value)
            editing.inherit(made, value)
            made.name = op.names.fresh(value.name or "constant")
    op.nodes += [copy_node(node) for node in body]
    return [copies.get(value, value) for value in body.outputs]
