"""Proving that integers are a range along one axis, from the ops that made them.

Each op says how its result follows from its operands'. Another dialect adds its own ops with
`@progresses`, and gets the same proof.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from shardwright.graph.nodes import NotConstant, axis, permutation, producer, setting
from shardwright.graph.shapes.sizes import needed, slice_ranges
from shardwright.graph.values import Dims, constant, contents, dims
from shardwright.sharding import sizes as sz
from shardwright.sharding.sizes import Size

Pin = tuple[int, int] | None
"""An axis and a position on it, when only that part of a tensor is asked about."""

_MOST_STEPS = 100
MOST_BYTES = 1 << 24
"""Stored indices are read up to this size."""
_WIDE = (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.UINT64, ir.DataType.UINT32)


class Unproved(Exception):
    """The elements may be anything."""


@dataclass(frozen=True)
class Progression:
    """Elements that are `start`, plus each coordinate times its step. A pinned axis has step 0."""

    start: Size
    steps: tuple[Size, ...]

    def counts_along(self, along: int, sizes: Dims) -> bool:
        """Whether each element is its own coordinate on that axis."""
        pairs = enumerate(zip(self.steps, sizes, strict=True))
        return self.start == 0 and all(n == 1 or step == int(d == along) for d, (step, n) in pairs)

    def bounds(self, sizes: Dims) -> tuple[Size, Size]:
        """The least and the greatest element."""
        if not all(map(sz.non_negative, self.steps)):
            raise Unproved
        spans = (step * (size - 1) for step, size in zip(self.steps, sizes, strict=True))
        return self.start, self.start + sz.total(spans)

    def plus(self, other: Progression) -> Progression:
        """The sum of two of one shape."""
        steps = tuple(a + b for a, b in zip(self.steps, other.steps, strict=True))
        return Progression(self.start + other.start, steps)

    def times(self, factor: Size) -> Progression:
        """Every element multiplied."""
        return Progression(self.start * factor, tuple(step * factor for step in self.steps))


class Proof:
    """One walk back through a graph, of bounded length. Its methods raise `Unproved`."""

    def __init__(self) -> None:
        self._steps = 0

    def of(self, value: ir.Value | None, pin: Pin = None) -> Progression:
        """A value's elements."""
        self._steps += 1
        if value is None or value.dtype not in _WIDE or self._steps > _MOST_STEPS:
            raise Unproved
        sizes = needed(value)
        if (array := constant(value, MOST_BYTES)) is not None:
            return fitted(array, pin)
        if (known := contents(value)) is not None and known.size == 1:
            return Progression(known.flat[0], (0,) * len(sizes))
        node = value.producer()
        if node is None or (rule := _RULES.get((node.domain, node.op_type))) is None:
            raise Unproved
        return rule(self, node, pin)

    def moved(
        self, value: ir.Value | None, sources: Sequence[int | None], target: Dims, pin: Pin
    ) -> Progression:
        """A value's elements at another shape, each axis of which is one of its own, or is new."""
        sizes = needed(value)
        kept = [None if d is None or sizes[d] == 1 else d for d in sources]
        source = kept[pin[0]] if pin else None
        if pin and source is not None and sizes[source] != target[pin[0]]:
            raise Unproved
        inner = self.of(value, (source, pin[1]) if pin and source is not None else None)
        # A symbolic size that differs from the target's may be 1, and broadcast.
        pairs = zip(kept, target, strict=True)
        if any(d is not None and inner.steps[d] != 0 and sizes[d] != n for d, n in pairs):
            raise Unproved
        return Progression(inner.start, tuple(0 if d is None else inner.steps[d] for d in kept))

    def broadcast(self, value: ir.Value | None, node: ir.Node, pin: Pin) -> Progression:
        """An operand's elements at the shape of a node's result."""
        target, rank = needed(node.outputs[0]), len(needed(value))
        return self.moved(value, [*[None] * (len(target) - rank), *range(rank)], target, pin)

    def joined(self, node: ir.Node, along: int, pin: Pin) -> Progression:
        """The elements of a node that concatenates its operands."""
        if pin is None or pin[0] != along:
            raise Unproved
        position = pin[1]
        for piece in node.inputs:
            if not isinstance(length := needed(piece)[along], int):
                break
            if position < length:
                return self.of(piece, (along, position))
            position -= length
        raise Unproved


ProgressionRule = Callable[[Proof, ir.Node, Pin], Progression]

_RULES: dict[tuple[str, str], ProgressionRule] = {}


def progresses(*op_types: str, domain: str = "") -> Callable[[ProgressionRule], ProgressionRule]:
    """Register how the elements of ops' results follow from those of their operands."""

    def register(rule: ProgressionRule) -> ProgressionRule:
        _RULES.update({(domain, op_type): rule for op_type in op_types})
        return rule

    return register


def progression(value: ir.Value, pin: Pin = None) -> Progression | None:
    """What a value's elements are on every call, if that can be proved."""
    try:
        return Proof().of(value, pin)
    except (Unproved, NotConstant):
        return None


def fitted(array: np.typing.NDArray[np.integer], pin: Pin) -> Progression:
    """The progression that stored numbers form."""
    numbers = (array.take([pin[1]], pin[0]) if pin else array).astype(np.int64)
    if not numbers.size:
        raise Unproved
    steps = []
    for along in range(numbers.ndim):
        differences = np.diff(numbers, axis=along)
        steps.append(int(differences.flat[0]) if differences.size else 0)
        if (differences != steps[-1]).any():
            raise Unproved
    return Progression(int(numbers.flat[0]), tuple(steps))


def counting(start: Size, step: Size, along: int, rank: int, pin: Pin) -> Progression:
    """A range along one axis."""
    if pin and pin[0] == along:
        return Progression(start + step * pin[1], (0,) * rank)
    return Progression(start, tuple(step if d == along else 0 for d in range(rank)))


@progresses("Range")
def _range(proof: Proof, node: ir.Node, pin: Pin) -> Progression:
    return counting(proof.of(node.inputs[0]).start, proof.of(node.inputs[2]).start, 0, 1, pin)


@progresses("ConstantOfShape")
def _filled(proof: Proof, node: ir.Node, pin: Pin) -> Progression:
    fill = int(setting(node, "value").numpy().item())
    return Progression(fill, (0,) * len(needed(node.outputs[0])))


@progresses("Identity", "Cast", "CastLike", "Expand", "Tile")
def repeated(proof: Proof, node: ir.Node, pin: Pin) -> Progression:
    """The first operand's elements, repeated only along axes on which they are constant."""
    return proof.broadcast(node.inputs[0], node, pin)


@progresses("Reshape", "Squeeze", "Unsqueeze", "Flatten")
def reshaped(proof: Proof, node: ir.Node, pin: Pin) -> Progression:
    """The first operand's elements, if only dimensions of size 1 come and go."""
    source, target = needed(node.inputs[0]), needed(node.outputs[0])
    if [n for n in source if n != 1] != [n for n in target if n != 1]:
        raise Unproved
    long = (d for d, size in enumerate(source) if size != 1)
    return proof.moved(
        node.inputs[0], [None if n == 1 else next(long) for n in target], target, pin
    )


@progresses("Transpose")
def _transposed(proof: Proof, node: ir.Node, pin: Pin) -> Progression:
    return proof.moved(node.inputs[0], permutation(node), needed(node.outputs[0]), pin)


@progresses("Concat")
def _joined(proof: Proof, node: ir.Node, pin: Pin) -> Progression:
    if len(node.inputs) == 1:
        return proof.of(node.inputs[0], pin)
    return proof.joined(node, setting(node, "axis") % len(needed(node.outputs[0])), pin)


@progresses("Slice")
def _sliced(proof: Proof, node: ir.Node, pin: Pin) -> Progression:
    ranges = slice_ranges(node)
    if pin and pin[0] in ranges:
        first, _, step = ranges.pop(pin[0])
        if not isinstance(position := first + step * pin[1], int):
            raise Unproved
        pin = pin[0], position
    inner = proof.of(node.inputs[0], pin)
    start, steps = inner.start, list(inner.steps)
    for along, (first, _, step) in ranges.items():
        start, steps[along] = start + first * steps[along], steps[along] * step
    return Progression(start, tuple(steps))


@progresses("Gather")
def _picked(proof: Proof, node: ir.Node, pin: Pin) -> Progression:
    """One position of one axis, as exporters write `x[..., 0]`."""
    index, sizes = constant(node.inputs[1]), needed(node.inputs[0])
    along = axis(node)
    if pin or index is None or index.ndim or not isinstance(length := sizes[along], int):
        raise Unproved
    inner = proof.of(node.inputs[0], (along, int(index) % max(length, 1)))
    return Progression(inner.start, inner.steps[:along] + inner.steps[along + 1 :])


@progresses("Add")
def added(proof: Proof, node: ir.Node, pin: Pin) -> Progression:
    """The sum of two operands."""
    a, b = (proof.broadcast(value, node, pin) for value in node.inputs)
    return a.plus(b)


@progresses("Sub")
def _subtracted(proof: Proof, node: ir.Node, pin: Pin) -> Progression:
    a, b = (proof.broadcast(value, node, pin) for value in node.inputs)
    return a.plus(b.times(-1))


@progresses("Mul")
def multiplied(proof: Proof, node: ir.Node, pin: Pin) -> Progression:
    """The product of two operands, of which one is the same everywhere."""
    a, b = (proof.broadcast(value, node, pin) for value in node.inputs)
    for varying, uniform in ((a, b), (b, a)):
        if all(step == 0 for step in uniform.steps):
            return varying.times(uniform.start)
    raise Unproved


def _never_below(a: Progression, b: Progression, node: ir.Node) -> bool:
    """Whether no element of `a` is less than any of `b`."""
    sizes = needed(node.outputs[0])
    return sz.at_most(b.bounds(sizes)[1], a.bounds(sizes)[0])


@progresses("Where")
def _wrapped(proof: Proof, node: ir.Node, pin: Pin) -> Progression:
    """`where(i < 0, i + n, i)`, with which exporters allow for negative indices."""
    test = producer(node.inputs[0], "Less")
    if test is None or dims(test.outputs[0]) != dims(node.outputs[0]):
        raise Unproved
    a, b = (proof.broadcast(value, test, pin) for value in test.inputs)
    if not _never_below(a, b, node):
        raise Unproved
    return proof.broadcast(node.inputs[2], node, pin)


@progresses("Clip", "Max", "Min")
def _clamped(proof: Proof, node: ir.Node, pin: Pin) -> Progression:
    """The first operand, where its limits never bind."""
    inner = proof.broadcast(node.inputs[0], node, pin)
    for index, value in enumerate(node.inputs):
        if index and value is not None:
            limit = proof.broadcast(value, node, pin)
            is_floor = node.op_type == "Max" or (node.op_type == "Clip" and index == 1)
            if not _never_below(*((inner, limit) if is_floor else (limit, inner)), node):
                raise Unproved
    return inner
