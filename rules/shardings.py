"""Rules that change only a model's annotations: making them final, and removing them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence

import onnx_ir as ir

from shardwright.formats.annotations.translating import clear_annotations, require_annotations
from shardwright.graph.nodes import all_graphs, model_values, operand
from shardwright.graph.origins import nested_nodes, nested_values
from shardwright.graph.structure import graph_key
from shardwright.graph.values import SHARDING, mesh_of, sharding_of, stage_of
from shardwright.propagation.spreading import close
from shardwright.rewriting.passes import model_rule
from shardwright.rewriting.rule import Declined, decline
from shardwright.rewriting.scopes import callers_first

Calls = defaultdict[ir.OperatorIdentifier, list[ir.Node]]


@model_rule("clear-shardings")
def clear_shardings(model: ir.Model) -> int | Declined:
    """Remove the mesh, and every sharding and stage."""
    return 1 if clear_annotations(model) else decline("the model carries no shardings")


@model_rule("close-shardings")
def close_shardings(model: ir.Model) -> int | Declined:
    """Make every sharding final, those of functions' inputs and outputs and of calls too."""
    require_annotations(model)
    if mesh_of(model) is None:
        return decline("the model carries no shardings; `shardwright annotate` adds them")
    before = {v: sharding_of(v) for v in model_values(model)}
    calls: Calls = defaultdict(list)
    for graph in all_graphs(model):
        for node in graph:
            calls[node.op_identifier()].append(node)
    functions = callers_first(model)
    for function in reversed(functions):
        for call in calls[function.identifier()]:
            for result, returned in zip(call.outputs, function.outputs, strict=False):
                if sharding_of(result) is None and sharding_of(returned) is not None:
                    result.meta[SHARDING] = sharding_of(returned)
    close(model.graph)
    for function in functions:
        _close_function(function, calls[function.identifier()])
    changed = sum(sharding_of(value) != sharding for value, sharding in before.items())
    return changed + _merge_twins(model, calls) or decline("every sharding is closed already")


def _close_function(function: ir.Function, calls: Sequence[ir.Node]) -> None:
    """An input or output without a sharding lies as it does at the calls, as it would inlined."""
    across: dict[ir.Value, list[ir.Value | None]] = {}
    for index, value in enumerate(function.outputs):
        across[value] = [call.outputs[index] for call in calls if index < len(call.outputs)]
    for index, value in enumerate(function.inputs):
        across[value] = [operand(call, index) for call in calls]
    undecided = [value for value in across if sharding_of(value) is None]
    close(function.graph)
    for value in undecided:
        found = {sharding_of(actual) for actual in across[value] if actual is not None}
        if len(found) == 1 and None not in found:
            value.meta[SHARDING] = found.pop()
        elif found:
            value.meta.pop(SHARDING, None)  # no one sharding is true of all the calls


def _merge_twins(model: ir.Model, calls: Calls) -> int:
    """Functions that differed only in what was open are now one, as if made after closing."""
    first: dict[Hashable, ir.Function] = {}
    twins = 0
    for function in list(model.functions.values()):
        if function.attributes:
            continue
        kept = first.setdefault(_identity(function), function)
        if kept is not function:
            for call in calls[function.identifier()]:
                call.op_type, call.overload = kept.name, kept.overload
            del model.functions[function.identifier()]
            twins += 1
    return twins


def _identity(function: ir.Function) -> Hashable:
    values = [*function.inputs, *nested_values(function)]
    return (
        function.domain,
        frozenset(function.opset_imports.items()),
        graph_key(function.graph),
        tuple([(value.name, sharding_of(value)) for value in values]),
        tuple([(node.name, stage_of(node)) for node in nested_nodes(function)]),
    )
