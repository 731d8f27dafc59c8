import ml_dtypes
import numpy as np
import pytest

import shardwright as sw
from tests.ops.each_dimension import integers, largest_share, split_each_dimension
from tests.splitting import assert_same_when_split, kinds
from tests.support import assert_close, parse, random_feeds, reference

TP = {"tp": 2}


def packed_product(k=96, n=6, bits=4, zeros="packed", flat=False, level=0, bias=True):
    blocks = -(-k // 16)
    weights = {"w": integers(np.uint8, n, blocks, 2 * bits), "s": (n, blocks), "b": (n,)}
    if zeros == "packed":
        weights["z"] = integers(np.uint8, n, -(-blocks * bits // 8))
    elif zeros:
        weights["z"] = (n, blocks)
    if flat:
        weights |= {"s": (n * blocks,), "z": weights["z"].ravel()}
    settings = f"K={k}, N={n}, bits={bits}, block_size=16, accuracy_level={level}"
    node = f"com.microsoft.MatMulNBits<{settings}>(x, w, s, {'z' if zeros else ''}, , b)"
    return parse(f"(float[batch,3,{k}] x) => (float[batch,3,{n}] y) {{ y = {node} }}", **weights)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"zeros": None, "level": 4},
        {"level": 4},
        {"zeros": "float"},
        {"bits": 8},
        {"bits": 2},
        {"flat": True},
        {"k": 72},
    ],
    ids=str,
)
def test_packed_product(options):
    free = split_each_dimension(packed_product(**options), batch=5)
    assert free >= {"x:0", "x:1", "w:0", "w:1", "s:0", "b:0"}


@pytest.mark.parametrize("devices", [2, 3, 7])
def test_packed_zero_points_are_cut_at_an_odd_block(devices):
    model = packed_product(k=80, n=512, level=4)
    parts = assert_same_when_split(model, mesh={"tp": devices}, shard={"w": "_, tp, _"})
    assert kinds(parts) == ["all_reduce"]
    assert largest_share(parts, model) < 0.1 + -(-5 // devices) / 5


def test_packed_product_on_both_sides_and_in_parts():
    shard = {"w": "dp, (2, 3:tp), _"}
    parts = assert_same_when_split(packed_product(), mesh={"dp": 2, "tp": 2}, shard=shard)
    assert kinds(parts) == ["all_reduce"]


@pytest.mark.parametrize("width", [48, 40])
@pytest.mark.parametrize(("dtype", "bits"), [(np.uint8, 4), (np.uint8, 8), (ml_dtypes.int4, 4)])
def test_packed_lookup(dtype, bits, width):
    count = 8 // bits if dtype == np.uint8 else 1
    model = parse(
        f"""(int64[batch,4] ids) => (float[batch,4,{width}] y) {{
            y = com.microsoft.GatherBlockQuantized<bits={bits}, block_size=16>(w, ids, s, z) }}""",
        opset=21,
        w=integers(dtype, 7, width // count),
        s=(7, 3),
        z=integers(dtype, 7, -(-3 // count)),
    )
    ids = np.arange(-6, 6).reshape(3, 4)
    assert split_each_dimension(model, {"ids": ids}, batch=3) >= {"ids:0", "w:0", "s:0", "s:1"}


def dequantized_product(dtype, scales, settings, k=96, n=6):
    """With a MatMul here, onnxruntime's optimizer would quantize the other operand too."""
    return parse(
        f"""(float[3,{k}] x) => (float[3,{n}] y) {{
            d = DequantizeLinear<{settings}>(w, s, z)  y = Einsum<equation="mk,kn">(x, d) }}""",
        opset=21,
        w=integers(dtype, k, n),
        s=scales,
        z=integers(dtype, *scales),
    )


@pytest.mark.parametrize("dtype", [np.int8, ml_dtypes.uint4])
@pytest.mark.parametrize(
    ("scales", "settings", "k"),
    [
        ((), "axis=0", 96),
        ((6,), "axis=-1", 96),
        ((96,), "axis=0", 96),
        ((8, 6), "axis=0, block_size=12", 96),
        ((5, 6), "axis=0, block_size=12", 51),
        ((96, 3), "axis=1, block_size=2", 96),
    ],
)
def test_dequantized_weight(dtype, scales, settings, k):
    free = split_each_dimension(dequantized_product(dtype, scales, settings, k))
    assert free >= {"x:0", *(f"{name}:{axis}" for name in "sz" for axis in range(len(scales)))}


def test_a_share_of_one_block():
    model = parse(
        "(float[8] x) => (int8[8] y) { y = QuantizeLinear<axis=0, block_size=4>(x, s, z) }",
        opset=21,
        s=np.float32([0.01, 0.1]),
        z=np.int8([3, -3]),
    )
    assert split_each_dimension(model) == {"x:0", "s:0", "z:0"}


@pytest.mark.parametrize("k", [96, 75])
def test_an_even_split_of_a_blockwise_weight_cuts_between_blocks(k):
    model = dequantized_product(ml_dtypes.int4, (3, 256), "axis=0, block_size=32", k, 256)
    parts = assert_same_when_split(model, mesh=TP, shard={"w": "tp, _"})
    assert kinds(parts) == ["all_reduce"]
    shares = [device.weight_bytes for device in parts.summary.devices]
    assert shares[0] > 1.5 * shares[1]


def test_shares_that_end_inside_a_block_are_still_right():
    model = dequantized_product(ml_dtypes.int4, (3, 6), "axis=0, block_size=32")
    assert_same_when_split(model, mesh=TP, shard={"w": "(96:tp[41,55]), _"})


def test_one_packed_weight_with_readers_that_split_it_differently(tmp_path):
    product = "com.microsoft.MatMulNBits<K=96, N=256, block_size=16, accuracy_level=4>(x, w, s, z)"
    model = parse(
        f"""(float[3,96] x, float[3,96] v) => (float[3,256] a, float[3,256] b, float[96,256] c,
            float[96,256] d) {{ a = {product}  b = {product.replace("(x", "(v")}
            c = DequantizeLinear(q, t)  d = DequantizeLinear(q, t) }}""",
        opset=21,
        w=integers(np.uint8, 256, 6, 8),
        s=(256, 6),
        z=integers(np.uint8, 256, 3),
        q=integers(ml_dtypes.int4, 96, 256),
        t=(),
    )
    shard = {"w": "_, _, _", "s": "_, _", "z": "_, _", "q": "_, _"}
    shard |= {"a": "_, tp", "v": "_, tp", "c": "tp, _", "d": "_, tp"}
    parts = assert_same_when_split(model, mesh=TP, shard=shard)
    assert kinds(parts) == ["all_reduce"]
    parts.save(tmp_path / "out")
    feeds = random_feeds(model)
    with sw.Session(tmp_path / "out", threads=1, optimize=False) as session:
        assert_close(session.run(None, feeds), reference(model, feeds))


@pytest.mark.parametrize("shard", [{"s": "_, tp"}, {"z": "_, tp"}, {"s": "tp, _"}], ids=str)
def test_scales_that_lie_unlike_their_weight(shard):
    assert_same_when_split(packed_product(level=4), mesh=TP, shard={"w": "_, _, _", **shard})


@pytest.mark.parametrize(("k", "free"), [(48, {"x:0", "x:1", "w:0", "s:0"}), (40, {"x:0"})])
def test_flat_packed_product(k, free):
    text = f"""(float[3,{k}] x) => (float[3,6] y) {{
        y = com.microsoft.MatMulBnb4<K={k}, N=6, block_size=16, quant_type=1>(x, w, s) }}"""
    model = parse(text, w=integers(np.uint8, 3 * k), s=(6 * k // 16,))
    assert split_each_dimension(model) == free
