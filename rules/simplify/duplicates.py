"""Computing and storing each thing once."""

from __future__ import annotations

from collections.abc import Hashable

import onnx_ir as ir

from shardwright.graph import editing
from shardwright.graph.builder import Builder
from shardwright.graph.internals import attributes_of, listed
from shardwright.graph.nodes import bodies, is_random, nested_graphs
from shardwright.graph.structure import tensor_key
from shardwright.graph.values import contents, dims, sharding_of, stage_of, stored
from shardwright.rewriting.driver import Rewriter
from shardwright.rewriting.matching import COMMUTATIVE
from shardwright.rewriting.rule import Replacement, rule
from shardwright.rewriting.scopes import Scope, scopes

_PURE_DOMAINS = frozenset({"", "ai.onnx.ml", "stablehlo", "chlo"})
_STABLEHLO_EFFECTS = frozenset(
    {"rng", "custom_call", "infeed", "outfeed", "send", "recv", "optimization_barrier"}
)


def attributes_key(node: ir.Node) -> Hashable:
    """Equal for nodes with the same attributes. Floats compare as text: 0.0 is not -0.0."""

    def key(attribute: ir.Attr) -> Hashable:
        if attribute.is_ref():
            return "reference", attribute.ref_attr_name
        if attribute.type == ir.AttributeType.TENSOR:
            return tensor_key(attribute.value)
        return repr(attribute.value) if attribute.type in _PRINTABLE else id(attribute)

    return frozenset([(name, key(attribute)) for name, attribute in attributes_of(node).items()])


_PRINTABLE = frozenset(
    ir.AttributeType[kind + plural] for kind in ("INT", "FLOAT", "STRING") for plural in ("", "S")
)


def share_constants(model: ir.Model) -> int:
    """Make initializers of Constant nodes where ONNX allows that, and keep one of equal ones."""
    count = 0
    for graph in nested_graphs(model.graph):
        if graph is not model.graph and model.ir_version < 4:
            continue  # An initializer had to be an input then, and a subgraph cannot gain one.
        known: dict[Hashable, ir.Value] = {}
        nodes = [node for node in listed(graph) if node.op_type == "Constant"]
        for value in [*graph.initializers.values(), *(node.outputs[0] for node in nodes)]:
            if (tensor := stored(value)) is None or value.is_graph_output():
                continue
            key = tensor_key(tensor), sharding_of(value)
            if key not in known and value.is_initializer():
                known[key] = value
                continue
            if key not in known:
                known[key] = weight = ir.Value()
                editing.inherit(weight, value)
                weight.const_value = tensor
                graph.register_initializer(weight)
            editing.move_uses(value, known[key])
            editing.remove_if_unused([value])
            count += 1
    return count


def _keys(node: ir.Node) -> list[Hashable]:
    """For a node without subgraphs. Each is shared only by nodes with the same results."""
    domain, op_type, inputs, outputs = node.domain, node.op_type, node.inputs, node.outputs
    if domain not in _PURE_DOMAINS or op_type in _STABLEHLO_EFFECTS or not outputs:
        return []
    if op_type == "Identity" or is_random(node):
        return []
    if op_type == "Constant" and outputs[0].is_graph_output():
        return []  # It would become an Identity, and be folded again.
    results = [(bool(value.name), sharding_of(value)) for value in outputs]
    common = stage_of(node), *results
    operands: Hashable = tuple(inputs)
    # Which of 0.0 and -0.0 Max and Min return depends on the order.
    if len(inputs) == 2 and op_type in COMMUTATIVE and op_type not in ("Max", "Min"):
        operands = frozenset(inputs)
    # StableHLO says some things, such as a reshape's target, only in the result's type.
    declared = tuple((v.dtype, dims(v)) for v in outputs) if domain else ()
    attributes = attributes_key(node) if attributes_of(node) else None
    keys: list[Hashable] = [(domain, op_type, operands, attributes, declared, common)]
    first = outputs[0]
    if len(results) == 1 and inputs and (sizes := contents(first)) is not None:
        keys.append((first.dtype, sizes.shape, tuple(sizes.flat), common))
    return keys


def merge_duplicates(rewriter: Rewriter) -> None:
    """Replace each node that repeats an earlier one, or that reads sizes which one has read."""
    for scope in scopes(rewriter.model):
        _merge_in(scope.graph, scope, rewriter)


def _merge_in(graph: ir.Graph, scope: Scope, rewriter: Rewriter) -> None:
    seen: dict[Hashable, ir.Node] = {}
    earlier: ir.Node | None = None

    @rule("*")
    def merge_duplicates(node: ir.Node, op: Builder) -> Replacement:
        return None if earlier is None else earlier.outputs

    op = rewriter.builder(scope)
    for node in listed(graph):
        for body in (inner := bodies(node)):
            _merge_in(body, scope, rewriter)
        keys = _keys(node) if node.graph is not None and not inner else []
        for key in keys:
            if (earlier := seen.get(key)) is not None and earlier.graph is not None:
                rewriter.attempt(merge_duplicates, node, op, scope)
                break
        else:
            seen.update(dict.fromkeys(keys, node))
