"""Shortcuts past onnx-ir's public API, for what is done to every node many times over.

Its accessors are Python properties, its tables are UserDicts, and reading `meta` creates a store.
The hottest helpers of this package read its slots directly too. No other package does.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, TypeGuard

import onnx_ir as ir

_NOTHING: Mapping[str, Any] = {}


def listed(graph: ir.Graph) -> list[ir.Node]:
    """A graph's nodes as they are now."""
    nodes, box = [], graph._nodes._root.next
    while (node := box.value) is not None:
        nodes.append(node)
        box = box.next
    return nodes


def attributes_of(node: ir.Node) -> Mapping[str, ir.Attr]:
    """A node's attributes, to read."""
    return node._attributes.data


def notes(owner: ir.Value | ir.Node) -> Mapping[str, Any]:
    """A value's or a node's `meta`, to read."""
    return _NOTHING if owner._metadata is None else owner._metadata.data


def forget(owner: ir.Value | ir.Node, key: str) -> Any:
    """Take an entry out of `meta`, if it is there."""
    return None if owner._metadata is None else owner._metadata.data.pop(key, None)


def is_value(thing: object) -> TypeGuard[ir.Value]:
    """Value derives from a protocol, so `isinstance` takes microseconds to say no."""
    return ir.Value in type(thing).__mro__


def use_count(value: ir.Value) -> int:
    """How many operands a value is. `uses()` would copy a list that can be long."""
    return len(value._uses)


def detach_inputs(node: ir.Node) -> None:
    """Leave out all of a node's operands. `replace_input_with` copies them all for each one."""
    for index, value in enumerate(node._inputs):
        if value is not None:
            del value._uses[node, index]  # type: ignore[arg-type]
    node._inputs = (None,) * len(node._inputs)


def move_readers(old: ir.Value, new: ir.Value) -> None:
    """Make every node that reads one value read another."""
    for use in old.uses():
        reader, index = use
        if reader.device_configurations:
            reader.replace_input_with(index, new)
            continue
        reader._inputs = (*reader._inputs[:index], new, *reader._inputs[index + 1 :])
        new._uses[use] = old._uses.pop(use)


def link_before(anchor: ir.Node, nodes: Iterable[ir.Node]) -> None:
    """Put new nodes into a graph. `Graph.insert_before` starts with a slow `isinstance`."""
    graph = anchor._graph
    assert graph is not None
    box = graph._nodes._value_ids_to_boxes[id(anchor)].prev
    for node in nodes:
        box = graph._nodes._insert_one_after(
            box, graph._set_node_graph_to_self_and_assign_names(node)
        )


def unlink(node: ir.Node) -> None:
    """Take a node out of its graph. `Graph.remove` builds a set of all the graph's outputs."""
    assert node._graph is not None
    node._graph._nodes.remove(node)
    node._graph = None
