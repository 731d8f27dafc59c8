"""Reading a node: its settings, wherever its opset keeps them, and all that it reads."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Any

import onnx
import onnx_ir as ir

from shardwright.graph.internals import listed
from shardwright.graph.values import constant, ranked

RANDOM_OPS = frozenset(
    {
        *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
        *("Bernoulli", "Multinomial"),
    }
)
_GRAPH_TYPES = frozenset({ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS})


class NotConstant(Exception):
    """A setting is an input that is computed at run time, or a function's attribute."""


class Link(ir.Node):
    """Stands for the passing of values into or out of a node's body. It belongs to no graph."""

    def __init__(
        self, owner: ir.Node, sources: Sequence[ir.Value | None], targets: Sequence[ir.Value]
    ) -> None:
        super().__init__("", owner.op_type, [], num_outputs=0, name=owner.name)
        # Set afterwards, so that the values do not take the link for a user or a producer.
        self.owner, self._inputs, self._outputs = owner, tuple(sources), tuple(targets)


@cache
def schema(op_type: str, version: int, domain: str = "") -> onnx.defs.OpSchema | None:
    """The standard's definition of an op at that opset."""
    try:
        return onnx.defs.get_schema(op_type, version, domain)
    except onnx.defs.SchemaError:
        return None


@cache
def input_names(op_type: str, version: int, domain: str = "") -> tuple[str, ...]:
    """The names that the standard gives an op's inputs."""
    found = schema(op_type, version, domain)
    return tuple(formal.name for formal in found.inputs) if found else ()


def opset(node: ir.Node) -> int:
    """The version of its domain that a node follows. Loading and building both record it."""
    return node._version or 1


def operand(node: ir.Node, index: int) -> ir.Value | None:
    """An optional input."""
    return node._inputs[index] if index < len(node._inputs) else None


def setting(node: ir.Node, name: str, default: Any = None) -> Any:
    """The attribute or the constant input of that name, as Python numbers, lists or text.

    Raises `NotConstant` if it is given, but its value is not known here.
    """
    if (attribute := node._attributes.data.get(name)) is not None:
        if attribute.is_ref():
            raise NotConstant(name)
        return list(attribute.value) if isinstance(attribute.value, tuple) else attribute.value
    names = input_names(node.op_type, opset(node), node.domain)
    if name not in names or (value := operand(node, names.index(name))) is None:
        return default
    if (array := constant(value)) is None:
        raise NotConstant(name)
    return array.tolist()


def axis(node: ir.Node, default: int = 0, name: str = "axis") -> int:
    """An axis of the first operand, counted from the front."""
    index = int(setting(node, name, default))
    return index + len(ranked(node.inputs[0])) if index < 0 else index


def permutation(node: ir.Node) -> list[int]:
    """A Transpose's `perm`, with the default filled in."""
    perm: list[int] | None = setting(node, "perm")
    return list(range(len(ranked(node.inputs[0]))))[::-1] if perm is None else perm


def producer(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """The node that makes a value, if it is one of these standard ops."""
    node = value._producer if value is not None else None
    return node if node is not None and node._op_type in op_types and not node._domain else None


def bodies(node: ir.Node) -> list[ir.Graph]:
    """A node's subgraphs."""
    found: list[ir.Graph] = []
    for attribute in node._attributes.data.values():
        if attribute._type in _GRAPH_TYPES and not attribute.is_ref():
            graphs = attribute.value
            found += graphs if attribute.type == ir.AttributeType.GRAPHS else [graphs]
    return found


def captured(node: ir.Node) -> list[ir.Value]:
    """The values from outside a node that its subgraphs read, in the order of first use."""
    found: dict[ir.Value, None] = {}
    for body in bodies(node):
        read = [*(value for inner in body for value in reads(inner)), *body.outputs]
        own = {*body.inputs, *body.initializers.values(), *(o for n in body for o in n.outputs)}
        found.update((value, None) for value in read if value not in own)
    return list(found)


def reads(node: ir.Node) -> list[ir.Value]:
    """Everything that a node needs: its inputs, and what its subgraphs capture."""
    inputs = [value for value in node._inputs if value is not None]
    return inputs + captured(node) if node._attributes.data and bodies(node) else inputs


def is_random(node: ir.Node) -> bool:
    """Whether a node may give different results for the same operands."""
    if node.op_type == "Dropout" and (training := operand(node, 2)) is not None:
        mode = constant(training)
        return mode is None or bool(mode.any())
    if node._op_type in RANDOM_OPS:
        return True
    return bool(inner := bodies(node)) and any(is_random(n) for body in inner for n in body)


def subgraphs(nodes: Iterable[ir.Node]) -> list[ir.Graph]:
    """The bodies of these nodes, without those inside them."""
    holders = {
        node: None
        for node in nodes
        for attribute in node._attributes.data.values()
        if attribute._type in _GRAPH_TYPES
    }
    return [body for node in holders for body in bodies(node)]


def nested_graphs(graph: ir.Graph) -> list[ir.Graph]:
    """A graph, and all that it holds at any depth; each before those inside it."""
    return [graph, *(inner for body in subgraphs(listed(graph)) for inner in nested_graphs(body))]


def all_graphs(model: ir.Model) -> Iterator[ir.Graph]:
    """The main graph, the functions' bodies, and all their subgraphs; outer ones first."""
    pending = [model.graph, *(function.graph for function in model.functions.values())]
    for graph in pending:
        yield graph
        pending += subgraphs(listed(graph))


def all_nodes(model: ir.Model) -> list[ir.Node]:
    """The nodes of `all_graphs`."""
    return [node for graph in all_graphs(model) for node in listed(graph)]


def all_values(graph: ir.Graph) -> list[ir.Value]:
    """The values that one graph defines."""
    weights = [value for value in graph.initializers.data.values() if not value._is_graph_input]
    return [*graph.inputs, *weights, *[v for node in listed(graph) for v in node._outputs]]


def graph_values(graph: ir.Graph) -> list[ir.Value]:
    """The values of a graph and of all its subgraphs."""
    return [value for each in nested_graphs(graph) for value in all_values(each)]


def model_values(model: ir.Model) -> list[ir.Value]:
    """The values of `all_graphs`, so those of the functions too."""
    return [value for graph in all_graphs(model) for value in all_values(graph)]


def stamp_versions(model: ir.Model) -> None:
    """Record on every node the opset that it follows."""
    scopes = [(model.graph, model.opset_imports)]
    scopes += [(f.graph, model.opset_imports | f.opset_imports) for f in model.functions.values()]
    for graph, versions in scopes:
        for node in (nodes := listed(graph)):
            node._version = versions.get(node._domain)
        scopes += [(body, versions) for body in subgraphs(nodes)]
