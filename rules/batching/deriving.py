"""Batched forms that follow from an op's factor rule: batching is splitting, run backwards.

An op that splits along a factor with no exchange and no change gives, on examples laid end to end
along that factor, their results end to end.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import onnx
import onnx_ir as ir

from shardwright.graph.builder import Builder
from shardwright.graph.names import Names
from shardwright.graph.nodes import opset, schema, setting
from shardwright.graph.shapes.inference import infer_node
from shardwright.graph.shapes.sizes import BROADCASTING_OPS
from shardwright.graph.values import dims, nbytes, ranked
from shardwright.ops.elementwise import broadcasting
from shardwright.ops.factors import FactorRule, Label, labels_of
from shardwright.ops.local import Device, Local
from shardwright.ops.registry import factor_rule, local_form_of
from shardwright.ops.viewpoint import Viewpoint
from shardwright.propagation.choosing import realize
from shardwright.rules.batching.examples import Examples, Held
from shardwright.sharding.layout import even
from shardwright.sharding.mesh import Axis

Axes = list[int | None]
"""For each operand and then each result, the dimension that is one factor, if it has one."""

_HALVES = Axis("examples", 2)


def copy(node: ir.Node, inputs: Sequence[ir.Value | None], op: Builder) -> ir.Node:
    """A node on other operands, which leaves out the same optional results."""
    made = op.copy(node, inputs)
    for new, old in zip(made.outputs, node.outputs, strict=True):
        new.name = new.name if old.name else ""
    return made


def elementwise(node: ir.Node, examples: Examples) -> list[Held] | None:
    """An op whose rule passes every dimension through takes one more dimension as it is."""
    # The other operands of the rest, such as Clip's bounds, need not broadcast.
    broadcasts = not node.domain and node.op_type in BROADCASTING_OPS
    alone = not any(value in examples for value in node.inputs[1:])
    if not (broadcasts or (alone and _is_elementwise(node))):
        return None
    rank = len(ranked(node.outputs[0]))
    inputs = [value and examples.aligned(value, rank) for value in node.inputs]
    return [Held(value) for value in copy(node, inputs, examples.op).outputs]


def _is_elementwise(node: ir.Node) -> bool:
    """Ask the rule about a stand-in, whose sizes are plain and all differ."""
    if local_form_of(node) is not None or not node.inputs:
        return False
    rank = len(ranked(node.inputs[0])) + 1
    shapes = [range(2, 2 + n)[::-1] for n in (rank, *(len(dims(v) or ()) for v in node.inputs[1:]))]
    inputs = [v and ir.val("x", v.dtype, s) for v, s in zip(node.inputs, shapes, strict=True)]
    outputs = [ir.Value(name=value.name) for value in node.outputs]
    stand_in = ir.Node(
        node.domain, node.op_type, inputs, node.attributes, outputs=outputs, version=node.version
    )
    infer_node(stand_in)
    if any(value.name and dims(value) != tuple(shapes[0]) for value in outputs):
        return False
    rule = factor_rule(stand_in)
    restricted = rule.whole or rule.reduced or rule.exchanged
    return not restricted and rule.tensors == broadcasting(stand_in).tensors


def end_to_end(node: ir.Node, examples: Examples, *, as_held: bool = False) -> list[Held] | None:
    """The op itself, on examples laid along a factor that it passes through.

    With `as_held`, only along a factor on which some operand has its examples already.
    """
    rule, tensors = factor_rule(node), (*node.inputs, *node.outputs)
    options = []
    for label, _ in rule.sizes:
        if (axes := _axes(rule, label)) is None:
            continue
        pairs = [(v, axis) for v, axis in zip(tensors, axes, strict=True) if v and v.name]
        if any(axis is None and (v in examples or v.producer() is node) for v, axis in pairs):
            continue
        held = sum(v in examples and examples[v].axis == axis for v, axis in pairs)
        shared = (v for v, axis in pairs if axis is not None and v not in examples)
        repeated = sum(nbytes(v) for v in shared if v.producer() is not node)
        if held or not as_held:
            options.append(((repeated, -held, [axis or 0 for axis in axes]), axes))
    for _, axes in sorted(options, key=lambda option: option[0]):
        if (results := _along(node, axes, examples)) is not None:
            return results
    return None


def _axes(rule: FactorRule, label: Label) -> Axes | None:
    """Where a factor is, if it passes through and is everywhere a dimension of its own."""
    if label in rule.whole or label in rule.reduced or label in rule.exchanged:
        return None
    if any(labels_of(entries).count(label) != entries.count(label) for entries in rule.tensors):
        return None
    return [entries.index(label) if label in entries else None for entries in rule.tensors]


def _along(node: ir.Node, axes: Axes, examples: Examples) -> list[Held] | None:
    axes, inputs = axes.copy(), list(node.inputs)
    broadcasts = not node.domain and node.op_type in (*BROADCASTING_OPS, "MatMul")
    for index, value in enumerate(node.inputs):
        if value is None or (axis := axes[index]) is None:
            continue
        if broadcasts and value not in examples and ranked(value)[axis] == 1:
            axes[index] = None
        else:
            inputs[index] = examples.merged(value, axis)
    made = copy(node, inputs, examples.op)
    results = axes[len(inputs) :]
    for new, old, axis in zip(made.outputs, node.outputs, results, strict=True):
        if old.name and dims(new) != examples.sizes(old, axis):
            return None
    if not _splits_unchanged(made, axes):
        return None
    return [Held(*pair) for pair in zip(made.outputs, results, strict=True)]


def _splits_unchanged(node: ir.Node, axes: Axes) -> bool:
    """Whether a device with a share of just these dimensions would run the node as it is."""
    rule = factor_rule(node)
    label = next((label for label, _ in rule.sizes if _axes(rule, label) == axes), None)
    if label is None or not (choice := realize(rule, {label: even(rule.size(label), _HALVES)})):
        return False
    if (form := local_form_of(node)) is None:
        return True
    device, inputs = _Witness(node), list(node.inputs)
    try:
        made = form(
            Local(device, node, rule, choice.layouts, inputs, choice.operands, choice.results)
        )
        results = [made] if isinstance(made, ir.Value) else list(made)
        return not device.op.nodes and results == list(node.outputs[: len(results)])
    except _Changed:
        return False
    finally:
        device.op.discard()


class _Changed(Exception):
    """A local form does more than copy its node."""


class _Witness(Device):
    """The second of two devices, which objects to all but a faithful copy of one node."""

    def __init__(self, node: ir.Node) -> None:
        self.op = Builder({node.domain: opset(node)}, Names())
        self.place = Viewpoint({_HALVES.name: 1})

    def copy(
        self, node: ir.Node, inputs: Sequence[ir.Value | None], **attributes: Any
    ) -> Sequence[ir.Value]:
        same = list(filter(None, inputs)) == list(filter(None, node.inputs))
        if not same or any(new != _attribute(node, name) for name, new in attributes.items()):
            raise _Changed
        return node.outputs

    def _object(self, *operands: Any, **settings: Any) -> NoReturn:
        raise _Changed

    size = sizes = all_reduce = all_gather = _object


def _attribute(node: ir.Node, name: str) -> Any:
    return setting(node, name, default_of(node, name))


def default_of(node: ir.Node, name: str) -> Any:
    """What the standard takes an attribute to be when it is left out."""
    found = schema(node.op_type, opset(node), node.domain)
    if found is None or name not in found.attributes:
        return None
    default = found.attributes[name].default_value
    return onnx.helper.get_attribute_value(default) if default.type else None
