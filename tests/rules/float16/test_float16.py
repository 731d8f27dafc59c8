import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import shardwright as sw
from shardwright.api.converting import convert_with_record
from shardwright.formats.onnx_writer import to_proto
from tests.support import assert_close, parse, random_feeds, reference, shardwright

HALF, SINGLE = onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT

MLP = """(float[n,16] x) => (float[n,16] y, float[n,32] h) {
    ["/up/MatMul"] h = MatMul(x, w1)
    ["/act/Relu"] r = Relu(h)
    ["/down/MatMul"] y = MatMul(r, w2)
}"""

ATTENTION = """(float[n,6,8] x, int64[n,1,6] attention_mask) => (float[n,6,8] y) {
    k = Transpose<perm=[0,2,1]>(x)
    q = MatMul(x, w)
    scores = MatMul(q, k)
    seen = Cast<to=1>(attention_mask)
    hidden = Sub(one, seen)
    bias = Mul(hidden, lowest)
    masked = Add(scores, bias)
    p = Softmax(masked)
    y = MatMul(p, x)
}"""


def halved(model, **options):
    result = convert_with_record(model, float16=True, **options)
    proto = to_proto(result.model)
    onnx.checker.check_model(proto, full_check=True)
    assert [v.type for v in proto.graph.input] == [v.type for v in model.graph.input]
    assert [(v.name, v.type.tensor_type.elem_type) for v in proto.graph.output] == [
        (v.name, v.type.tensor_type.elem_type) for v in model.graph.output
    ]
    return proto, result.float16


def assert_survives(proto, model, feeds, tolerance=1e-2):
    """onnxruntime's CPU computes float16 in float32, which hides overflow. NumPy does not."""
    expected = reference(model, feeds)
    assert_close(reference(proto, feeds), expected, tolerance)
    assert_close(ReferenceEvaluator(proto).run(None, feeds), expected, tolerance)


def weight_types(proto):
    return {weight.name: weight.data_type for weight in proto.graph.initializer}


def attention():
    lowest = np.finfo(np.float32).min
    return parse(ATTENTION, w=np.eye(8, dtype=np.float32) / 4, one=np.float32(1), lowest=lowest)


def test_weights_are_halved_behind_the_same_interface():
    model = parse(MLP, w1=(16, 32), w2=(32, 16))
    proto, record = halved(model)
    assert weight_types(proto) == {"w1": HALF, "w2": HALF}
    assert [node.op_type for node in proto.graph.node].count("Cast") == 3
    assert (record.converted_nodes, record.clamped, record.kept_float32) == (3, [], [])
    assert_survives(proto, model, random_feeds(model))


@pytest.mark.parametrize("glob", ["/down/*", "down", "w2", "y"])
def test_keep_float32_takes_nodes_modules_weights_and_values(glob):
    model = parse(MLP, w1=(16, 32), w2=(32, 16))
    proto, _ = halved(model, keep_float32=glob)
    assert weight_types(proto) == {"w1": HALF, "w2": SINGLE}
    assert_survives(proto, model, random_feeds(model))


def test_a_glob_that_matches_nothing_is_refused():
    with pytest.raises(sw.ShardwrightError, match="Did you mean 'MatMul'"):
        sw.convert(parse(MLP, w1=(16, 32), w2=(32, 16)), float16=True, keep_float32="Matmul")


def test_a_mask_stays_finite_even_where_it_hides_a_whole_row():
    model = attention()
    proto, record = halved(model)
    assert [(c.value, c.after) for c in record.clamped] == [("lowest", -1e4)]
    feeds = random_feeds(model, n=2) | {"attention_mask": np.int64([[[1, 1, 1, 0, 0, 0]]] * 2)}
    assert_survives(proto, model, feeds)
    feeds["attention_mask"][0] = 0
    assert np.isfinite(ReferenceEvaluator(proto).run(None, feeds)[0]).all()


def test_a_large_constant_that_is_no_mask_is_not_clamped():
    text = "(float[n,4] x) => (float[n,4] y) { a = Mul(x, up)  b = Div(a, down)  y = MatMul(b, w) }"
    model = parse(text, up=np.float32(1e9), down=np.float32(2e9), w=(4, 4))
    proto, record = halved(model)
    assert record.clamped == []
    assert weight_types(proto) == {"up": SINGLE, "down": SINGLE, "w": HALF}
    assert_survives(proto, model, random_feeds(model))


NORM = "big = Mul(x, gain)  s = Mul(big, big)  m = ReduceMean(s, a)  r = Sqrt(m)  {} = Div(big, r)"


@pytest.mark.parametrize(
    "nodes",
    [
        NORM.format("z"),
        f"""z = If(c) <then_branch = yes () => (float[n,4] p) {{ {NORM.format("p")} }},
                       else_branch = no () => (float[n,4] q) {{ q = Neg(x) }}>""",
        f"""z = Loop(two, c, x) <body = turn (int64 i, bool go, float[n,4] v)
                => (bool on, float[n,4] p) {{ on = Identity(go)  {NORM.format("p")} }}>""",
    ],
    ids=["plain", "if", "loop"],
)
def test_values_that_overflow_stay_float32(nodes):
    text = f"(float[n,4] x, bool c) => (float[n,4] y) {{ {nodes}  y = MatMul(z, w) }}"
    model = parse(text, gain=np.float32(900), a=np.int64([-1]), two=np.int64(2), w=(4, 4))
    proto, record = halved(model)
    assert {"Mul", "ReduceMean", "Sqrt"} <= {kept.op for kept in record.kept_float32}
    assert weight_types(proto)["w"] == HALF
    assert_survives(proto, model, random_feeds(model) | {"c": np.array(True)})


def test_an_epsilon_does_not_vanish():
    text = "(float[n,4] x) => (float[n,4] y) { a = Abs(x)  d = Add(a, eps)  y = Div(x, d) }"
    model = parse(text, eps=np.float32(1e-12))
    proto, _ = halved(model)
    assert_survives(proto, model, {"x": np.float32([[0, 1, -2, 0]])})


def test_positions_are_not_rounded():
    text = """(float[n,2] x, int64[n,1] position) => (float[n,2] y) {
        p = Cast<to=1>(position)  angle = Mul(p, frequency)  c = Cos(angle)  y = Mul(x, c) }"""
    model = parse(text, frequency=np.float32([1, 0.3337]))
    proto, _ = halved(model)
    assert_survives(
        proto, model, random_feeds(model, n=2) | {"position": np.int64([[4097], [70001]])}
    )


def test_casts_and_fixed_types_are_repaired():
    text = """(double[1,1,4,4] d) => (float[1,1,8,8] y, int64[1,1,8,8] sign) {
        x = Cast<to=1>(d)  same = Cast<to=1>(x)  m = MatMul(same, w)
        y = Resize(m, , scales)  s = Sign(y)  sign = Cast<to=7>(s) }"""
    model = parse(text, w=(4, 4), scales=np.float32([1, 1, 2, 2]))
    proto, _ = halved(model)
    assert weight_types(proto) == {"w": HALF, "scales": SINGLE}
    assert_survives(proto, model, random_feeds(model))


def test_the_command_reports_clamps_and_the_error(tmp_path):
    onnx.save(attention(), source := tmp_path / "model.onnx")
    outcome = shardwright("convert", source, "-o", tmp_path / "half.onnx", "--float16", "--json")
    assert outcome.code == 0, outcome.err
    assert outcome.json["float16"]["clamped"][0]["value"] == "lowest"
    assert 0 < outcome.json["validation"]["outputs"][0]["max_abs_error"] < 0.1
    strict = shardwright("convert", source, "-o", tmp_path / "b.onnx", "--float16", "--rtol", 1e-7)
    assert strict.code == 1 and not (tmp_path / "b.onnx").exists()
    assert "--keep-float32" in strict.err


def test_a_transposed_batch_loads_at_the_default_level(tmp_path):
    """PyTorch's attention and recurrent layers export this. A crash must not end the test run."""
    text = """(float[3,6,16] x, float[3,2,6,16] z) => (float[6,3,16] y, float[2,6,16,16] u) {
        t = Transpose<perm=[1,0,2]>(x)
        y = MatMul(t, w1)
        s = Transpose<perm=[1,2,3,0]>(z)
        u = MatMul(s, w2)
    }"""
    model = parse(text, w1=(16, 16), w2=(3, 16))
    proto, _ = halved(model)
    assert {weight.data_type for weight in proto.graph.initializer} == {HALF}
    assert_survives(proto, model, random_feeds(model))
    onnx.save(proto, tmp_path / "half.onnx")
    load = "import onnxruntime; onnxruntime.InferenceSession('half.onnx')"
    assert subprocess.run([sys.executable, "-c", load], cwd=tmp_path, check=False).returncode == 0
