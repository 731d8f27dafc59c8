"""If, Loop and Scan whose course is the same for all examples: their bodies are batched instead."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_ir as ir

from shardwright.graph.nodes import bodies, operand, setting
from shardwright.graph.values import dims, shape_of
from shardwright.rules.batching.examples import Examples, Held

BatchBody = Callable[[ir.Graph, Examples], bool]
"""Batches a body's nodes in place, and says whether all of its results can be stacked."""


def through_bodies(node: ir.Node, examples: Examples, batch_body: BatchBody) -> list[Held] | None:
    """A control flow node's results, unless the examples may take different ways through it."""
    steering = {"If": 1, "Loop": 2, "Scan": 0}.get("" if node.domain else node.op_type)
    if steering is None or any(operand(node, index) in examples for index in range(steering)):
        return None
    op = examples.op
    inputs = [*node.inputs[:steering], *map(examples.stacked, node.inputs[steering:])]
    made = op.copy(node, node.inputs)
    # A Loop's body takes the trip and the condition first, and gives the condition first.
    skipped = (2, 1) if node.op_type == "Loop" else (0, 0)
    if not all(_stack(body, skipped, examples, batch_body) for body in bodies(made)):
        return None
    for index, value in enumerate(inputs):
        made.replace_input_with(index, value)
    if node.op_type == "Scan":
        scanned = setting(node, "num_scan_inputs")
        collected = len(node.outputs) - len(node.inputs) + scanned
        _shift_axes(made, "scan_input_axes", scanned)
        _shift_axes(made, "scan_output_axes", collected)
    results = []
    for index, (new, old) in enumerate(zip(made.outputs, node.outputs, strict=True)):
        sizes = [*(dims(old) or ())]
        # A Loop puts its trips in front of what it collects.
        at = int(node.op_type == "Loop" and index >= len(inputs) - steering)
        new.shape = shape_of([*sizes[:at], examples.size, *sizes[at:]])
        results.append(Held(examples.moved(new, at, 0)))
    return results


def _shift_axes(scan: ir.Node, name: str, count: int) -> None:
    axes: Sequence[int] = setting(scan, name, [0] * count)
    if axes:
        scan.attributes[name] = ir.AttrInt64s(name, [a + 1 if a >= 0 else a for a in axes])


def _stack(
    body: ir.Graph, skipped: tuple[int, int], examples: Examples, batch_body: BatchBody
) -> bool:
    """Make a body take and give stacks."""
    if any(dims(value) is None for value in (*body.inputs, *body.outputs)):
        return False
    inner = examples.inside()
    op, formals = inner.op, list(body.inputs)[skipped[0] :]
    for old in formals:
        shape = shape_of(examples.sizes(old, None))
        inner[old] = Held(ir.Value(name=op.names.fresh(f"{old.name}"), type=old.type, shape=shape))
    if not batch_body(body, inner) or any(v in inner for v in body.outputs[: skipped[1]]):
        return False
    for index, old in enumerate(formals, skipped[0]):
        body.inputs[index] = inner[old].tensor
    for index in range(skipped[1], len(body.outputs)):
        body.outputs[index] = op.Identity(inner.stacked(body.outputs[index]))
    body.extend(op.take())
    return True
