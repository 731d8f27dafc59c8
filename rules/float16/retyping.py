"""Changing the types of values where they are, so that they keep their names, and adding Casts."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np
import onnx_ir as ir

from shardwright.graph.builder import Builder
from shardwright.graph.names import Names
from shardwright.graph.nodes import all_graphs, all_values
from shardwright.graph.values import stored
from shardwright.rules.float16.choosing import half_operands
from shardwright.rules.float16.constants import store

_SINGLE, _HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
_TAKES_ANY_TYPE = ("Cast", "Shape", "Size")


def to_float16(model: ir.Model, kept: Collection[ir.Node] = ()) -> None:
    """Move a model, with shapes inferred and no functions, to float16 except for the `kept` nodes.

    The inputs and outputs of the model, and of each branch and loop body, keep their types.
    """
    halved = half_operands(model, kept)
    op = Builder(model.opset_imports, Names.of(model))
    singles = [
        (graph, value)
        for graph in all_graphs(model)
        for value in all_values(graph)
        if type(value.type) is ir.TensorType and value.dtype == _SINGLE and value.name
    ]
    for graph, value in singles:
        uses = [use for use in value.uses() if not _takes_any_type(use.node)]
        narrow = [use for use in uses if use.idx in halved.get(use.node, ())]
        wide = [use for use in uses if use.idx not in halved.get(use.node, ())]
        tensor = stored(value)
        if tensor is not None and narrow and not wide and not value.is_graph_output():
            store(value, _halved(tensor))
        elif value.producer() not in halved:
            if narrow:
                _cast(graph, value, _HALF, narrow, op)
            continue
        value.type = ir.TensorType(_HALF)
        if wide or value.is_graph_output():
            _hand_over_output(graph, value, _cast(graph, value, _SINGLE, wide, op), op.names)
    for node in halved:
        if node.op_type == "Cast":
            _repair_cast(node)


def _takes_any_type(node: ir.Node) -> bool:
    return node.op_type in _TAKES_ANY_TYPE and not node.domain


def _halved(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """The tensor in float16, converted only when it is written."""

    def converted() -> ir.TensorProtocol:
        return ir.Tensor(tensor.numpy().astype(np.float16))

    return ir.LazyTensor(converted, _HALF, ir.Shape(tensor.shape.numpy()), name=tensor.name)


def _cast(
    graph: ir.Graph,
    value: ir.Value,
    dtype: ir.DataType,
    uses: Sequence[tuple[ir.Node, int]],
    op: Builder,
) -> ir.Value:
    """One Cast of a value, right after it is made, for all of these uses."""
    result, node = op.Cast(value, to=dtype), op.nodes.pop()
    result.name = op.names.fresh(f"{value.name}_{dtype.numpy().name}")
    if (maker := value.producer()) is not None:
        node.meta.update(maker.meta)
        graph.insert_after(maker, node)
    else:
        graph.insert_before(graph[0], node)
    for user, index in uses:
        user.replace_input_with(index, result)
    return result


def _hand_over_output(graph: ir.Graph, half: ir.Value, single: ir.Value, names: Names) -> None:
    """If a value is an output, its Cast back to float32 takes its place and its name."""
    if not half.is_graph_output():
        return
    half.name, single.name = names.fresh(f"{half.name}_float16"), half.name
    single.shape, single.doc_string = half.shape, half.doc_string
    single.meta.update(half.meta)
    single.metadata_props.update(half.metadata_props)
    for index, output in enumerate(graph.outputs):
        if output is half:
            graph.outputs[index] = single


def _repair_cast(node: ir.Node) -> None:
    (operand,), (result,) = node.inputs, node.outputs
    assert operand is not None and result.dtype is not None
    if operand.dtype == result.dtype:
        node.op_type = "Identity"
        node.attributes.clear()
    else:
        node.attributes.add(ir.AttrInt64("to", result.dtype))
