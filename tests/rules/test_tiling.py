"""`tile`."""

import numpy as np
import onnx
import pytest

import shardwright as sw
from models import real
from shardwright.graph.values import sharding_of
from shardwright.sharding.mesh import Mesh
from tests.indexing import typed
from tests.rewriting.support import annotate, ops, proto, values
from tests.splitting import assert_same_when_split, kinds
from tests.support import assert_close, parse, random_feeds, reference, shardwright

MLP = """(float[n,32] x) => (float[n,32] y) {
    h = MatMul(x, w1) a = Relu(h) y = MatMul(a, w2) }"""


def mlp(opset=20):
    return parse(MLP, opset, w1=(32, 64), w2=(64, 32))


def tiled(model, tiles, expected=None, tolerance=1e-5, **options):
    result = sw.tile(model, tiles, **options)
    for n in (1, 5):
        feeds = random_feeds(model, n=n, m=n + 1)
        assert_close(
            reference(proto(result), feeds), reference(expected or model, feeds), tolerance
        )
    return result


def random_product(seed):
    """A MatMul of any ranks with the weight on either side, and tiles for its last axes."""
    rng = np.random.default_rng(seed)
    k, free = (int(rng.choice([4, 6, 12])) for _ in range(2))
    left = bool(seed % 2)
    batch = [[], [], [3], [1], [2, 1]][rng.integers(5)]
    weight = [k] if seed % 7 == 0 else [*batch, *([free, k] if left else [k, free])]
    other = [[k], *([*lead, k, "n"] if left else [*lead, "n", k] for lead in ([], [3], [1, 1]))]
    shape = other[rng.integers(4)]
    stand_ins = [np.zeros([7 if n == "n" else n for n in s]) for s in (shape, weight)]
    result = ["n" if n == 7 else n for n in np.matmul(*stand_ins[:: -1 if left else 1]).shape]
    text = f"({typed('x', shape)}) => ({typed('y', result)})"
    model = parse(f"{text} {{ y = MatMul({'w, x' if left else 'x, w'}) }}", w=tuple(weight))
    axes = [[-1], [-2], [-1, -2]][rng.integers(3) if len(weight) > 1 else 0]
    return model, {axis: int(rng.choice([1, 2, weight[axis]])) for axis in axes}


def rounded(model, name, given, bits):
    """The model with a weight rounded one tile at a time."""
    result = onnx.ModelProto.FromString(model.SerializeToString())
    (tensor,) = (t for t in result.graph.initializer if t.name == name)
    weight = onnx.numpy_helper.to_array(tensor).copy()
    tile = [given.get(d, given.get(d - weight.ndim, 1)) for d in range(weight.ndim)]
    for corner in np.ndindex(*(n // t for n, t in zip(weight.shape, tile, strict=True))):
        piece = weight[tuple(slice(c * t, c * t + t) for c, t in zip(corner, tile, strict=True))]
        scale = np.abs(piece).max() / (2 ** (bits - 1) - 1)
        piece[...] = np.rint(piece / scale) * scale
    tensor.CopyFrom(onnx.numpy_helper.from_array(weight, name))
    return result


@pytest.mark.parametrize("seed", range(50))
def test_random_products(seed):
    model, given = random_product(seed)
    assert "MatMul" not in ops(tiled(model, {"w": given}))
    bits = 4 if seed % 3 else 8
    tiled(model, {"w": given}, rounded(model, "w", given, bits), bits=bits)


@pytest.mark.parametrize("transposed", ["transA=0", "transA=1", "transB=1", "transA=1, transB=1"])
@pytest.mark.parametrize("opset", [9, 20])
def test_gemm(transposed, opset):
    text = f"""(float[8,8] x) => (float[8,8] y) {{
        y = Gemm<alpha=0.5, beta=2.0, {transposed}>(x, w, b) }}"""
    tiled(parse(text, opset, w=(8, 8), b=(8,)), ["w:0=4", "w:1=2"])


def test_an_einsum_with_two_contractions():
    text = """(float[n,4,6] x) => (float[n,8] y) { y = Einsum<equation="bhd,hdo->bo">(x, w) }"""
    tiled(parse(text, w=(4, 6, 8)), {"w:0": 2, "w:1": 3})


def test_a_tied_weight_is_tiled_through_its_transpose_and_stored_once():
    text = """(int64[n] i) => (float[n,6] y) {
        e = Gather(w, i) t = Transpose(w) y = MatMul(e, t) }"""
    model = parse(text, w=(6, 8))
    assert "Einsum" in ops(tiled(model, "w:1=4"))
    result = tiled(model, "w:1=4", rounded(model, "w", {1: 4}, 4), bits=4)
    assert {name: sw.dims(v) for name, v in result.graph.initializers.items()} == {
        "w": (6, 8),
        "w.scales": (6, 2),
    }


def test_a_constant_inside_a_branch():
    text = """(float[n,2] x, bool c) => (float[n,2] y) { y = If(c) <
        then_branch = a () => (float[n,2] p) {
            w = Constant<value=float[2,2] {7, -3, -7, 7}>() p = MatMul(x, w) },
        else_branch = b () => (float[n,2] q) { q = Neg(x) }> }"""
    assert "Einsum" in ops(tiled(parse(text), "w:0=2"))
    assert "DequantizeLinear" in ops(tiled(parse(text), "w:0=2", bits=4))


def test_an_axis_without_tiles_keeps_its_sharding_on_the_count_and_the_scales():
    model = sw.load(mlp())
    split = annotate(model, Mesh.of({"tp": 2}), model.graph.initializers["w1"], "_, tp").dims[1]
    (einsum,) = (n for n in sw.tile(model, "w1:0=8").graph if n.op_type == "Einsum")
    assert sw.dims(einsum.inputs[1]) == (4, 8, 64, 1)
    assert [bool(d) for d in sharding_of(einsum.inputs[1]).dims] == [False, False, True, False]
    scales = values(sw.tile(model, "w1:0=8", bits=8).graph)["w1.scales"]
    assert sw.dims(scales) == (4, 64) and sharding_of(scales).dims[1] == split


@pytest.mark.parametrize("bits", [None, 8, 4])
@pytest.mark.parametrize("tiles", [["w?:0=16"], ["w?:1=8"], ["w?:0=16", "w?:1=8"]])
def test_tiling_adds_no_collective(tiles, bits):
    options = {"mesh": {"tp": 2}, "shard": {"w1": "_, tp", "w2": "tp, _"}}
    model = proto(sw.tile(mlp(), tiles, bits=bits))
    tolerance = 2e-2 if bits else 1e-5  # the optimizer runs dequantized products in 8 bits
    assert kinds(assert_same_when_split(model, tolerance=tolerance, **options)) == ["all_reduce"]


@pytest.mark.parametrize("bits", [None, 8, 4])
@pytest.mark.parametrize("tiles", ["w?:0=16", "w?:1=8"])
def test_the_planner_needs_no_more_collectives(tiles, bits):
    model = sw.tile(mlp(), tiles, bits=bits)
    assert len(kinds(sw.partition(model, devices=2))) <= len(kinds(sw.partition(mlp(), devices=2)))


@pytest.mark.parametrize(
    ("tiles", "message"),
    [
        ("w:1=5", "no whole number of tiles of 5. Try 4 or 6"),
        ("w:0=2", "batch axis"),
        ("w:3=2", "axis from 0 to 2"),
        ("w:1=0", "not a tile"),
        ("w=4", "not a tile"),
        ("v:0=2", "matches no value"),
        ("b:0=2", "no MatMul"),
        (["w:1=2", "x:2=3"], "one size"),
        ("x:1=2", "symbolic"),
        ([], "nothing to tile"),
    ],
)
def test_mistakes(tiles, message):
    text = "(float[2,n,12] x) => (float[2,n,4] y) { p = MatMul(x, w) y = Add(p, b) }"
    with pytest.raises(sw.ShardwrightError, match=message):
        sw.tile(parse(text, w=(2, 12, 4), b=(4,)), tiles)


def test_shares_that_straddle_tiles_are_refused():
    model = sw.load(mlp())
    annotate(model, Mesh.of({"tp": 3}), model.graph.initializers["w2"], "tp, _")
    with pytest.raises(sw.ShardwrightError, match="shares"):
        sw.tile(model, "w2:0=16")


def test_zeros_survive_quantizing_and_infinities_are_refused():
    text = "(float[n,4] x) => (float[n,4] y) { y = MatMul(x, w) }"
    weight = np.eye(4, dtype=np.float32)
    tiled(parse(text, w=weight), "w:0=2", bits=8)
    with pytest.raises(sw.ShardwrightError, match="NaN or infinity"):
        sw.tile(parse(text, w=np.full_like(weight, np.inf)), "w:0=2", bits=8)


@pytest.mark.parametrize("dtype", ["float", "float16"])
def test_the_command_reports_the_loss_apart(tmp_path, dtype):
    rng, kind = np.random.default_rng(0), {"float": np.float32, "float16": np.float16}[dtype]
    weights = {"w1": rng.normal(size=(32, 64)), "w2": rng.normal(size=(64, 32))}
    model = parse(MLP.replace("float", dtype), **{k: w.astype(kind) for k, w in weights.items()})
    onnx.save(model, source := tmp_path / "in.onnx")
    call = ("tile", source, "--tile", "w*:0=32", "-o", tmp_path / "out.onnx", "--force")
    assert "32 x 1" in shardwright(*call).out
    eight, four = (shardwright(*call, "--bits", bits, "--json").json for bits in (8, 4))
    assert eight["validation"]["passed"] and four["validation"]["passed"]
    assert 0 < eight["loss"][0]["relative_error"] < 0.02 < four["loss"][0]["relative_error"] < 0.3
    assert four["bytes"] < eight["bytes"] < source.stat().st_size
    assert "Quantizing loses" in shardwright(*call, "--bits", 8).out
    assert shardwright(*call, "--bits", 3).code == 2


@pytest.mark.real
@pytest.mark.parametrize("bits", [(), ("--bits", 4)])
@pytest.mark.parametrize("name", ["minilm", "gpt2"])
def test_real_models(tmp_path, name, bits):
    call = ("tile", real.path(name), "--tile", "*:0=32" if name == "minilm" else "*.c_*:0=32")
    assert shardwright(*call, *bits, "-o", tmp_path / "out.onnx").code == 0
