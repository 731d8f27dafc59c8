"""Finding a pattern at a node, however the model's opset and exporter spell it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import onnx_ir as ir

from shardwright.graph.definitions import newest_inputs
from shardwright.graph.internals import is_value
from shardwright.graph.nodes import input_names, is_random, opset
from shardwright.graph.shapes.sizes import BROADCASTING_OPS
from shardwright.graph.values import constant
from shardwright.rewriting.patterns import (
    Call,
    Pattern,
    Result,
    Term,
    Variable,
    children,
    is_number,
)
from shardwright.rewriting.settings import read_setting, same_setting, unexpected_setting

Bound = dict[Any, Any]
"""The node of each `Call` so far, and the value or number of each `Variable`."""

COMMUTATIVE = frozenset(
    {"Add", "Mul", "And", "Or", "Xor", "Equal", "Max", "Min", "Sum", "Mean"}
    | {"BitwiseAnd", "BitwiseOr", "BitwiseXor"}
)


class Matcher:
    """One search. When it finds nothing, `miss` says what stopped its most complete attempt."""

    def __init__(self, pattern: Pattern) -> None:
        self._pattern = pattern
        self.miss, self.nearness = "", -1

    def matches(self, node: ir.Node) -> Iterator[tuple[Bound, list[ir.Value]]]:
        """Each way in which the pattern fits with its root here, and the values to replace."""
        outputs = self._pattern.outputs
        for rooted in self._node(self._pattern.root.call, node, {}):
            if len(outputs) == 1 and outputs[0].index < len(node.outputs):
                yield rooted, [node.outputs[outputs[0].index]]
                continue
            for bound in self._others(outputs, node, rooted):
                pairs = [(bound[output.call].outputs, output.index) for output in outputs]
                values = [results[index] for results, index in pairs if index < len(results)]
                if len(set(values)) == len(outputs) and all(v.graph is node.graph for v in values):
                    yield bound, values
                else:
                    self._fail(bound, f"it does not have {len(outputs)} different results")

    def _fail(self, bound: Bound, reason: str) -> None:
        if len(bound) > self.nearness:
            self.miss, self.nearness = reason, len(bound)

    def _others(self, outputs: Sequence[Result], root: ir.Node, bound: Bound) -> Iterator[Bound]:
        """Match the results that do not lie above the root, among readers of what does."""
        call = next((output.call for output in outputs if output.call not in bound), None)
        if call is None:
            yield bound
            return
        self._fail(bound, f"no {call.op_type} reads the same operands")
        for node in _candidates(call, bound) or ():
            for extended in self._node(call, node, bound):
                yield from self._others(outputs, root, extended)

    def _node(self, call: Call, node: ir.Node, bound: Bound) -> Iterator[Bound]:
        if (seen := bound.get(call)) is node:
            yield bound
            return
        # An exporter may have computed the same thing twice.
        if seen is not None and not _computes_the_same(call, node, seen):
            return self._fail(bound, f"{node.name!r} and {seen.name!r} may give different results")
        bound = {call: node, **bound}
        operands, settings, mentioned = _spelled(call, opset(node))
        if not call.open and (extra := unexpected_setting(node, len(operands), mentioned)):
            return self._fail(bound, f"{node.name!r} has {extra}, which the pattern does not")
        pairs = []
        for name, wanted in settings:
            found = read_setting(node, name)
            if isinstance(wanted, Result):
                pairs.append((wanted, found))
            elif isinstance(wanted, Variable):
                if (extended := self._bind(wanted, found, bound)) is None:
                    return None
                bound = extended
            elif wanted is not ... and not same_setting(node, name, found, wanted):
                reason = f"{node.name!r} has {name}={_shown(found)}, not {wanted}"
                return self._fail(bound, reason)
        values = tuple(node.inputs)
        given = values + (None,) * (len(operands) - len(values))
        yield from self._all([*zip(operands, given, strict=False), *pairs], node, bound)
        commutes = call.op_type in COMMUTATIVE and not call.domain
        if commutes and len(operands) == 2 == len(values) and values[0] is not values[1]:
            yield from self._all([*zip(operands, values[::-1], strict=True), *pairs], node, bound)

    def _all(self, pairs: list[tuple[Any, Any]], reader: ir.Node, bound: Bound) -> Iterator[Bound]:
        for index, (wanted, value) in enumerate(pairs):
            if not isinstance(wanted, Result):
                if (extended := self._leaf(wanted, value, reader, bound)) is None:
                    return
                bound = extended
                continue
            call = wanted.call
            node = value.producer() if is_value(value) else None
            if node is None or node.op_type != call.op_type or node.domain != call.domain:
                source = f"a result of {node.op_type}" if node is not None else "no node's result"
                reason = f"{_shown(value)} is {source}, where the pattern has {call.op_type}"
                return self._fail(bound, reason)
            if value.index() != wanted.index:
                return self._fail(bound, f"{value.name!r} is another result of its {call.op_type}")
            for extended in self._node(call, node, bound):
                yield from self._all(pairs[index + 1 :], reader, extended)
            return
        yield bound

    def _leaf(
        self, wanted: Any, value: ir.Value | None, reader: ir.Node, bound: Bound
    ) -> Bound | None:
        if wanted is ... or (wanted is None and value is None):
            return bound
        if wanted is None or value is None:
            self._fail(bound, f"{reader.name!r} has other operands than the pattern")
            return None
        if is_number(wanted) and _raises_rank(value, reader):
            self._fail(bound, f"{value.name!r} adds dimensions to the result of {reader.name!r}")
            return None
        if isinstance(wanted, Variable):
            return self._bind(wanted, value, bound)
        if not _holds(value, wanted):
            self._fail(bound, f"{_shown(value)} is not the constant {wanted}")
            return None
        return bound

    def _bind(self, variable: Variable, found: Any, bound: Bound) -> Bound | None:
        if variable.scalar:
            array = constant(found) if is_value(found) else np.asarray(found)
            if found is None or array is None or array.size != 1:
                reason = f"{variable.name} is {_shown(found)}, which is no constant of one element"
                self._fail(bound, reason)
                return None
            found = array.item()
        if variable not in bound:
            return {**bound, variable: found}
        if _interchangeable(bound[variable], found):
            return bound
        both = f"{_shown(bound[variable])} and {_shown(found)}"
        self._fail(bound, f"{variable.name} would be both {both}")
        return None


@lru_cache(maxsize=4096)
def _spelled(
    call: Call, version: int
) -> tuple[tuple[Any, ...], tuple[tuple[str, Any], ...], frozenset[str]]:
    """A call's operands and settings at one opset, and the names of all that it speaks of."""
    formals = input_names(call.op_type, version, call.domain)
    latest = newest_inputs(call.op_type) if not call.domain else ()
    operands, settings = list(call.operands), dict(call.settings)
    for index, name in reversed(list(enumerate(latest[: len(operands)]))):
        literal_axes = name == "axes" and not isinstance(operands[index], Term)
        if index == len(operands) - 1 and (index >= len(formals) or literal_axes):
            settings[name] = operands.pop()
    return tuple(operands), tuple(settings.items()), frozenset(settings)


def _computes_the_same(call: Call, node: ir.Node, other: ir.Node) -> bool:
    """Whether two nodes that both fit a call agree in all that the call leaves open."""
    if call.open or any(x is ... for x in (*call.operands, *call.settings.values())):
        return False
    ours, theirs = ({k: a.value for k, a in n.attributes.items()} for n in (node, other))
    return ours == theirs and not is_random(node)


def _candidates(call: Call, bound: Bound) -> list[ir.Node] | None:
    """The nodes that a call could be, given what is bound; None if nothing bound leads to it."""
    if call in bound:
        return [bound[call]]
    options = []
    for child in children(call):
        if isinstance(child, Result) and (nodes := _candidates(child.call, bound)) is not None:
            options.append([value for node in nodes for value in node.outputs])
        elif isinstance(bound.get(child), ir.Value):
            options.append([bound[child]])
    if not options:
        return None
    readers = min(([n for v in values for n in v.consumers()] for values in options), key=len)
    return [node for node in readers if (node.domain, node.op_type) == (call.domain, call.op_type)]


def _raises_rank(value: ir.Value, reader: ir.Node) -> bool:
    """Whether a constant such as [[1.0]] may do more to its reader's result than 1.0 would."""
    if not value.shape or reader.op_type not in BROADCASTING_OPS:
        return False
    others = (x.shape for x in reader.inputs if x is not None and x is not value)
    return not any(shape is not None and len(shape) >= len(value.shape) for shape in others)


def _holds(value: ir.Value, literal: Any) -> bool:
    array, wanted = constant(value), np.asarray(literal)
    if array is None or (array.size != 1 if wanted.ndim == 0 else array.shape != wanted.shape):
        return False
    if value.dtype is None or not value.dtype.is_floating_point():
        return bool((array == wanted).all())
    with np.errstate(over="ignore"):
        rounded = wanted.astype(array.dtype).astype(np.float64)
    # A float32 constant that was computed, such as sqrt(2/pi), may be off in its last bit.
    return bool(np.allclose(array.astype(np.float64), rounded, rtol=2e-7, atol=0, equal_nan=True))


def _interchangeable(a: Any, b: Any) -> bool:
    if not is_value(a) or not is_value(b):
        return bool(a == b)
    if a is b:
        return True
    x, y = constant(a), constant(b)
    if x is None or y is None:
        return False
    return (x.dtype, x.shape, x.tobytes()) == (y.dtype, y.shape, y.tobytes())


def _shown(found: Any) -> str:
    return repr(found.name) if is_value(found) else str(found)
