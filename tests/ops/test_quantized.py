import numpy as np
import onnx
import pytest

from tests.ops.each_dimension import integers, split_each_dimension
from tests.splitting import assert_same_when_split, kinds
from tests.support import parse

SCALAR = {"s": np.float32(0.02), "z": np.uint8(121), "t": np.float32(0.5)}
COLUMNS = {
    "w": integers(np.uint8, 8, 6),
    "ws": np.linspace(0.01, 0.03, 6, dtype=np.float32),
    "wz": integers(np.uint8, 6),
}
X = {"x": integers(np.uint8, 2, 5, 8)}


def test_integer_product():
    text = "(uint8[2,5,8] x) => (int32[2,5,6] y) { y = MatMulInteger(x, w, z, wz) }"
    model = parse(text, z=SCALAR["z"], w=COLUMNS["w"], wz=COLUMNS["wz"])
    assert split_each_dimension(model, X) == {"x:0", "x:1", "x:2", "w:0", "w:1", "wz:0"}


def test_integer_product_with_zero_points_for_each_matrix():
    text = "(uint8[2,5,8] x) => (int32[2,5,6] y) { y = MatMulInteger(x, w, , z) }"
    model = parse(text, w=integers(np.int8, 2, 8, 6), z=integers(np.int8, 2, 1, 6) // 4)
    assert split_each_dimension(model, {"x": X["x"] // 4}) >= {"w:0", "w:1", "w:2", "z:0", "z:2"}


def test_requantized_product():
    text = "(uint8[2,5,8] x) => (uint8[2,5,6] y) { y = QLinearMatMul(x, s, z, w, ws, wz, t, z) }"
    free = split_each_dimension(parse(text, **SCALAR, **COLUMNS), X)
    assert free == {"x:0", "x:1", "w:1", "ws:0", "wz:0"}


def test_quantized_gemm():
    text = """(uint8[8,5] x) => (uint8[5,6] y) {
        y = com.microsoft.QGemm<transA=1>(x, s, z, w, ws, wz, b, t, z) }"""
    model = parse(text, **SCALAR, **COLUMNS, b=integers(np.int16, 6).astype(np.int32))
    assert split_each_dimension(model, {"x": X["x"][0].T}) == {"x:1", "w:1", "ws:0", "wz:0", "b:0"}


@pytest.mark.parametrize("scales", ["s, ws", "ws, s"])
def test_scaled_product(scales):
    text = f"""(uint8[2,5,8] x) => (float[2,5,6] y) {{
        y = com.microsoft.MatMulIntegerToFloat(x, w, {scales}, z, z, b) }}"""
    model = parse(text, s=SCALAR["s"], z=SCALAR["z"], w=COLUMNS["w"], ws=COLUMNS["ws"], b=(6,))
    assert split_each_dimension(model, X) == {"x:0", "x:1", "x:2", "w:0", "w:1", "ws:0", "b:0"}


@pytest.mark.parametrize("opset", [11, 21])
def test_dynamic_quantization_uses_the_global_range(opset):
    text = (
        "(float[n,7] x) => (uint8[n,7] y, float s, uint8 z) { y, s, z = DynamicQuantizeLinear(x) }"
    )
    x = np.random.default_rng(0).normal(size=(5, 7)).astype(np.float32)
    inputs = [x * np.arange(5, dtype=np.float32)[:, None], abs(x) + 1, -abs(x), 0 * x, x[:1], x[:0]]
    for spec in ("dp, _", "dp, tp"):
        parts = assert_same_when_split(
            parse(text, opset),
            *({"x": each} for each in inputs),
            tolerance=0,
            mesh={"dp": 3, "tp": 2},
            shard={"x": spec},
        )
        assert [(step.kind, step.bytes) for step in parts.collectives] == [("all_reduce", 8)]


def test_dynamic_product():
    text = """(float[n,5,8] x) => (float[n,5,6] y) {
        y = com.microsoft.DynamicQuantizeMatMul(x, w, ws, wz, b) }"""
    model = parse(text, **COLUMNS, b=(6,))
    assert len(split_each_dimension(model, n=3)) == 8
    assert kinds(assert_same_when_split(model, mesh={"tp": 2}, shard={"w": "_, tp"})) == []


@pytest.mark.parametrize(
    ("node", "shape", "free"),
    [
        ("QLinearAdd(x, s, z, v, s, z, t, z)", "2,5,8", "x:0 x:1 x:2 v:0"),
        ("QLinearMul(x, s, z, v, s, z, t, z)", "2,5,8", "x:0 x:1 x:2 v:0"),
        ("QLinearSigmoid(x, s, z, s, z)", "2,5,8", "x:0 x:1 x:2"),
        ("QLinearLeakyRelu(x, s, z, s, z)", "2,5,8", "x:0 x:1 x:2"),
        ("QLinearSoftmax<axis=1, opset=13>(x, s, z, s, z)", "2,5,8", "x:0 x:2"),
        ("QLinearSoftmax<axis=1, opset=11>(x, s, z, s, z)", "2,5,8", "x:0"),
        ("QLinearConcat<axis=-2>(t, z, x, s, z, x, t, z)", "2,10,8", "x:0 x:2"),
        ("QLinearGlobalAveragePool(x, s, z, s, z)", "2,5,1", "x:0 x:1"),
        ("QLinearGlobalAveragePool<channels_last=1>(x, s, z, s, z)", "2,1,8", "x:0 x:2"),
        ("QLinearAveragePool<kernel_shape=[3]>(x, s, z, s, z)", "2,5,6", "x:0 x:1"),
    ],
)
def test_other_quantized_ops(node, shape, free):
    weights = {**SCALAR, **({"v": integers(np.uint8, 8)} if " v," in node else {})}
    model = parse(
        f"(uint8[2,5,8] x) => (uint8[{shape}] y) {{ y = com.microsoft.{node} }}", **weights
    )
    assert split_each_dimension(model, X) == set(free.split())


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize(
    ("result", "node"),
    [("int32", "ConvInteger<{}>(x, w, z, z)"), ("uint8", "QLinearConv<{}>(x,s,z,w,ws,z,t,z,b)")],
)
def test_quantized_convolutions(result, node, groups):
    node = node.format(f"group={groups}, pads=[1,1,1,1]")
    weights = {"w": integers(np.uint8, 6, 4 // groups, 3, 3), "b": np.arange(6, dtype=np.int32)}
    weights |= {**SCALAR, "ws": COLUMNS["ws"]}
    model = parse(f"(uint8[2,4,h,6] x) => ({result}[2,6,h,6] y) {{ y = {node} }}", **weights)
    feeds = [{"x": integers(np.uint8, 2, 4, height, 6)} for height in (7, 1, 2)]
    assert split_each_dimension(model, feeds[0], h=7) >= {"x:0", "w:0"}
    parts = assert_same_when_split(model, *feeds, mesh={"tp": 3}, shard={"x": "_, _, tp, _"})
    assert "all_gather" not in kinds(parts)


def test_a_qdq_group_stays_in_one_segment(tmp_path):
    text = """(float[3,8] x) => (float[3,8] y) {
        q = QuantizeLinear(x, s, z)  a = DequantizeLinear(q, s, z)  b = DequantizeLinear(q, s, z)
        w1 = DequantizeLinear<axis=1>(w, ws, wz)  w2 = DequantizeLinear(v, s, z)
        h = MatMul(a, w1)  hq = QuantizeLinear(h, t, z)  hd = DequantizeLinear(hq, t, z)
        o = MatMul(hd, w2)  oq = QuantizeLinear(o, t, z)  od = DequantizeLinear(oq, t, z)
        y = Add(od, b) }"""
    model = parse(text, **SCALAR, **COLUMNS, v=integers(np.uint8, 6, 8))
    parts = assert_same_when_split(model, mesh={"tp": 2}, shard={"w": "_, tp"})
    assert kinds(parts) == ["all_reduce"]
    parts.save(tmp_path / "out")
    for path in (tmp_path / "out").rglob("*.onnx"):
        graph = onnx.load(path).graph
        dequantized = {n.output[0] for n in graph.node if n.op_type == "DequantizeLinear"}
        assert dequantized and dequantized.isdisjoint(value.name for value in graph.output)
