"""Recurrent layers: the inputs' product for all steps at once, then a loop over the steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from shardwright.graph.nodes import input_names, opset, setting
from shardwright.rules.opsets.form import Blocked
from shardwright.rules.stablehlo.from_onnx.control import scan_rows
from shardwright.rules.stablehlo.from_onnx.emitter import Hlo, dtype, shape, type_of
from shardwright.rules.stablehlo.from_onnx.registry import raises


@dataclass
class _Cell:
    """One direction's recurrent weights, and the ways to take a step with them."""

    node: ir.Node
    weights: ir.Value
    bias: ir.Value

    def gates(self, h: Hlo, x: ir.Value) -> list[ir.Value]:
        """Each gate's columns of a matrix."""
        width = shape(self.weights)[1]
        return [h.slice(x, {1: range(i, i + width)}) for i in range(0, shape(x)[1], width)]

    def fed_back(self, h: Hlo, hidden: ir.Value, gates: range) -> ir.Value:
        """What the hidden state adds to these gates."""
        width = shape(hidden)[1]
        rows = {0: range(gates.start * width, gates.stop * width)}
        product = h.dot(hidden, h.slice(self.weights, rows), ([1], [1]))
        return h.add(product, h.slice(self.bias, rows))

    def rnn(self, h: Hlo, hidden: ir.Value, x: ir.Value) -> list[ir.Value]:
        """The next hidden state."""
        return [h.tanh(h.add(x, self.fed_back(h, hidden, range(1))))]

    def gru(self, h: Hlo, hidden: ir.Value, x: ir.Value) -> list[ir.Value]:
        """The next hidden state."""
        *given, new = self.gates(h, x)
        fed = self.gates(h, self.fed_back(h, hidden, range(2)))
        update, reset = map(h.logistic, map(h.add, given, fed))
        if setting(self.node, "linear_before_reset", 0):
            kept = h.multiply(reset, self.fed_back(h, hidden, range(2, 3)))
        else:
            kept = self.fed_back(h, h.multiply(reset, hidden), range(2, 3))
        fresh = h.multiply(h.subtract(1, update), h.tanh(h.add(new, kept)))
        return [h.add(fresh, h.multiply(update, hidden))]

    def lstm(self, h: Hlo, hidden: ir.Value, memory: ir.Value, x: ir.Value) -> list[ir.Value]:
        """The next hidden state and memory."""
        *switches, new = self.gates(h, h.add(x, self.fed_back(h, hidden, range(4))))
        admit, emit, retain = map(h.logistic, switches)
        memory = h.add(h.multiply(retain, memory), h.multiply(admit, h.tanh(new)))
        return [h.multiply(emit, h.tanh(memory)), memory]


_KINDS: dict[str, tuple[Callable[..., list[ir.Value]], list[str], list[str]]] = {
    "RNN": (_Cell.rnn, ["initial_h"], ["Tanh"]),
    "GRU": (_Cell.gru, ["initial_h"], ["Sigmoid", "Tanh"]),
    "LSTM": (_Cell.lstm, ["initial_h", "initial_c"], ["Sigmoid", "Tanh", "Tanh"]),
}
"""Each op's step, the inputs that hold its first state, and its default activations."""


@raises(*_KINDS, wide=True)
def recurrent(node: ir.Node, h: Hlo, *operands: ir.Value | None) -> list[ir.Value]:
    """`while`; refused with sequence lengths, peepholes, `clip` or other activations."""
    names = input_names(node.op_type, opset(node))
    given = {name: x for name, x in zip(names, operands, strict=False) if x is not None}
    _, states, activations = _KINDS[node.op_type]
    direction, batch_first = setting(node, "direction", "forward"), setting(node, "layout", 0)
    backwards = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    extras: list[str] = [name for name in ("sequence_lens", "P") if name in given]
    extras += [name for name in ("clip", "input_forget") if setting(node, name)]
    if setting(node, "activations") not in (None, activations, activations * 2):
        extras.append("activations")
    if extras:
        raise Blocked(f"{extras[0]} is not supported")
    for name in given.keys() & {"X", *states} if batch_first else ():
        given[name] = h.transpose(given[name], (1, 0, 2))
    runs = [_run(node, h, given, index, flipped) for index, flipped in enumerate(backwards)]
    *last, steps = (
        h.concatenate([h.reshape(x, (1, *shape(x))) for x in each], 0)
        for each in zip(*runs, strict=True)
    )
    if batch_first:
        return [h.transpose(steps, (2, 1, 0, 3)), *(h.transpose(x, (1, 0, 2)) for x in last)]
    return [h.transpose(steps, (1, 0, 2, 3)), *last]


def _run(
    node: ir.Node, h: Hlo, given: dict[str, ir.Value], index: int, backwards: bool
) -> Sequence[ir.Value]:
    """One direction's last state, and its hidden state at each step."""

    def own(name: str, sizes: Sequence[int]) -> ir.Value:
        if name not in given:
            return h.full(0, dtype(x), sizes)
        return h.reshape(h.slice(given[name], {0: range(index, index + 1)}), sizes)

    def step(h: Hlo, *values: ir.Value) -> list[ir.Value]:
        state = advance(cell, h, *values)
        return [*state, state[0]]

    x, (advance, states, _) = given["X"], _KINDS[node.op_type]
    (_, rows, width), (_, batch, features) = shape(given["R"]), shape(x)
    biases, flipped = own("B", [2 * rows]), [0] * backwards
    cell = _Cell(node, own("R", (rows, width)), h.slice(biases, {0: range(rows, 2 * rows)}))
    inputs = h.dot(h.reverse(x, flipped), own("W", (rows, features)), ([2], [1]))
    inputs = h.add(inputs, h.slice(biases, {0: range(rows)}))
    initial = [own(name, (batch, width)) for name in states]
    *last, steps = scan_rows(h, initial, [inputs], [type_of(initial[0])], step)
    return [*last, h.reverse(steps, flipped)]
