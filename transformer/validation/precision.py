"""How coarsely a model rounds, and where it turns a rounding error into a jump."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from shardwright.graph.nodes import bodies, reads
from shardwright.graph.values import stored
from shardwright.validation.comparing import epsilon_of
from shardwright.validation.excerpts import name_of

_QUANTIZERS = {
    *("QuantizeLinear", "DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"),
}
_STEPS = {
    *("Round", "Floor", "Ceil", "Sign", "ArgMax", "ArgMin", "TopK", "Hardmax", "NonZero", "Mod"),
    *("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal", "NonMaxSuppression"),
    *("MoE", "QMoE", "Bernoulli", "Multinomial", "ThresholdedRelu", "Shrink", "Unique"),
}
_PACKED = {"MatMulNBits", "MatMulInteger", "DequantizeLinear", "GatherBlockQuantized"}
_SIZES_ONLY = {"Shape", "Size", "RandomNormalLike", "RandomUniformLike", "EyeLike"}


def _epsilon(dtype: ir.DataType | None) -> float:
    return epsilon_of(dtype.numpy()) if dtype is not None and dtype.is_floating_point() else 0.0


def _cast_to(node: ir.Node) -> ir.DataType | None:
    if (node.domain, node.op_type) == ("stablehlo", "convert"):
        return node.outputs[0].dtype
    to = node.attributes.get("to") if node.op_type == "Cast" else None
    return ir.DataType(to.value) if to and to.value in list(ir.DataType) else None


def _nested(node: ir.Node) -> Iterator[ir.Node]:
    yield node
    for body in bodies(node):
        yield from body.all_nodes()


def quantizes(node: ir.Node) -> bool:
    """Whether a node rounds its operand to 8 bits or fewer."""
    if node.op_type == "MatMulNBits":
        return node.attributes.get_int("accuracy_level", 0) == 4
    to = _cast_to(node)
    return node.op_type in _QUANTIZERS or (_epsilon(to) > 0.1)


def jumps(node: ir.Node) -> bool:
    """Whether the least change in a node's operands can change its result by a whole step."""
    return any(
        quantizes(inner)
        or inner.op_type in _STEPS
        or ((to := _cast_to(inner)) is not None and not to.is_floating_point())
        for inner in _nested(node)
    )


def varying(graph: ir.Graph) -> set[ir.Value]:
    """The values that depend on the contents of the inputs, and not only on their sizes."""
    found = set(graph.inputs)
    for node in graph:
        if node.op_type not in _SIZES_ONLY and not found.isdisjoint(reads(node)):
            found.update(node.outputs)
    return found


class Precision:
    """What a model's types and ops say about its rounding."""

    def __init__(self, model: ir.Model) -> None:
        graph, live = model.graph, varying(model.graph)
        on_data = [n for node in graph if live.intersection(node.outputs) for n in _nested(node)]
        self.quantizes_activations = any(map(quantizes, on_data))
        self.is_quantized = self.quantizes_activations or any(
            node.op_type in _PACKED for node in graph.all_nodes()
        )
        self.has_integer_kernels = any(n.op_type.startswith(("QLinear", "QGemm")) for n in on_data)
        self.storage = 0.0
        """The epsilon of the coarsest weights."""
        self.arithmetic = {name_of(value): _epsilon(value.dtype) for value in graph.inputs}
        """For each value, the epsilon of the coarsest type that the data passed through."""
        for node in graph:
            epsilon = 0.0
            for inner in _nested(node):
                weights = (stored(value) for value in inner.inputs)
                self.storage = max(
                    [self.storage, *(_epsilon(w.dtype) for w in weights if w is not None)]
                )
                if live.intersection(node.outputs) and not quantizes(inner):
                    epsilon = max(epsilon, _epsilon(_cast_to(inner)))
            if node.op_type not in _SIZES_ONLY:
                epsilon = max([epsilon, *(self.arithmetic.get(name_of(v), 0) for v in reads(node))])
            self.arithmetic.update((name_of(value), epsilon) for value in node.outputs)
        self.coarsest = max(self.arithmetic.values(), default=0.0)
