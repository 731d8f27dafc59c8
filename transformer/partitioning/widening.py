"""Segments compute bfloat16 in float32, since onnxruntime has almost no bfloat16 kernels."""

from __future__ import annotations

import numpy as np
import onnx
import onnx_ir as ir
from onnx import TensorProto, helper, numpy_helper

from shardwright.ops.quantized_blocks import must_stay_stored

_NARROW, _WIDE = TensorProto.BFLOAT16, TensorProto.FLOAT


def as_written(value: ir.Value, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """A stored tensor, made float32 beforehand if its reader could not wait for a Cast."""
    narrow = tensor.dtype == ir.DataType.BFLOAT16
    if not narrow or not any(must_stay_stored(*use) for use in value.uses()):
        return tensor
    shape = ir.Shape(tensor.shape.numpy())
    return ir.LazyTensor(
        lambda: ir.Tensor(tensor.numpy().astype(np.float32)), ir.DataType.FLOAT, shape
    )


def widen_bfloat16(graph: onnx.GraphProto) -> None:
    """Make every bfloat16 value float32. Weights stay narrow on disk, and a Cast still rounds."""
    for info in (*graph.input, *graph.output, *graph.value_info):
        _widen_type(info.type)
    casts: list[tuple[int, onnx.NodeProto]] = []

    def narrow_twin(name: str, position: int) -> str:
        casts.append((position, helper.make_node("Cast", [f"{name}.bfloat16"], [name], to=_WIDE)))
        return f"{name}.bfloat16"

    for tensor in graph.initializer:
        if tensor.data_type == _NARROW:
            tensor.name = narrow_twin(tensor.name, 0)
    for position, node in enumerate(graph.node):
        for attribute in node.attribute:
            names_it = attribute.i == _NARROW
            holds_it = attribute.HasField("t") and attribute.t.data_type == _NARROW
            if (names_it and attribute.name == "to") or (holds_it and node.op_type == "Constant"):
                node.output[0] = narrow_twin(node.output[0], position + 1)
            elif names_it and attribute.name in ("dtype", "output_dtype", "softmax_precision"):
                attribute.i = _WIDE
            elif holds_it:
                wide = numpy_helper.to_array(attribute.t).astype(np.float32)
                attribute.t.CopyFrom(numpy_helper.from_array(wide))
            elif attribute.HasField("g"):
                widen_bfloat16(attribute.g)
    for position, cast in reversed(casts):
        graph.node.insert(position, cast)


def _widen_type(kind: onnx.TypeProto) -> None:
    if kind.HasField("sequence_type"):
        _widen_type(kind.sequence_type.elem_type)
    elif kind.HasField("optional_type"):
        _widen_type(kind.optional_type.elem_type)
    elif kind.tensor_type.elem_type == _NARROW:
        kind.tensor_type.elem_type = _WIDE
