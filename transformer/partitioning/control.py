"""If, Loop and Scan on one device, when something in their bodies is split.

One that holds no collective stays an ONNX node. The executor runs the others.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol

import onnx_ir as ir

from shardwright.graph.builder import Builder
from shardwright.graph.nodes import setting
from shardwright.graph.values import dims, ranked
from shardwright.partitioning.items import Block, Item, Nested
from shardwright.partitioning.steps import Body, Control, Placed, Step
from shardwright.sharding import sizes as sz
from shardwright.sharding.sizes import Size


class Scope(Protocol):
    """What control flow needs of the device whose program is being built."""

    op: Builder

    def value(self, placed: Placed) -> ir.Value: ...
    def declare(self, value: ir.Value, placed: Placed) -> ir.Value: ...
    def sizes(self, sizes: Sequence[Size]) -> ir.Value: ...
    def full(self, shape: ir.Value, fill: int, dtype: ir.DataType) -> ir.Value: ...
    def follow(self, steps: Sequence[Step]) -> None: ...
    def append(self, item: Item) -> None: ...
    def block(
        self, inputs: Sequence[ir.Value], build: Callable[[], Sequence[ir.Value]]
    ) -> Block: ...


def localize_control(scope: Scope, step: Control) -> None:
    """Add a control-flow step to a device's program."""
    operands = [None if placed is None else scope.value(placed) for placed in step.operands]
    if step.node.op_type == "Scan":
        _scan_as_loop(scope, step, [value for value in operands if value is not None])
        return

    def block(body: Body) -> Block:
        inputs = [scope.declare(ir.Value(), placed) for placed in body.inputs]
        return scope.block(inputs, lambda: _run(scope, body))

    blocks = {name: block(body) for name, body in step.bodies.items()}
    results = [scope.declare(ir.Value(), placed) for placed in step.results]
    _add(scope, step.node.op_type, step.node.name, operands, blocks, results)


def _run(scope: Scope, body: Body) -> list[ir.Value]:
    scope.follow(body.steps)
    return [scope.value(placed) for placed in body.outputs]


def _add(
    scope: Scope,
    op_type: str,
    name: str | None,
    operands: Sequence[ir.Value | None],
    blocks: dict[str, Block],
    results: Sequence[ir.Value],
) -> None:
    graphs = []
    for attribute, block in blocks.items():
        if len(nodes := [n for n in block.items if isinstance(n, ir.Node)]) < len(block.items):
            break
        graphs.append((attribute, block, nodes))
    else:
        attributes = [
            ir.AttrGraph(key, ir.Graph(block.inputs, block.outputs, nodes=nodes, name=key))
            for key, block, nodes in graphs
        ]
        scope.append(ir.Node("", op_type, operands, attributes, outputs=results, name=name))
        return
    if_none = []
    for value in blocks["body"].outputs[len(operands) - 1 :] if op_type == "Loop" else ():
        shape = [0, *(size if sz.is_known(size) else 0 for size in dims(value) or ())]
        if_none.append(scope.full(scope.sizes(shape), 0, value.dtype or ir.DataType.FLOAT))
    scope.append(Nested(list(operands), blocks, list(results), if_none))


def _scan_as_loop(scope: Scope, step: Control, operands: list[ir.Value]) -> None:
    op, node, body = scope.op, step.node, step.bodies["body"]
    scanned = setting(node, "num_scan_inputs")
    states = len(operands) - scanned
    axes = setting(node, "scan_input_axes", [0] * scanned)
    backwards = setting(node, "scan_input_directions", [0] * scanned)
    trips = op.Gather(op.Shape(operands[states]), axes[0])
    trip = ir.val(op.names.fresh("trip"), ir.DataType.INT64, [])
    going = ir.val(op.names.fresh("going"), ir.DataType.BOOL, [])

    def one_trip() -> list[ir.Value]:
        for value, placed, along, reverse in zip(
            operands[states:], body.inputs[states:], axes, backwards, strict=True
        ):
            at = op.Unsqueeze(op.Sub(op.Sub(trips, 1), trip) if reverse else trip, axes=[0])
            scope.declare(
                op.Squeeze(op.Slice(value, at, op.Add(at, 1), [along]), axes=[along]), placed
            )
        return [going, *_run(scope, body)]

    carried = [scope.declare(ir.Value(), placed) for placed in body.inputs[:states]]
    block = scope.block([trip, going, *carried], one_trip)
    results = [ir.Value(name=op.names.fresh("scan"), type=p.value.type) for p in step.results]
    _add(scope, "Loop", node.name, [trips, None, *operands[:states]], {"body": block}, results)
    stacks = len(results) - states
    axes = [0] * states + setting(node, "scan_output_axes", [0] * stacks)
    backwards = [0] * states + setting(node, "scan_output_directions", [0] * stacks)
    for value, placed, along, reverse in zip(results, step.results, axes, backwards, strict=True):
        if reverse:
            value = op.Slice(value, [-1], [-(2**63)], [0], [-1])
        if along:
            perm = list(range(1, rank := len(ranked(placed.value))))
            perm.insert(along % rank, 0)
            value = op.Transpose(value, perm=perm)
        scope.declare(op.Identity(value), placed)
