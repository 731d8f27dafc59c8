"""A call that outlining made remembers the names and metadata of the nodes it stands for."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import msgspec
import onnx_ir as ir

from shardwright.graph.internals import listed
from shardwright.graph.nodes import all_values, bodies

KEY = "shardwright.origin"


class _Origin(msgspec.Struct):
    """Each table is keyed by the name in the function's body."""

    values: dict[str, str]
    nodes: dict[str, str]
    metadata: dict[str, dict[str, str]]


def nested_nodes(nodes: Iterable[ir.Node]) -> Iterator[ir.Node]:
    """The nodes, each followed by those of its subgraphs."""
    for node in listed(nodes) if type(nodes) is ir.Graph else nodes:
        yield node
        if node._attributes.data:
            for body in bodies(node):
                yield from nested_nodes(body)


def nested_values(nodes: Iterable[ir.Node]) -> Iterator[ir.Value]:
    """All the values that the nodes and their subgraphs define."""
    for node in nested_nodes(nodes):
        yield from node.outputs
        for body in bodies(node):
            yield from (value for value in all_values(body) if value.producer() is None)


def remember(
    call: ir.Node,
    body: Sequence[ir.Node],
    replaced: Sequence[ir.Node],
    constants: Iterable[tuple[ir.Value, ir.Value]],
) -> None:
    """Record on a call how the nodes that it replaces differ from their copies in the body.

    `constants` pairs those that moved into the body with the ones that these nodes read.
    """
    values = [*constants, *zip(nested_values(body), nested_values(replaced), strict=True)]
    origin = _Origin({a.name: b.name for a, b in values if a.name and b.name}, {}, {})
    for copy, node in zip(nested_nodes(body), nested_nodes(replaced), strict=True):
        if copy.name and node.name:
            origin.nodes[copy.name] = node.name
        own = {k: text for k, text in node.metadata_props.items() if k not in copy.metadata_props}
        if copy.name and own:
            origin.metadata[copy.name] = own
    call.metadata_props[KEY] = msgspec.json.encode(origin).decode()


def as_called(function: ir.Function, call: ir.Node) -> ir.Function:
    """For inlining: the function with the names that a call remembers, which the call gives up."""
    try:
        origin = msgspec.json.decode(call.metadata_props.pop(KEY, ""), type=_Origin)
    except msgspec.DecodeError:
        return function
    call.name, copy = None, function.clone()
    for value in nested_values(copy):
        # A result takes its name from the call. Asking for it here would use up another.
        is_result = value.graph is copy.graph and value.is_graph_output()
        value.name = KEY if is_result else origin.values.get(value.name or "", value.name)
    for node in nested_nodes(copy):
        node.metadata_props.update(origin.metadata.get(node.name or "", {}))
        node.name = origin.nodes.get(node.name or "", node.name)
    return copy
