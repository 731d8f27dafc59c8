import numpy as np
import onnx_ir as ir
import pytest

import shardwright as sw
from shardwright.formats.onnx_writer import to_proto
from shardwright.graph.names import Names
from tests.support import reference

X = np.array([[1, 2, 3], [4, 5, 6]])


def computed(build, *arrays, opset=20):
    """What onnxruntime makes of the builder's nodes, and the opset that they took."""
    inputs = [
        ir.val(f"x{i}", ir.DataType.from_numpy(x.dtype), x.shape) for i, x in enumerate(arrays)
    ]
    op = sw.Builder({"": opset}, Names(value.name for value in inputs))
    graph = ir.Graph(inputs, [build(op, *inputs)], nodes=op.nodes, opset_imports=op.opsets)
    feeds = {value.name: x for value, x in zip(inputs, arrays, strict=True)}
    return reference(to_proto(ir.Model(graph, ir_version=10)), feeds)[0], op.opset


@pytest.mark.parametrize(
    ("dtype", "other", "common"),
    [
        ("float16", 2, "float16"),
        ("float64", 0.1, "float64"),
        ("int32", 2, "int32"),
        ("int32", 0.5, "float32"),
        ("uint8", 300, "int64"),
        ("int64", [1, 2, 3], "int64"),
        ("float32", X.astype("float16"), "float32"),
        ("float32", X.astype("float64"), "float64"),
        ("float16", X.astype("int64"), "float16"),
        ("int8", X.astype("uint8"), "int16"),
        ("float32", X > 2, "float32"),
    ],
)
def test_numbers_and_mixed_types_in_both_orders(dtype, other, common):
    tensors = [X.astype(dtype), *([other] if isinstance(other, np.ndarray) else [])]
    expected = X.astype(common) - np.asarray(other).astype(common)
    forward, _ = computed(lambda op, x, y=other: op.Sub(x, y), *tensors)
    backward, _ = computed(lambda op, x, y=other: op.Sub(y, x), *tensors)
    np.testing.assert_array_equal(forward, expected, strict=True)
    np.testing.assert_array_equal(backward, -expected, strict=True)


def test_numbers_without_a_tensor_beside_them():
    result, _ = computed(lambda op, c: op.Where(c, 1, 0.5), X > 2)
    np.testing.assert_array_equal(result, np.where(X > 2, 1, 0.5).astype("float32"), strict=True)


@pytest.mark.parametrize("opset", [11, 13, 18])
def test_settings_are_attributes_or_inputs_as_the_opset_has_them(opset):
    x = X.astype("float32")
    result, used = computed(
        lambda op, x: op.Unsqueeze(op.ReduceMax(x, axes=[1], keepdims=False), [0]), x, opset=opset
    )
    assert used == opset
    np.testing.assert_array_equal(result, x.max(1)[None])


def test_a_computed_setting_or_a_new_type_takes_a_later_opset():
    result, used = computed(lambda op, x, a: op.ReduceSum(x, axes=a), X, np.array([0]), opset=11)
    assert (result.tolist(), used) == ([[5, 7, 9]], 13)
    result, used = computed(lambda op, x: op.Max(x, 3), X, opset=11)
    assert (result.tolist(), used) == (np.maximum(X, 3).tolist(), 12)
