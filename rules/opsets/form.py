"""A node on its way to another opset: its operands and attributes by name, wherever they go."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from shardwright.graph.builder import Builder
from shardwright.graph.definitions import attribute_defaults
from shardwright.graph.nodes import input_names, opset, schema
from shardwright.graph.values import Dims, constant, dims

Results = ir.Value | Sequence[ir.Value]

_REQUIRED = onnx.defs.OpSchema.FormalParameterOption.Single


class Blocked(Exception):
    """A node cannot be said at the target opset. The message says why."""


class Form:
    """What a node is given. Changes edit `given`, and `build` makes the node at the target."""

    def __init__(self, node: ir.Node, op: Builder, target: int) -> None:
        self.node, self.op = node, op
        self.source, self.target = opset(node), target
        names = input_names(node.op_type, self.source)
        self.given: dict[str, Any] = {
            **{name: v for name, v in zip(names, node.inputs, strict=False) if v is not None},
            **{name: attribute.value for name, attribute in node.attributes.items()},
        }
        self._original = dict(self.given)

    @property
    def x(self) -> ir.Value:
        """The first operand."""
        assert self.node.inputs[0] is not None
        return self.node.inputs[0]

    @property
    def sizes(self) -> Dims:
        """The first operand's sizes."""
        if (sizes := dims(self.x)) is None:
            raise Blocked("the rank of its input is not known")
        return sizes

    def known(self, name: str, default: Any = None) -> Any:
        """An attribute or a constant operand as plain Python. A computed one blocks the node."""
        value = self.given.get(name, default)
        if not isinstance(value, ir.Value):
            return list(value) if isinstance(value, tuple) else value
        if dims(value) == (0,):
            return []
        if (array := constant(value, most=1 << 16)) is None:
            raise Blocked(f"its {name!r} is computed at run time, and must be a constant")
        return array.tolist()

    def build(self, op_type: str | None = None) -> Sequence[ir.Value] | None:
        """The node at the target opset, or None if it can stay exactly as it is."""
        node = self.node
        new = schema(op_type or node.op_type, self.target)
        old = schema(node.op_type, self.source)
        assert old is not None
        if new is None or new.deprecated:
            raise Blocked("the op does not exist")
        settings = self._placed(old, new)
        formals = input_names(new.name, self.target)
        for formal in new.inputs:
            if formal.option == _REQUIRED and formal.name not in settings:
                raise Blocked(f"its input {formal.name!r} must be given")
        for name, attribute in new.attributes.items():
            if attribute.required and name not in settings:
                raise Blocked(f"its attribute {name!r} must be given")
        count = max((i + 1 for i, v in enumerate(node.outputs) if v.name), default=1)
        if count > new.max_output:
            raise Blocked(f"it can have only {new.max_output} outputs")
        operands = [settings.pop(name, None) for name in formals]
        operands += node.inputs[len(old.inputs) :]
        while operands and operands[-1] is None:
            operands.pop()
        if op_type is None and self._is_unchanged(operands, settings, new):
            return None
        self.op.opsets[""] = self.target  # a helper node of a later opset is converted in its turn
        return self.op.node(new.name, operands, settings, outputs=count).outputs

    def _placed(self, old: onnx.defs.OpSchema, new: onnx.defs.OpSchema) -> dict[str, Any]:
        """`given` under the target's names, with constants for what has become an attribute."""
        before, after = input_names(old.name, self.source), input_names(new.name, self.target)
        renamed = {
            a: b
            for a, b in zip(before, after, strict=False)
            if a not in after and a not in new.attributes and b not in before
        }
        placed, defaults = {}, attribute_defaults(old.name, self.source)
        for name, value in self.given.items():
            if name in new.attributes:
                placed[name] = value
                if isinstance(value, ir.Value):
                    listed = new.attributes[name].type == onnx.defs.OpSchema.AttrType.INTS
                    numbers = np.ravel(self.known(name)).tolist()
                    placed[name] = numbers if listed else numbers[0]
            elif name in after or name in renamed:
                placed[renamed.get(name, name)] = value
            elif isinstance(value, ir.Value):
                raise Blocked(f"it has no input {name!r}")
            elif self.known(name) != defaults.get(name):
                raise Blocked(f"it cannot have {name}={self.known(name)!r}")
        return placed

    def _is_unchanged(
        self, operands: list[Any], settings: dict[str, Any], new: onnx.defs.OpSchema
    ) -> bool:
        node = self.node
        padded = [*operands, *[None] * (len(node.inputs) - len(operands))]
        return (
            len(padded) == len(node.inputs) <= new.max_input
            and len(node.outputs) <= new.max_output
            and all(a is b for a, b in zip(padded, node.inputs, strict=True))
            and settings.keys() == node.attributes.keys()
            and all(value is self._original[name] for name, value in settings.items())
        )


Change = Callable[[Form], Results | None]
"""Edits a form across one change in an op's definition, or returns the node's whole replacement."""

_CHANGES: dict[tuple[str, bool], list[tuple[int, Change]]] = {}


def _registrar(upwards: bool) -> Callable[..., Callable[[Change], Change]]:
    def at(version: int, *op_types: str) -> Callable[[Change], Change]:
        def register(change: Change) -> Change:
            for op_type in op_types:
                _CHANGES.setdefault((op_type, upwards), []).append((version, change))
            return change

        return register

    return at


up_to = _registrar(upwards=True)
"""`@up_to(13, "Softmax")`: what to do on reaching that opset from an older one."""
down_from = _registrar(upwards=False)
"""`@down_from(13, "Softmax")`: what to do on going below that opset."""


def changes_between(op_type: str, source: int, target: int) -> list[Change]:
    """The changes that an op crosses, in the order of crossing."""
    low, high = sorted((source, target))
    known = _CHANGES.get((op_type, target > source), [])
    crossed = [entry for entry in known if low < entry[0] <= high]
    return [change for _, change in sorted(crossed, key=lambda entry: abs(entry[0] - source))]
