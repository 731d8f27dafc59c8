"""ONNX raised to StableHLO computes under XLA what onnxruntime computes, or is refused by name."""

import numpy as np
import onnx
import pytest

pytest.importorskip("jax")

import shardwright as sw
from models import real, tiny
from shardwright.api.models import load_with_shapes
from shardwright.formats.stablehlo.xla import XlaProgram
from shardwright.graph.nodes import all_values
from shardwright.graph.values import mesh_of, sharding_of
from shardwright.rules.stablehlo.raising import raise_to_stablehlo
from tests.support import assert_close, parse, random_feeds, reference, shardwright

MLP = """(float[batch, 8] x) => (float[batch, 8] y) {
    h = MatMul(x, up)  a = Relu(h)  y = MatMul(a, down)
}"""


def ints(*values):
    return np.array(values, np.int64)


def raised(proto, **dims):
    model = sw.load(proto)
    raise_to_stablehlo(model, dims)
    return model


def assert_same(proto, feeds=None, tolerance=1e-5, **dims):
    feeds = feeds or random_feeds(proto, **dims)
    model = raised(proto, **dims)
    results = list(XlaProgram(model).run(feeds).values())
    assert_close(results, reference(proto, feeds), tolerance)
    return [node.op_type for node in model.graph]


def one_op(inputs, call, opset=20, result="float", **weights):
    return parse(f"({inputs}) => ({result}[] y) {{ y = {call} }}", opset, **weights)


@pytest.mark.parametrize("options", [{}, {"fused": True}, {"kv_heads": 2}])
def test_a_decoder(options):
    ops = assert_same(tiny.transformer(layers=1, **options), tiny.tokens(2, 5), batch=2, seq=5)
    assert "dot_general" in ops and "Shape" not in ops


OPS = [
    (
        "float[2,4,7,6] x",
        "Conv<group=2, strides=[2,1], dilations=[1,2], pads=[0,1,2,1]>(x, w, b)",
        {"w": (6, 2, 3, 2), "b": (6,)},
    ),
    ("float[1,2,6,6] x", 'Conv<auto_pad="SAME_LOWER", strides=[2,2]>(x, w)', {"w": (3, 2, 1, 1)}),
    ("float[1,2,6] x", 'Conv<auto_pad="SAME_LOWER">(x, w)', {"w": (3, 2, 4)}),
    (
        "float[2,4,5] x",
        "ConvTranspose<group=2, strides=[3], pads=[4,1], output_padding=[2], "
        "dilations=[2]>(x, w, b)",
        {"w": (4, 3, 2), "b": (6,)},
    ),
    (
        "float[1,2,4,4] x",
        'ConvTranspose<auto_pad="SAME_LOWER", strides=[2,2]>(x, w)',
        {"w": (2, 3, 3, 3)},
    ),
    ("float[1,2,4] x", "ConvTranspose<output_shape=[8], strides=[2]>(x, w)", {"w": (2, 3, 3)}),
    (
        "float[1,2,8,7] x",
        "MaxPool<kernel_shape=[3,2], strides=[2,3], pads=[1,0,1,1], ceil_mode=1>(x)",
        {},
    ),
    (
        "float[1,2,8,7] x",
        "AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1, "
        "count_include_pad=1>(x)",
        {},
    ),
    ("float[1,2,8,7] x", "AveragePool<kernel_shape=[3,2], pads=[2,0,1,1]>(x)", {}),
    ("float[2,1,3,4] x, float[5,4,2] z", "MatMul(x, z)", {}),
    ("float[4] x, float[5,4,2] z", "MatMul(x, z)", {}),
    ("float[3,4] x, float[2,5,4,2] z", "MatMul(x, z)", {}),
    ("float[2,3,4] x, float[4] z", "MatMul(x, z)", {}),
    (
        "float[2,3,4] x, float[1,4,5] z, float[5,5] v",
        'Einsum<equation="...ij,...jk,kk->k...">(x, z, v)',
        {},
    ),
    (
        "float[6,5] x",
        "Slice(x, s, e, a, t)",
        {"s": ints(99, -4), "e": ints(-99, 99), "a": ints(0, -1), "t": ints(-4, 3)},
    ),
    ("float[6,5] x", "Slice(x, s, e)", {"s": ints(9), "e": ints(2)}),
    ("float[4,5] x", 'Pad<mode="reflect">(x, p)', {"p": ints(2, -1, 1, 2)}),
    ("float[4,5] x", "Pad(x, p)", {"p": ints(-1, 2, 1, -2)}),
    ("float[4,5] x", "Gather<axis=1>(x, i)", {"i": ints([-1, 0], [2, -5])}),
    ("float[4,5] x, int64[2,7] i", "GatherElements<axis=1>(x, i)", {}),
    ("float[2,3,4,5] x, int64[2,6,2] i", "GatherND<batch_dims=1>(x, i)", {}),
    ("float[4,5] x, int64[6,2] i, float[6,2] u", 'ScatterElements<reduction="add">(x, i, u)', {}),
    ("float[3,5] x", "CumSum<exclusive=1, reverse=1>(x, a)", {"a": np.int64(-1)}),
    ("float[1,2,5,4] x", 'Resize<mode="linear">(x, , s)', {"s": np.float32([1, 1, 1.7, 0.6])}),
    ("float[1,2,5,6] x", "Resize(x, , , s)", {"s": ints(1, 2, 15, 4)}),
    (
        "float[7] x",
        'Resize<coordinate_transformation_mode="asymmetric", '
        'nearest_mode="round_prefer_ceil">(x, , , s)',
        {"s": ints(8)},
    ),
    ("float[2,4,3] x", "HardSwish(x)", {}),
]


@pytest.mark.parametrize(("inputs", "call", "weights"), OPS, ids=[row[1] for row in OPS])
def test_an_op(inputs, call, weights):
    assert_same(one_op(inputs, call, **weights))


@pytest.mark.parametrize(
    "call",
    ["Softmax<axis=1>(x)", "Clip<min=-0.5>(x)", "Pad<pads=[0,1,0,0,0,2], value=3.0>(x)", "Elu(x)"],
)
def test_an_op_of_an_old_opset(call):
    assert_same(one_op("float[2,3,4] x", call, opset=9))


@pytest.mark.parametrize("call", ["Div(x, z)", "Mod(x, z)", "Mod<fmod=1>(x, z)", "Pow(z, two)"])
def test_negative_integers(call):
    proto = one_op("int64[5] x, int64[5] z", call, result="int64", two=np.float32(2))
    assert_same(proto, {"x": ints(7, -7, 7, -7, 6), "z": ints(2, 2, -2, -2, -3)})


@pytest.mark.parametrize("call", ["Softplus(x)", "Sigmoid(x)", "Relu(x)", "Clip(x)", "Tanh(x)"])
def test_extreme_floats(call):
    assert_same(one_op("float[5] x", call), {"x": np.float32([-np.inf, -200, 0, 200, np.inf])})


def test_float16_is_summed_in_float32():
    proto = one_op("float16[4096] x", "ReduceMean(x)", result="float16")
    assert_same(proto, {"x": np.full(4096, 100, np.float16)})


@pytest.mark.parametrize("taken", [True, False])
def test_a_branch_reads_outer_values(taken):
    proto = parse(
        """(bool c, float[3] x) => (float[3] y) {
            d = Neg(x)
            y = If(c) <then_branch = a () => (float[3] p) { p = Mul(d, w) },
                       else_branch = b () => (float[3] q) { q = Elu(x) }>
        }""",
        w=(3,),
    )
    assert "if" in assert_same(proto, {"c": np.array(taken), "x": np.float32([1, -2, 3])})


@pytest.mark.parametrize("most", [0, 2, 50])
def test_a_loop_ends_by_count_or_by_condition(most):
    proto = parse(
        """(int64 n, float[3] x) => (float[3] y) {
            y = Loop(n, yes, x) <body = b (int64 i, bool c, float[3] v) => (bool d, float[3] u) {
                f = Cast<to=1>(i)  t = Add(v, f)  u = Add(t, x)  d = Less(i, four)
            }>
        }""",
        yes=np.True_,
        four=np.int64(4),
    )
    assert "while" in assert_same(proto, {"n": np.array(most), "x": np.float32([1, -2, 3])})


def test_a_scan_along_other_axes_and_backwards():
    proto = parse("""(float[2,3] s, float[2,3,5] x) => (float[2,3] last, float[2,5,3] y) {
        last, y = Scan(s, x) <num_scan_inputs=1, scan_input_axes=[2], scan_input_directions=[1],
            scan_output_axes=[1], scan_output_directions=[1],
            body = b (float[2,3] a, float[2,3] r) => (float[2,3] n, float[2,3] o) {
                n = Add(a, r)  o = Mul(n, r)
            }>
    }""")
    assert_same(proto)


@pytest.mark.parametrize(
    ("kind", "gates", "settings"),
    [("RNN", 1, ""), ("GRU", 3, ""), ("GRU", 3, ", linear_before_reset=1"), ("LSTM", 4, "")],
)
def test_a_recurrent_layer(kind, gates, settings):
    proto = parse(
        f"""(float[5,3,2] x, float[2,3,4] first) => (float[] y, float[] z) {{
            y, z = {kind}<hidden_size=4, direction="bidirectional"{settings}>(x, w, r, b, , first)
        }}""",
        w=(2, 4 * gates, 2),
        r=(2, 4 * gates, 4),
        b=(2, 8 * gates),
    )
    assert_same(proto)


def test_outputs_that_no_op_makes():
    proto = parse("(float[n] x) => (float[n] y, int64[1] s) { y = Dropout(x)  s = Shape(x) }")
    assert_same(proto, n=3)


def test_an_empty_part_of_a_shape():
    assert_same(one_op("float[2,3] x", "Shape<start=2>(x)", result="int64"))


def test_float_positions_of_a_symbolic_length():
    proto = parse(
        """(float[n] x) => (float[n] y) {
            s = Size(x)  f = Cast<to=1>(s)  r = Range(zero, f, one)  y = Add(x, r)
        }""",
        zero=np.float32(0),
        one=np.float32(1),
    )
    assert "iota" in assert_same(proto, n=500)


def test_shardings_carry_over():
    source = parse(MLP, up=(8, 16), down=(16, 8))
    model = sw.annotate(source, mesh={"dp": 2, "tp": 2}, shard={"x": "dp, _", "up": "_, tp"})
    raise_to_stablehlo(model, {"batch": 4})
    split = {
        v.name: {axis.name for axis in sharding_of(v).axes}
        for v in all_values(model.graph)
        if sharding_of(v)
    }
    assert split["up"] == split["down"] == {"tp"} and split["a"] == {"dp", "tp"}
    assert mesh_of(model) is not None


def test_every_blocker_is_listed():
    proto = parse("""(float[3,3] x, int64[2] s) => (float[] y, float[] z, float d, int64[] i) {
        [first] a = Det(x)  [second] d = Det(x)  y = Mul(a, x)
        [bend] r = Reshape(x, s)  z = Relu(r)  [find] i = NonZero(x)
    }""")
    with pytest.raises(sw.ShardwrightError) as refusal:
        raised(proto)
    _, det, reshape, nonzero, _ = str(refusal.value).splitlines()
    assert det == "  Det: there is no rule for it ('first' and 1 more)"
    assert "Reshape" in reshape and "'bend'" in reshape and "NonZero" in nonzero


def test_missing_sizes_are_listed_with_the_ops_in_the_way():
    proto = parse("(float[b,n,n] x) => (float[b] y) { e = Elu(x)  y = Det(e) }")
    with pytest.raises(sw.ShardwrightError, match=r"--dim b=SIZE --dim n=SIZE\.\n  Det: "):
        raised(proto)


def test_sizes_that_do_not_fit_are_refused():
    proto = parse("(float[a] x, float[b] z) => (float[a] y) { y = Add(x, z) }")
    with pytest.raises(sw.ShardwrightError, match=r"Add: it cannot take float32\[2\], float32\[3"):
        raised(proto, a=2, b=3)


@pytest.fixture
def mlp(tmp_path):
    onnx.save(parse(MLP, up=(8, 16), down=(16, 8)), tmp_path / "mlp.onnx")
    return tmp_path / "mlp.onnx"


@pytest.mark.parametrize(("name", "option"), [("a.mlir", "--dim"), ("a.mlirbc", "--fix-dim")])
def test_the_command_validates_at_the_given_sizes(mlp, name, option):
    out = mlp.with_name(name)
    done = shardwright("convert", mlp, "-o", out, option, "batch=3", "--json")
    assert done.code == 0, done.err
    assert done.json["validation"]["passed"]
    assert done.json["inputs"] == [{"name": "x", "type": "float32[3, 8]"}]
    assert [value.name for value in sw.load(out).graph.outputs] == ["y"]


@pytest.mark.parametrize("options", [[], ["--dim", "batch=1..4"], ["--dim", "bach=2"]])
def test_the_command_needs_one_size(mlp, options):
    done = shardwright("convert", mlp, "-o", mlp.with_suffix(".mlir"), *options)
    assert done.code == 2 and "--dim batch=" in done.err
    assert list(mlp.parent.iterdir()) == [mlp]


def test_annotate_writes_the_shardings(mlp):
    out = mlp.with_suffix(".mlir")
    options = ["--mesh", "tp=2", "--shard", "up=_, tp", "--dim", "batch=4"]
    done = shardwright("annotate", mlp, "-o", out, *options)
    assert done.code == 0, done.err
    assert "sdy.mesh" in out.read_text()
    parts = shardwright("partition", out, "-o", mlp.with_name("parts"), "--json")
    assert [step["kind"] for step in parts.json["collectives"]] == ["all_reduce"]


def test_dims_freeze_only_what_is_saved_as_stablehlo(mlp, tmp_path):
    converted = sw.convert(mlp, dims={"batch": 3})
    for name, dims, size in [
        ("a.mlir", None, 3),
        ("b.mlir", {"batch": 2}, 2),
        ("c.onnx", None, "batch"),
    ]:
        sw.save(converted, tmp_path / name, dims=dims)
        assert load_with_shapes(tmp_path / name).graph.inputs[0].shape[0] == size


@pytest.mark.real
@pytest.mark.parametrize("name", ["bert", "gpt2", "resnet", "minilm", "smollm2", "vit", "whisper"])
def test_a_real_model_matches_under_xla(name, tmp_path):
    sizes = {"batch": 2, "batch_size": 2, "seq": 16, "sequence_length": 16}
    symbols = {str(d) for value in sw.load(real.path(name)).graph.inputs for d in value.shape}
    options = [f"--dim={symbol}={size}" for symbol, size in sizes.items() if symbol in symbols]
    out = tmp_path / "model.mlirbc"
    done = shardwright("convert", real.path(name), "-o", out, *options, "--json")
    out.unlink(missing_ok=True)
    assert done.code == 0, done.err
    assert done.json["validation"]["passed"]
    print(name, done.json["bytes"], done.json["validation"])
