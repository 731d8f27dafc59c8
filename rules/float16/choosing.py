"""Which nodes compute in float16, and which of their operands are float16."""

from __future__ import annotations

from collections.abc import Collection, Iterable

import onnx_ir as ir

from shardwright.errors import ShardwrightError, nearest
from shardwright.graph.extraction import module_members
from shardwright.graph.names import matching, values_by_name
from shardwright.graph.nodes import all_graphs, bodies, opset, schema, setting
from shardwright.graph.values import SMALL, stored
from shardwright.rules.opsets.element_types import formal_types, with_formals

_STAY = frozenset(
    {
        *("AffineGrid", "GridSample", "RoiAlign", "MaxRoiPool", "OneHot"),  # they read positions
        *("CumSum", "CumProd", "Det", "DFT", "STFT", "Range", "Unique", "BitCast"),
        *("CausalConvWithState", "LinearAttention"),  # onnxruntime runs them only in float32
        *("QuantizeLinear", "DequantizeLinear", "QLinearMatMul", "QLinearConv"),
    }
)
_PRECISE_OPERANDS = frozenset({"roi", "ratio"})


def named_nodes(model: ir.Model, patterns: Iterable[str]) -> set[ir.Node]:
    """The nodes that globs pick by name, op type, module, result or weight, with their bodies."""
    named = module_members(model.graph)
    for node in model.graph.all_nodes():
        for name in {node.name or node.op_type, node.op_type}:
            named.setdefault(name, []).append(node)
    for name, values in values_by_name(model).items():
        for value in values:
            maker = None if stored(value) is not None else value.producer()
            named.setdefault(name, []).extend([maker] if maker else value.consumers())
    found: set[ir.Node] = set()
    for pattern in patterns:
        if not (nodes := matching(pattern, named)):
            raise ShardwrightError(
                f"--keep-float32 {pattern!r} matches no node, op type, module or value. "
                + nearest(pattern, named)
            )
        found.update(nodes, (n for node in nodes for b in bodies(node) for n in b.all_nodes()))
    return found


def half_operands(model: ir.Model, kept: Collection[ir.Node]) -> dict[ir.Node, set[int]]:
    """The nodes that move to float16, each with the positions of the operands that move too.

    Only what depends on a floating-point input or a weight moves. The rest is positions, sizes and
    masks: little work, and float16 cannot count past 2,048.
    """
    data: set[ir.Value] = set()
    chosen = {}
    for graph in all_graphs(model):
        data.update(v for v in graph.inputs if _is_real(v))
        data.update(v for v in graph.initializers.values() if _is_weight(v))
        for node in graph:
            opaque = node.domain or bodies(node) or any(map(_is_weight, node.outputs))
            if opaque or not data.isdisjoint(node.inputs):
                data.update(v for v in node.outputs if _is_real(v))
                if not opaque and node not in kept and (positions := _movable(node)) is not None:
                    chosen[node] = positions
    return chosen


def _is_real(value: ir.Value) -> bool:
    return value.dtype is None or value.dtype.is_floating_point()


def _is_weight(value: ir.Value) -> bool:
    if (tensor := stored(value)) is None or not tensor.dtype.is_floating_point():
        return False
    return tensor.nbytes > SMALL or sum(size > 1 for size in tensor.shape.numpy()) > 1


def _fuses_into_a_product(transpose: ir.Node) -> bool:
    """Whether it moves the first axis behind the batch axes of a MatMul.

    onnxruntime 1.32 fuses the two. In float16 on the CPU, it then crashes while loading the model.
    """
    order = list(setting(transpose, "perm", ()))
    rotates = len(order) > 2 and order[:-2] == list(range(1, len(order) - 1))
    return rotates and any(user.op_type == "MatMul" for user in transpose.outputs[0].consumers())


def _movable(node: ir.Node) -> set[int] | None:
    definition = schema(node.op_type, opset(node))
    if definition is None or node.op_type in _STAY or "dtype" in node.attributes:
        return None
    if node.op_type == "BatchNormalization" and len(node.outputs) > 1:
        return None  # running statistics move by less than float16 resolves
    if node.op_type == "Transpose" and _fuses_into_a_product(node):
        return None
    operands = list(with_formals(node.inputs, definition.inputs))
    results = list(with_formals(node.outputs, definition.outputs))
    if any(type(value.type) is not ir.TensorType for value, _ in (*operands, *results)):
        return None
    allowed = formal_types(definition)
    variables = {
        formal.type_str
        for value, formal in operands
        if value.dtype == ir.DataType.FLOAT
        and "tensor(float16)" in allowed[formal.type_str]
        and formal.name not in _PRECISE_OPERANDS
    }
    follows = (f.type_str in variables for v, f in results if v.dtype == ir.DataType.FLOAT)
    if node.op_type != "Cast" and not (variables and all(follows)):
        return None
    last = len(definition.inputs) - 1
    return {
        i for i in range(len(node.inputs)) if definition.inputs[min(i, last)].type_str in variables
    }
