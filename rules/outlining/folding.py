"""Replacing corresponding sets of nodes by calls of one function, or of one for each sharding."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from shardwright.errors import ShardwrightError
from shardwright.graph import editing
from shardwright.graph.builder import Builder
from shardwright.graph.names import Names
from shardwright.graph.nodes import captured, reads
from shardwright.graph.origins import nested_nodes, nested_values, remember
from shardwright.graph.regions import Regions
from shardwright.graph.repeats import Layer
from shardwright.graph.structure import tensor_key
from shardwright.graph.values import (
    SHARDING,
    SMALL,
    STAGE,
    final_sharding,
    sharding_of,
    stage_of,
    stored,
)
from shardwright.rewriting.scopes import infer_everywhere
from shardwright.rules.inlining import paste

DOMAIN = "shardwright.functions"
_IR_VERSION = 10
"""The first in which a function's values have types, and nodes have metadata."""

Column = tuple[ir.Value, ...]
"""Corresponding values, one of each layer."""


@dataclass(frozen=True)
class _Boundary:
    """What crosses the edge of a group's layers. It does not depend on how they are annotated."""

    inputs: list[Column]
    constants: list[Column]
    """The settings that all layers agree on. They move into the body, where rules can read them."""
    outputs: list[Column]


def fold(model: ir.Model, groups: Sequence[Sequence[Layer]], name: str) -> int:
    """Replace each layer by a call, in place, and return how many there were.

    The layers of a group correspond node by node. All are convex, and no two share a node.
    """
    if not groups:
        return 0
    regions, names = Regions(model.graph), Names.of(model)
    boundaries = [_boundary(layers, regions) for layers in groups]
    function_names = Names(function.name for function in model.functions.values())
    calls: list[tuple[ir.Node, Layer, list[ir.Value]]] = []
    for layers, boundary in zip(groups, boundaries, strict=True):
        base = function_names.fresh(name)
        variants: dict[Hashable, ir.Function] = {}
        for index, layer in enumerate(layers):
            if (key := _annotations(layer, boundary, index)) not in variants:
                own = function_names.fresh(f"{base}_from_{index}") if variants else base
                variants[key] = function = _function(model, own, layers, boundary, index)
                model.functions[function.identifier()] = function
            function = variants[key]
            operands = [column[index] for column in boundary.inputs]
            call = ir.Node(DOMAIN, function.name, operands, num_outputs=len(boundary.outputs))
            call.name = names.fresh(f"{base}_call_{index}")
            if (stage := _common_stage(layer)) is not None:
                call.meta[STAGE] = stage
            body, pairs = list(function), zip(function, boundary.constants, strict=False)
            constants = [(node.outputs[0], column[index]) for node, column in pairs]
            remember(call, body[len(constants) :], layer, constants)
            calls.append((call, layer, [column[index] for column in boundary.outputs]))
    for call, layer, results in calls:
        model.graph.insert_after(layer[-1], call)
        for new, old in zip(call.outputs, results, strict=True):
            editing.inherit(new, old)
            editing.move_uses(old, new)
        for node in layer:
            editing.remove(node)
    editing.remove_if_unused(v for b in boundaries for column in b.constants for v in column)
    _finish(model)
    return len(calls)


def _finish(model: ir.Model) -> None:
    try:
        model.graph.sort()
    except ValueError:
        raise ShardwrightError(
            "two of the scopes each need a result of the other, so they cannot both be calls. "
            "Outline one of them, or a scope that holds both."
        ) from None
    model.opset_imports.setdefault(DOMAIN, 1)
    model.ir_version = max(model.ir_version, _IR_VERSION)
    infer_everywhere(model)


def _columns(rows: Sequence[Sequence[ir.Value]]) -> list[Column]:
    return list(zip(*rows, strict=True))


def _boundary(layers: Sequence[Layer], regions: Regions) -> _Boundary:
    own = set(layers[0])
    read = _columns([[value for node in layer for value in reads(node)] for layer in layers])
    # Two operands are one parameter only if they are one value in every layer.
    outside = [column for column in dict.fromkeys(read) if column[0].producer() not in own]
    # Before opset 9 a Constant cannot hold integers.
    can_hold = all(node.domain or (node.version or 0) >= 9 for node in own)
    constants = [column for column in outside if can_hold and _is_setting(column)]
    used = {value for layer in layers for value in regions.of(layer).outputs}
    made = _columns([[value for node in layer for value in node.outputs] for layer in layers])
    moved = set(constants)
    inputs = [column for column in outside if column not in moved]
    return _Boundary(inputs, constants, [c for c in made if not used.isdisjoint(c)])


def _is_setting(column: Column) -> bool:
    """Whether the values are one scalar, or one short list of integers, and not a weight."""
    keys = set()
    for value in column:
        tensor = stored(value)
        if tensor is None or any(final_sharding(value).dims):
            return False
        if tensor.size != 1 and (tensor.dtype != ir.DataType.INT64 or tensor.nbytes > SMALL):
            return False
        keys.add(tensor_key(tensor))
    return len(keys) == 1


def _common_stage(layer: Layer) -> int | None:
    """A stage that all of a layer is on goes on the call, so that stages share the function."""
    stages = {stage_of(node) for node in layer}
    return stages.pop() if len(stages) == 1 else None


def _stages(layer: Layer) -> list[int | None]:
    on_call = _common_stage(layer) is not None
    return [None if on_call else stage_of(node) for node in layer]


def _annotations(layer: Layer, boundary: _Boundary, index: int) -> Hashable:
    operands = [column[index] for column in (*boundary.inputs, *boundary.constants)]
    return *map(sharding_of, [*operands, *nested_values(layer)]), *_stages(layer)


def _function(
    model: ir.Model, name: str, layers: Sequence[Layer], boundary: _Boundary, index: int
) -> ir.Function:
    """A function with the first layer's names and one layer's annotations. Constants come first."""
    op = Builder(model.opset_imports, Names(), infer=False)
    copies: dict[Column, ir.Value] = {
        **{column: _parameter(column[0]) for column in boundary.inputs},
        **{column: op.constant(stored(column[0])) for column in boundary.constants},
    }
    op.names = Names(value.name for value in nested_values(layers[0]))
    for column, value in copies.items():
        value.name = op.names.fresh(column[0].name or "operand")
    operands, constants = dict(copies), op.take()
    for node in constants:
        node.name = op.names.fresh(f"{node.outputs[0].name}_constant")
    op.names = Names([*(value.name for value in copies.values()), *(n.name for n in constants)])
    for nodes in zip(*layers, strict=True):
        _copy_node(nodes, copies, op)
    body = op.take()

    pairs = [(value, column[index]) for column, value in operands.items()]
    for value, source in [*pairs, *zip(*map(nested_values, (body, layers[index])), strict=True)]:
        value.meta.clear()
        value.metadata_props.clear()
        if (sharding := sharding_of(source)) is not None:
            value.meta[SHARDING] = sharding
    for node, stage in zip(body, _stages(layers[index]), strict=True):
        node.meta.clear()
        node.meta.update({} if stage is None else {STAGE: stage})
    for copy, *sources in zip(*map(nested_nodes, (body, *layers)), strict=True):
        for key, text in list(copy.metadata_props.items()):
            if any(source.metadata_props.get(key) != text for source in sources):
                del copy.metadata_props[key]

    domains = {"", *(node.domain for node in nested_nodes(body))}
    graph = ir.Graph(
        [copies[column] for column in boundary.inputs],
        [copies[column] for column in boundary.outputs],
        nodes=[*constants, *body],
        opset_imports={d: version for d, version in model.opset_imports.items() if d in domains},
    )
    return ir.Function(DOMAIN, name, graph=graph, attributes=[])


def _parameter(actual: ir.Value) -> ir.Value:
    """Inference types an ONNX function from its calls. StableHLO's types are declared."""
    return ir.Value(type=actual.type, shape=actual.shape)


def _copy_node(nodes: Sequence[ir.Node], copies: dict[Column, ir.Value], op: Builder) -> None:
    """Copy the first of these corresponding nodes, reading the copies of what they all read."""
    first = nodes[0]
    outer = [copies[column] for column in _columns([captured(node) for node in nodes])]
    paste(ir.GraphView(captured(first), [], nodes=[first]), outer, op)  # type: ignore[arg-type]
    copy = op.nodes[-1]
    for position, column in enumerate(zip(*(node.inputs for node in nodes), strict=True)):
        copy.replace_input_with(position, copies.get(column))
    copies.update(zip(_columns([node.outputs for node in nodes]), copy.outputs, strict=True))
