"""Branches and loops. A loop that counts, as `scan` makes, gets a trip count and scan outputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from shardwright.formats.stablehlo.attributes import option
from shardwright.graph import editing
from shardwright.graph.nodes import bodies, reads
from shardwright.graph.values import CONTENTS, Dims, contents, dims, ranked, shape_of
from shardwright.rules.stablehlo.to_onnx.arrays import flip, reshape
from shardwright.rules.stablehlo.to_onnx.emitter import (
    BOOL,
    I32,
    I64,
    Emitter,
    dtype_of,
    operands,
    uniform,
)
from shardwright.rules.stablehlo.to_onnx.lengths import (
    Length,
    entries,
    largest,
    lengths,
    scalar,
    size_of,
    vector,
)
from shardwright.rules.stablehlo.to_onnx.loops import formal
from shardwright.rules.stablehlo.to_onnx.registry import (
    annotated,
    defined_by,
    evaluate,
    literal,
    lowered,
    lowers,
    source,
)
from shardwright.sharding import sizes as sz
from shardwright.sharding.sizes import Size


@lowers("sdy.named_computation")
def named_computation(node: ir.Node, op: Emitter, *xs: ir.Value) -> list[ir.Value]:
    """Its region"""
    (body,) = bodies(node)
    passed = [annotated(op, x, formal) for x, formal in zip(xs, body.inputs, strict=True)]
    return evaluate(op, body, passed)


@lowers("if", "case")
def branch(node: ir.Node, op: Emitter, index: ir.Value) -> list[ir.Value]:
    """If. An index that is out of range takes the last branch"""
    regions = bodies(node)

    def choose(op: Emitter, first: int) -> list[ir.Value]:
        if first == len(regions) - 1:
            return evaluate(op, regions[first], [])
        if (known := uniform(index)) is not None:
            taken = known if node.op_type == "if" else known == first
            return evaluate(op, regions[first], []) if taken else choose(op, first + 1)
        condition = index if node.op_type == "if" else op.Equal(index, first)
        yes, no = Emitter(op, nested=True), Emitter(op, nested=True)
        branches = {
            "then_branch": yes.graph([], evaluate(yes, regions[first], [])),
            "else_branch": no.graph([], choose(no, first + 1)),
        }
        return list(op.If(condition, outputs=len(node.outputs), **branches))

    if not node.outputs:  # Only its refusals matter.
        return [value for region in regions for value in evaluate(op, region, [])]
    return choose(op, 0)


@dataclass(frozen=True)
class _Counter:
    """A carried value that goes up by 1 until it reaches a limit."""

    position: int
    start: Length
    trips: Length


def _counter(node: ir.Node, op: Emitter, varying: Sequence[int]) -> _Counter | None:
    """The loop's counter. The condition has been lowered for the initial values."""
    condition, body = bodies(node)
    test = defined_by(condition.outputs[0], "compare")
    if test is None or option(test, "comparison_direction") != "LT":
        return None
    counted, limit = map(source, operands(test))
    if counted not in condition.inputs or counted.dtype not in (I32, I64):
        return None
    position = condition.inputs.index(counted)
    changing = {condition.inputs[k] for k in varying}
    for inner in condition:
        if changing.intersection(reads(inner)):
            changing.update(inner.outputs)
    step = defined_by(body.outputs[position], "add")
    if limit in changing or step is None or source(operands(step)[0]) is not body.inputs[position]:
        return None
    if (amount := operands(step)[1]).graph is body and not defined_by(amount, "constant"):
        return None
    if literal(op, amount) != 1:
        return None
    (start,), (end,) = entries(op, lowered(op, counted)), entries(op, lowered(op, limit))
    return _Counter(position, start, largest(op, end - start, 0))


def _row_update(node: ir.Node, position: int) -> ir.Node | None:
    """The node that puts a row in a carried value, if the loop does nothing else with the value."""
    condition, body = bodies(node)
    stack, update = (
        body.inputs[position],
        defined_by(body.outputs[position], "dynamic_update_slice"),
    )
    if update is None or update.inputs[0] is not stack or ranked(update.inputs[1])[:1] != (1,):
        return None
    returned = [source(value) for value in body.outputs]
    is_private = len(stack.uses()) == 1 and returned.count(update.outputs[0]) == 1
    is_read = condition.inputs[position].uses() or any(
        user.domain for user in update.outputs[0].consumers()
    )
    return update if is_private and not is_read else None


@lowers("while")
def while_loop(node: ir.Node, op: Emitter, *state: ir.Value) -> list[ir.Value]:
    """Loop, with a trip count and scan outputs where the program is a `scan`"""
    loop = _Loop(node, op, state)
    while not loop.try_body():
        pass
    return loop.results()


class _Loop:
    """Lowers a body on hopeful assumptions, and again without those that turn out unproven."""

    def __init__(self, node: ir.Node, op: Emitter, state: Sequence[ir.Value]) -> None:
        self.op, self.state = op, state
        self.condition, self.body = bodies(node)
        pairs = enumerate(zip(self.body.inputs, self.body.outputs, strict=True))
        self.varying = [k for k, (before, after) in pairs if source(after) is not before]
        (self.enters,) = evaluate(op, self.condition, state)
        self.counter = _counter(node, op, self.varying)
        self.shapes: dict[int, Dims] = {k: ranked(state[k]) for k in self.varying}
        """The sizes that carried values are assumed to keep."""
        self.stacks: dict[int, ir.Node] = {}
        """The values that are assumed to get each of their rows from one trip."""
        self.backwards: set[int] = set()
        if counter := self.counter:
            self.varying.remove(counter.position)
            for k in self.varying:
                update = _row_update(node, k)
                if update and self.shapes[k][0] == size_of(counter.trips) != 0:
                    self.stacks[k] = update

    @property
    def carried(self) -> list[int]:
        return [k for k in self.varying if k not in self.stacks]

    def try_body(self) -> bool:
        """Build `graph`, and say whether all the assumptions held."""
        op = Emitter(self.op, nested=True)
        trip, going = formal(op, "trip", I64), formal(op, "going", BOOL)
        formals = {
            k: formal(op, "state", dtype_of(self.state[k]), self.shapes[k]) for k in self.carried
        }
        arguments = [formals.get(k, initial) for k, initial in enumerate(self.state)]
        turn: Size = sz.unknown()
        if counter := self.counter:
            # Knowing that it is below the trip count spares the body its clamps.
            turn = sz.minimum(turn, size_of(counter.trips) - 1)
            trip.meta[CONTENTS], op.sources[turn] = np.array(turn, object), (trip, None)
            count = trip if counter.start == 0 else op.Add(trip, scalar(op, counter.start))
            arguments[counter.position] = op.cast(count, dtype_of(arguments[counter.position]))
        results = evaluate(op, self.body, arguments)
        rows = {k: self._row(op, k, turn) for k in self.stacks}
        goes_on = going if counter else evaluate(op, self.condition, results)[0]
        changed = [k for k in formals if not self._keeps_sizes(k, results[k])]
        if changed or None in rows.values():
            self.stacks = {k: update for k, update in self.stacks.items() if rows[k] is not None}
            for made in op.nodes:
                editing.detach(made)
            return False
        outputs = [goes_on, *(results[k] for k in formals), *filter(None, rows.values())]
        self.graph = op.graph([trip, going, *formals.values()], outputs)
        return True

    def _keeps_sizes(self, position: int, result: ir.Value) -> bool:
        """Whether the assumed sizes hold after a trip. If not, they are assumed no longer."""
        assumed, initial = self.shapes[position], ranked(self.state[position])
        self.shapes[position] = tuple(
            sz.unknown() if before == first != after else before
            for before, first, after in zip(assumed, initial, ranked(result), strict=True)
        )
        return self.shapes[position] == assumed

    def _row(self, op: Emitter, position: int, turn: Size) -> ir.Value | None:
        _, row, index, *_ = (lowered(op, value) for value in operands(self.stacks[position]))
        count, *rest = self.shapes[position]
        known = contents(index)
        if known is None or list(ranked(row)[1:]) != rest:
            return None
        if known.flat[0] != turn:
            if known.flat[0] != count - 1 - turn:
                return None
            self.backwards.add(position)
        return reshape(op, row, lengths(op, row)[1:])

    def results(self) -> list[ir.Value]:
        """The loop's results, once its body is built."""
        op, results, counter = self.op, list(self.state), self.counter
        if counter:
            dtype = dtype_of(results[counter.position])
            results[counter.position] = scalar(op, counter.start + counter.trips, dtype)
        if not self.varying:
            return results
        start = (scalar(op, counter.trips), op.constant(True)) if counter else (None, self.enters)
        initial = [self.state[k] for k in self.carried]
        made = op.Loop(*start, *initial, body=self.graph, outputs=len(self.varying))
        for k, value in zip([*self.carried, *self.stacks], made, strict=True):
            if k in self.stacks:
                # ONNX's shape inference does not know the number of rows.
                value = op.Reshape(value, vector(op, lengths(op, self.state[k])), allowzero=1)
                value = flip(op, value, [0] if k in self.backwards else [])
            if self.shapes[k] == dims(self.state[k]):
                value.shape = shape_of(self.shapes[k])
            results[k] = value
        return results
