"""Making a model report the largest magnitude of each of its float32 values, in branches too."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from shardwright.graph.builder import Builder
from shardwright.graph.names import Names
from shardwright.graph.nodes import all_values, bodies, producer
from shardwright.graph.values import stored
from shardwright.rules.float16.constants import LARGEST, SMALLEST_NORMAL

_FLOAT = ir.DataType.FLOAT


def is_at_risk(value: ir.Value, magnitude: float) -> bool:
    """Whether a value that got so large, or only so large, should not be float16.

    Real inputs go further than the few that are tried, and a power goes further still.
    """
    square = producer(value, "Mul")
    is_power = producer(value, "Pow", "Exp") or (square and len(set(square.inputs)) == 1)
    return magnitude > LARGEST / (64 if is_power else 2) or 0 < magnitude < SMALLEST_NORMAL


def add_range_output(model: ir.Model) -> tuple[str, list[ir.Value]]:
    """Add an output with one finite magnitude for each value. Return its name and those values."""
    vector, values = _measured(model.graph, model, Names.of(model))
    model.graph.outputs.append(vector)
    assert vector.name is not None
    return vector.name, values


def _measured(graph: ir.Graph, model: ir.Model, names: Names) -> tuple[ir.Value, list[ir.Value]]:
    op = Builder(model.opset_imports, names, infer=False)
    values = [
        value
        for value in all_values(graph)
        if value.name and value.type == ir.TensorType(_FLOAT) and stored(value) is None
    ]
    zero, infinity = op.constant(0.0), op.constant(math.inf)
    parts, greatest = [_zeros(op, 0)], _column_maxima(op, 1)
    # onnxruntime schedules depth first from the last node back. Adding the first value's nodes
    # last has each value measured, and freed, as soon as it is made.
    for value in reversed(values):
        size = op.Abs(value)
        parts.append(greatest(op.Where(op.Less(size, infinity), size, zero)))
    parts.reverse()
    for node in graph:
        if (inner := _from_bodies(node, model, names)) is not None:
            node.resize_outputs(len(node.outputs) + 1)
            node.outputs[-1].name = names.fresh("ranges")
            parts.append(_column_maxima(op, len(inner))(node.outputs[-1]))
            values += inner
    return _finish(graph, op, parts), values


def _from_bodies(node: ir.Node, model: ir.Model, names: Names) -> list[ir.Value] | None:
    """Give a node's bodies one more output: a vector from an If, one a turn from a loop."""
    lists_outputs = {"scan_output_axes", "scan_output_directions"} & node.attributes.keys()
    if node.domain or node.op_type not in ("If", "Loop", "Scan") or lists_outputs:
        return None
    measured = [_measured(body, model, names) for body in bodies(node)]
    if not any(values for _, values in measured):
        return None
    for body, (own, _) in zip(bodies(node), measured, strict=True):
        op = Builder(model.opset_imports, names, infer=False)
        parts = [own if vector is own else _zeros(op, len(values)) for vector, values in measured]
        body.outputs.append(_finish(body, op, parts))
    return [value for _, values in measured for value in values]


def _zeros(op: Builder, *shape: int) -> ir.Value:
    return op.constant(np.zeros(shape, np.float32))


def _column_maxima(op: Builder, columns: int) -> Callable[[ir.Value], ir.Value]:
    """Builds the maximum of each column. A row of zeros keeps it defined for an empty value."""
    shape, floor = op.constant([-1, columns]), _zeros(op, 1, columns)
    return lambda value: op.ReduceMax(
        op.Concat(op.Reshape(value, shape), floor, axis=0), axes=[0], keepdims=0
    )


def _finish(graph: ir.Graph, op: Builder, parts: list[ir.Value]) -> ir.Value:
    vector = op.Concat(*parts, axis=0)
    vector.type, vector.shape = ir.TensorType(_FLOAT), ir.Shape([None])
    graph.extend(op.nodes)
    return vector
