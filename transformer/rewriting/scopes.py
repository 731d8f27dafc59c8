"""The places that rules reach: the main graph, the functions, and the subgraphs of both."""

from __future__ import annotations

import graphlib
from collections import defaultdict
from collections.abc import Sequence

import onnx_ir as ir

from shardwright.graph.nodes import operand
from shardwright.graph.origins import nested_nodes
from shardwright.graph.shapes.inference import DECLARED_DOMAINS, infer_node, infer_shapes
from shardwright.graph.values import Dims, dims, shape_of
from shardwright.sharding import sizes as sz
from shardwright.sharding.sizes import Size

Scope = ir.Model | ir.Function


def scopes(model: ir.Model) -> list[Scope]:
    """The model and its functions. Each has a graph, and opsets of its own."""
    return [model, *model.functions.values()]


def callers_first(model: ir.Model) -> list[ir.Function]:
    """The functions, each before those that it calls."""
    calls = {
        key: [node.op_identifier() for node in nested_nodes(function)]
        for key, function in model.functions.items()
    }
    order = list(graphlib.TopologicalSorter(calls).static_order())
    return [model.functions[key] for key in reversed(order) if key in model.functions]


def infer_everywhere(model: ir.Model) -> None:
    """Infer shapes, and give each function's body those that hold at all of its calls."""
    infer_shapes(model)
    if not model.functions:
        return
    calls: defaultdict[ir.OperatorIdentifier, list[ir.Node]] = defaultdict(list)
    ordered: list[Scope] = [model, *callers_first(model)]
    for scope in ordered:
        if isinstance(scope, ir.Function):
            _infer_function(scope, calls[scope.identifier()], model)
        for node in nested_nodes(scope.graph):
            calls[node.op_identifier()].append(node)


def _infer_function(function: ir.Function, calls: Sequence[ir.Node], model: ir.Model) -> None:
    if any(node.domain in DECLARED_DOMAINS for node in function):
        return
    varying: dict[Dims, Size] = {}

    def common(sizes: Dims) -> Size:
        # Dimensions that vary alike from call to call are equal within each call.
        return sizes[0] if len(set(sizes)) == 1 else varying.setdefault(sizes, sz.unknown())

    for index, formal in enumerate(function.inputs):
        actuals = [value for call in calls if (value := operand(call, index)) is not None]
        types = [value.type for value in actuals]
        formal.type = types[0] if types and all(kind == types[0] for kind in types) else None
        shapes = [sizes for value in actuals if (sizes := dims(value)) is not None]
        alike = len(shapes) == len(calls) and len({len(sizes) for sizes in shapes}) == 1
        formal.shape = shape_of(map(common, zip(*shapes, strict=True))) if alike else None
    for node in function:
        for value in node.outputs:
            value.type = None
        infer_node(node, model.functions)
