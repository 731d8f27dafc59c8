import numpy as np
import pytest

from tests.ops.each_dimension import integers, split_each_dimension
from tests.splitting import assert_same_when_split, kinds
from tests.support import parse, random_feeds

PRESENT = "float[?,?,?,?] pk, float[?,?,?,?] pv"


def grouped(heads=8, kv=2, packed=False, extra="", settings="", **weights):
    widths = {"q": heads + 2 * kv} if packed else {"q": heads, "k": kv, "v": kv}
    inputs = ", ".join(f"float[batch,seq,{16 * count}] {name}" for name, count in widths.items())
    return parse(
        f"""({inputs}, float[batch,{kv},past,width] ck, float[batch,{kv},past,width] cv,
             int32[batch,total] mask) => (float[?,?,?] y, {PRESENT}) {{
            axes = Constant<value_ints=[1]>()  one = Constant<value=int32 {{1}}>()
            lengths = ReduceSum<keepdims=0>(mask, axes)  last = Sub(lengths, one)
            shape = Shape<start=1>(mask)  total = Cast<to=6>(shape)
            y, pk, pv = com.microsoft.GroupQueryAttention
                <num_heads={heads}, kv_num_heads={kv}, do_rotary=1 {settings}>
                ({"q, ," if packed else "q, k, v"}, ck, cv, last, total, cos, sin {extra}) }}""",
        cos=(16, 8),
        sin=(16, 8),
        **weights,
    )


def step(batch, seq, past, total=None):
    sizes = {"batch": batch, "seq": seq, "past": past, "total": total or past + seq, "width": 16}
    return {"mask": np.ones((batch, sizes["total"]), np.int32)}, sizes


def calls(model):
    steps = step(3, 4, 0), step(1, 3, 2), step(2, 1, 5), step(2, 1, 9, total=4)
    return [{**random_feeds(model, **sizes), **mask} for mask, sizes in steps]


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("call", [step(3, 4, 0), step(2, 1, 9, total=4)])
def test_group_query_attention(packed, call):
    free = split_each_dimension(grouped(packed=packed), call[0], **call[1])
    assert free >= {"q:0", "ck:0", "ck:1", "cv:1", *([] if packed else ["q:2", "k:2", "v:2"])}


@pytest.mark.parametrize("devices", [2, 4])
def test_uneven_groups(devices):
    model = grouped(9, 3, packed=True, settings=", local_window_size=2, softcap=3.0")
    shard = {"ck": "_, tp, _, _"}
    assert not kinds(
        assert_same_when_split(model, *calls(model), mesh={"tp": devices}, shard=shard)
    )


@pytest.mark.parametrize(("heads", "kv", "devices"), [(8, 2, 4), (4, 1, 2), (6, 2, 6), (8, 1, 3)])
def test_fewer_kv_heads_than_devices(heads, kv, devices):
    model = grouped(heads, kv)
    shard = {"q": f"_, _, ({heads}:tp, 16)"}
    assert not kinds(
        assert_same_when_split(model, *calls(model), mesh={"tp": devices}, shard=shard)
    )


@pytest.mark.parametrize(("heads", "kv", "devices"), [(9, 3, 2), (6, 3, 2), (2, 1, 3), (12, 3, 4)])
def test_shares_that_straddle_groups_or_lack_queries(heads, kv, devices):
    model = grouped(heads, kv)
    shard = {"q": f"_, _, ({heads}:tp, 16)"}
    assert_same_when_split(model, *calls(model), mesh={"tp": devices}, shard=shard)


def test_group_query_attention_with_positions_bias_and_sinks():
    positions = np.array([[1, 2, 3], [5, 6, 7]])
    model = grouped(extra=", at, bias, sinks", at=positions, bias=(2, 8, 3, 3), sinks=(8,))
    mask, sizes = step(2, 3, 0)
    assert split_each_dimension(model, mask, **sizes) >= {"q:2", "bias:1", "sinks:0"}


def test_group_query_attention_with_a_quantized_cache():
    text = """(float[2,1,64] q, float[2,1,32] k, float[2,1,32] v, int8[2,2,3,16] ck,
        int8[2,2,3,16] cv) => (float[2,1,64] y, int8[?,?,?,?] pk, int8[?,?,?,?] pv) {
        y, pk, pv = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2,
            k_quant_type="PER_CHANNEL", v_quant_type="PER_CHANNEL", kv_cache_bit_width=8>
            (q, k, v, ck, cv, last, total, , , , , , s, s) }"""
    scales = np.linspace(0.02, 0.5, 32, dtype=np.float32).reshape(1, 2, 1, 16)
    model = parse(text, last=np.int32([3, 2]), total=np.int32(4), s=scales)
    assert split_each_dimension(model) >= {"q:0", "q:2", "ck:1", "s:1"}


def test_group_query_attention_with_a_sliding_cache():
    model = grouped(settings=", local_window_size=3, sliding_window_cache=1")
    mask, sizes = step(2, 1, 3, total=7)
    assert split_each_dimension(model, mask, **sizes) >= {"q:0", "ck:1"}


@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("mask", ["3,5", "4,3,5", "2,1,3,5"])
def test_standard_attention(mask, causal):
    text = f"""(float[2,4,3,8] q, float[2,2,5,8] k, float[2,2,5,6] v, float[{mask}] m)
        => (float[2,4,3,6] y) {{ y = Attention<is_causal={causal}>(q, k, v, m) }}"""
    free = split_each_dimension(parse(text, 23))
    assert free >= {"q:0", "q:1", "k:1", "v:1", "v:3"} and ("q:2" in free) != causal


def test_standard_attention_with_folded_heads_and_a_cache():
    text = f"""(float[n,3,32] q, float[n,3,16] k, float[n,3,12] v, float[n,2,past,8] ck,
        float[n,2,past,6] cv) => (float[n,3,24] y, {PRESENT}, float[?,?,?,?] scores) {{
        y, pk, pv, scores =
            Attention<q_num_heads=4, kv_num_heads=2, is_causal=1>(q,k,v, ,ck,cv) }}"""
    model = parse(text, 23)
    assert split_each_dimension(model, n=3, past=2) >= {"q:0", "q:2", "k:2", "v:2", "ck:1"}
    assert not kinds(assert_same_when_split(model, mesh={"tp": 4}, shard={"q": "_, _, tp"}))


@pytest.mark.parametrize(
    "mask", [[5, 2], [[1, 1, 0, 1, 1], [1, 1, 0, 0, 0]], np.arange(30).reshape(2, 3, 5) % 4 > 0]
)
def test_multi_head_attention(mask):
    text = """(float[2,3,32] q, float[2,5,32] k, float[2,5,16] v) => (float[2,3,16] y) {
        y = com.microsoft.MultiHeadAttention<num_heads=4>(q, k, v, b, mask, bias) }"""
    model = parse(text, b=(80,), mask=np.int32(mask), bias=(1, 4, 3, 5))
    assert split_each_dimension(model) >= {"q:0", "q:1", "q:2", "k:2", "v:2", "mask:0", "bias:1"}


def test_multi_head_attention_with_a_cache():
    text = f"""(float[n,1,32] q, float[n,1,32] k, float[n,1,32] v, float[n,4,past,8] ck,
        float[n,4,past,8] cv) => (float[n,1,32] y, {PRESENT}) {{
        y, pk, pv = com.microsoft.MultiHeadAttention<num_heads=4, unidirectional=1>
            (q, k, v, , , , ck, cv) }}"""
    assert split_each_dimension(parse(text), devices=3, n=2, past=3) >= {"q:0", "ck:1", "cv:1"}


def test_multi_head_attention_on_projected_keys():
    text = """(float[2,3,32] q, float[2,4,5,8] k, float[2,4,5,8] v) => (float[2,3,32] y) {
        y = com.microsoft.MultiHeadAttention<num_heads=4>(q, k, v) }"""
    assert split_each_dimension(parse(text)) == {"q:0", "q:1", "q:2", "k:0", "k:1", "v:0", "v:1"}


@pytest.mark.parametrize(
    ("mask", "by_row"), [([3, 2], True), ([3, 3, 0, 1], False), ([[1, 1, 0], [1, 0, 0]], True)]
)
def test_attention_with_its_projection(mask, by_row):
    text = """(float[2,3,10] x) => (float[2,3,12] y) { y = com.microsoft.Attention
        <num_heads=3, qkv_hidden_sizes=[24,24,12]>(x, w, b, mask, , bias) }"""
    model = parse(text, w=(10, 60), b=(60,), mask=np.int32(mask), bias=(2, 3, 3, 3))
    free = split_each_dimension(model)
    assert "bias:1" in free and ("x:0" in free) == by_row


def test_attention_with_its_projection_and_a_cache():
    text = """(float[n,2,16] x, float[2,n,4,past,4] c) => (float[n,2,16] y, float[?,?,?,?,?] p) {
        y, p = com.microsoft.Attention<num_heads=4, unidirectional=1>(x, w, b, , c) }"""
    free = split_each_dimension(parse(text, w=(16, 48), b=(48,)), n=3, past=2)
    assert free >= {"x:0", "c:1", "c:2"}


def test_quantized_attention():
    text = """(uint8[2,3,16] x) => (float[2,3,16] y) {
        y = com.microsoft.QAttention<num_heads=4>(x, w, b, s, ws, , z, wz) }"""
    weights = {"w": integers(np.uint8, 16, 48), "wz": integers(np.uint8, 48), "z": np.uint8(9)}
    model = parse(text, **weights, b=(48,), s=np.float32(1e-4), ws=(48,))
    assert "x:0" in split_each_dimension(model)
    assert not kinds(assert_same_when_split(model, mesh={"tp": 2}, shard={"w": "_, (3, 4:tp, 4)"}))


POSITIONS = np.array([[0, 1, 2], [4, 5, 6]])


@pytest.mark.parametrize(
    ("shape", "node", "table", "at", "free"),
    [
        ("2,4,3,8", "RotaryEmbedding(x, c, s, at)", (9, 4), POSITIONS, "012"),
        ("2,3,32", "RotaryEmbedding<num_heads=4>(x, c, s)", (2, 3, 4), 0, "012"),
        ("2,4,3,8", "com.microsoft.RotaryEmbedding(x, at, c, s)", (9, 4), [2], "01"),
        ("2,3,32", "com.microsoft.RotaryEmbedding(x, at, c, s)", (9, 4), POSITIONS, "012"),
        (
            "2,3,32",
            "com.microsoft.RotaryEmbedding<num_heads=4, rotary_embedding_dim=4>(x, at, c, s)",
            (9, 2),
            POSITIONS,
            "012",
        ),
    ],
)
def test_rotary_embedding(shape, node, table, at, free):
    text = f"(float[{shape}] x) => (float[{shape}] y) {{ y = {node} }}"
    found = split_each_dimension(parse(text, 23, c=table, s=table, at=np.array(at)))
    assert {name for name in found if name[0] == "x"} == {f"x:{axis}" for axis in free}


@pytest.mark.parametrize(("queries", "keys", "states"), [(8, 4, 4), (2, 2, 4), (4, 2, 4)])
def test_linear_attention(queries, keys, states):
    text = f"""(float[2,3,{4 * queries}] q, float[2,3,{4 * keys}] k, float[2,3,{6 * states}] v,
        float[2,{states},4,6] s, float[2,3,{states}] decay, float[2,3,1] beta)
        => (float[?,?,?] y, float[?,?,?,?] next) {{ y, next = com.microsoft.LinearAttention
            <q_num_heads={queries}, kv_num_heads={states}>(q, k, v, s, decay, beta) }}"""
    assert split_each_dimension(parse(text)) >= {"q:0", "q:2", "k:2", "v:2", "s:1", "decay:2"}
