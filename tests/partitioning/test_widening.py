import ml_dtypes
import numpy as np
import onnx
import pytest

import shardwright as sw
from models import served, tiny
from tests.splitting import assert_same_when_split
from tests.support import parse, reference

BFLOAT16 = ml_dtypes.bfloat16


@pytest.mark.parametrize("shard", [{"w": "tp, _"}, {"w": "tp, _", "y": "_, tp"}])
def test_float16_parts_that_overflow_or_cancel_add_up_in_float32(shard):
    model = parse(
        "(float16[1,4] x) => (float16[1,2] y) { y = MatMul(x, w) }",
        w=np.float16([[60000, 2048], [60000, 1], [-60000, -2048], [-59968, 0]]),
    )
    feeds = {"x": np.ones((1, 4), np.float16)}
    assert reference(model, feeds)[0].tolist() == [[32, 1]]
    assert_same_when_split(model, feeds, tolerance=0, mesh={"tp": 2}, shard=shard)


def narrowed(model, dtype):
    """A copy of a float32 model with every weight, constant, input and output in another type."""
    narrow = onnx.ModelProto.FromString(model.SerializeToString())
    constants = [a.t for node in narrow.graph.node for a in node.attribute if a.HasField("t")]
    for tensor in (*narrow.graph.initializer, *constants):
        if tensor.data_type == onnx.TensorProto.FLOAT:
            array = np.clip(onnx.numpy_helper.to_array(tensor), -6e4, 6e4).astype(dtype)
            tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
    for port in (*narrow.graph.input, *narrow.graph.output):
        if port.type.tensor_type.elem_type == onnx.TensorProto.FLOAT:
            port.type.tensor_type.elem_type = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return narrow


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16])
def test_a_half_precision_transformer_splits_validates_and_runs(dtype, tmp_path):
    wide = tiny.transformer(cache=True)
    model, feeds = narrowed(wide, dtype), tiny.tokens(2, 5)
    parts = sw.partition(model, devices=2)
    parts.save(tmp_path / "out")
    total = sum(len(weight.raw_data) for weight in model.graph.initializer)
    assert max(device.weight_bytes for device in parts.summary.devices) < 0.55 * total
    assert sw.validate(model, tmp_path / "out").passed
    with sw.Session(tmp_path / "out", threads=1) as session, session.request() as request:
        (logits,) = request.run(None, feeds)
    empty = {port.name: np.zeros((2, 4, 0, 16), np.float32) for port in wide.graph.input[2:]}
    expected = reference(wide, feeds | empty)[0]
    assert logits.dtype == dtype
    bound = 4 * float(ml_dtypes.finfo(dtype).eps) * abs(expected).max()
    np.testing.assert_allclose(logits.astype(np.float32), expected, atol=bound)


def test_bfloat16_in_casts_constants_and_branches(tmp_path):
    text = """(float[4] x, bool c) => (bfloat16[4] y, float[4] back) {
        narrow = Cast<to=16>(x)  back = Cast<to=1>(narrow)  shape = Shape(x)
        y = If(c) <then_branch = a () => (bfloat16[4] t) {
                       two = Constant<value=bfloat16 {16384}>()  t = Mul(narrow, two) },
                   else_branch = b () => (bfloat16[4] e) {
                       ones = ConstantOfShape<value=bfloat16[1] {16256}>(shape)
                       e = Add(ones, w) }> }"""
    model, x = parse(text, w=np.arange(4).astype(BFLOAT16)), np.float32([1.001, 3.3, -7, 1e30])
    sw.partition(model, mesh={"tp": 2}, shard={"x": "tp"}).save(tmp_path / "out")
    with sw.Session(tmp_path / "out", threads=1) as session:
        doubled, back = session.run(None, {"x": x, "c": np.array(True)})
        counted, _ = session.run(None, {"x": x, "c": np.array(False)})
    np.testing.assert_array_equal(back, x.astype(BFLOAT16).astype(np.float32))
    assert doubled.astype(np.float32).tolist() == (2 * back).tolist()
    assert counted.astype(np.float32).tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16])
@pytest.mark.parametrize("options", [{}, {"experts": 4}, {"int4": True}], ids=str)
def test_fused_ops_in_half_precision(options, dtype, tmp_path):
    model = narrowed(served.decoder(**options), dtype)
    sw.partition(model, devices=2).save(tmp_path / "out")
    assert sw.validate(model, tmp_path / "out").passed
