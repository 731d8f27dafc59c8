"""Generated inputs are valid, varied and seeded."""

import numpy as np
import pytest

import shardwright as sw
from models import tiny
from shardwright.api.validating import sample_values
from shardwright.dimensions import parse_bytes, parse_dims
from tests.support import parse


def drawn(model, **options):
    return sample_values(model, [], **options)


def test_sizes_are_unequal_then_all_one_and_values_are_seeded():
    model = parse("(float[a,b,c] x) => (float[a,b,c] y) { y = Relu(x) }")
    sets = drawn(model)
    assert len(set(sets[0]["x"].shape)) == 3
    assert (1, 1, 1) in [feeds["x"].shape for feeds in sets]
    np.testing.assert_array_equal(drawn(model)[0]["x"], sets[0]["x"])
    assert not np.array_equal(drawn(model, seed=1)[0]["x"], sets[0]["x"])


def test_indices_span_their_table_whatever_they_are_called():
    model = parse(
        """(int32[n,m] a) => (float[k,2] y) {
            s = Constant<value_ints=[-1]>()  f = Reshape(a, s)  i = Cast<to=7>(f)  y = Gather(t, i)
        }""",
        t=(1000, 2),
    )
    ids = np.concatenate([feeds["a"].ravel() for feeds in drawn(model)])
    assert (ids.min(), ids.max()) == (0, 999)


def test_a_mask_is_found_by_its_use_and_covers_the_cache():
    model = tiny.transformer(cache=True)
    model.graph.input[1].name = "b"
    for node in model.graph.node:
        node.input[:] = ["b" if name == "attention_mask" else name for name in node.input]
    sets = drawn(model)
    pasts = [feeds["past_key_values.0.key"].shape[2] for feeds in sets]
    assert min(pasts) == 0 < max(pasts)
    for feeds, past in zip(sets, pasts, strict=True):
        assert feeds["b"].shape[1] == past + feeds["input_ids"].shape[1]
        assert feeds["b"][:, 0].all()
    assert not sets[0]["b"].all()


def test_a_fused_attentions_symbolic_head_size():
    model = parse(
        """(float[b,s,16] x, int32[b] last, int32 total, float[b,1,p,d] k, float[b,1,p,d] v)
        => (float[b,s,80] y, float[b,1,t,d] k2, float[b,1,t,d] v2) {
            q = MatMul(x, w)
            y, k2, v2 = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1>(q, , , k, v, last, total)
        }""",  # noqa: E501
        w=(16, 160),
    )
    sets = drawn(model)
    assert {feeds["k"].shape[3] for feeds in sets} == {40}
    assert max(feeds["k"].shape[2] for feeds in sets) > 0


def test_lengths_and_flags():
    model = parse(
        """(float[b,t] x, int64[b] n, int64 rate) => (float[b,t] y) {
            zero = Constant<value_int=0>()  one = Constant<value_int=1>()
            axes = Constant<value_ints=[1]>()  usual = Constant<value_int=16000>()
            s = Shape(x)  t = Gather(s, one)  r = Range(zero, t, one)  u = Unsqueeze(n, axes)
            inside = Less(r, u)  same = Equal(rate, usual)  both = And(inside, same)
            z = Neg(x)  y = Where(both, x, z)
        }"""
    )
    sets = drawn(model)
    assert all(0 < feeds["n"].min() <= feeds["n"].max() == feeds["x"].shape[1] for feeds in sets)
    assert {int(feeds["rate"]) == 16000 for feeds in sets} == {True, False}


ODD_MODELS = {
    "sizes that must agree": "(float[a,b] x, float[c,d] z) => (float[a,d] y) { y = MatMul(x, z) }",
    "a width that a weight fixes": "(float[a,b] x) => (float[a,3] y) { y = MatMul(x, w) }",
    "a least size": """(float[n,1,h,h] x) => (float[n,1,?,?] y) {
        p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)  y = Conv(p, kernel) }""",
    "an expression": '(float[n] x, float["2*n"] z) => (float[?] y) { c = Concat<axis=0>(x, x) y = Add(c, z) }',  # noqa: E501
    "integer division": "(int32[n] x, int32[n] z) => (int32[n] y) { y = Div(x, z) }",
    "a logarithm": "(float[n] x) => (float[n] y) { a = Add(x, x) y = Log(a) }",
    "no inputs": "() => (float[37,3] y) { y = Relu(w) }",
    "an input as output": "(float[n] x) => (float[n] x, float[n] y) { y = Neg(x) }",
    "a rarely true test": "(float[n] x, float[n] z) => (bool[n] y) { y = Equal(x, z) }",
    "a sequence": "(seq(float[2]) x) => (float[?] y) { y = ConcatFromSequence<axis=0>(x) }",
    "an optional": "(optional(float[2]) x) => (float[2] y) { y = OptionalGetElement(x) }",
    "strings": "(string[n] x) => (string[n] y) { y = StringConcat(x, x) }",
    "bfloat16": "(bfloat16[n,2] x) => (bfloat16[n,2] y) { y = Softmax(x) }",
    "float8": "(float[n] x) => (float8e4m3fn[n] y) { y = Cast<to=17>(x) }",
    "int4": "(int4[n,3] x) => (float[n,3] y) { s = Constant<value_float=2.0>() y = DequantizeLinear(x, s) }",  # noqa: E501
    "a scatter": "(float[4,n] x, int64[2,1] i, float[2,n] u) => (float[4,n] y) { y = ScatterND(x, i, u) }",  # noqa: E501
    "a count": "(float[n,6] x, int64[1] k) => (float[n,?] y) { y, i = TopK(x, k) }",
    "a target shape": "(float[4,6] x, int64[2] s) => (float[?,?] y) { y = Reshape(x, s) }",
    "axes": "(float[2,3,4] x, int64[2] a) => (float[] y) { y = ReduceSum(x, a) }",
    "sizes of parts": "(float[n,7] x, int64[2] s) => (float[] y) { z, y = Split<axis=1>(x, s) }",
    "a test for NaN": "(float[n] x) => (bool[n] y) { y = IsNaN(x) }",
    "nothing to reduce": "(float[2,0] x) => (float[1,1] y) { y = ReduceSum(x) }",
    "rounding": "(float[n] x) => (float[n] y) { y = Round(x) }",
    "an unknown rank": "(float[] x) => (float[] y) { y = Relu(x) }",
    "data-dependent sizes": "(float[n] x) => (int64[1,?] y) { r = Relu(x) y = NonZero(r) }",
}


@pytest.mark.parametrize("text", ODD_MODELS.values(), ids=ODD_MODELS)
def test_odd_models_equal_themselves(text):
    model = parse(text, opset=21, w=(37, 3), kernel=(1, 1, 7, 7))
    report = sw.validate(model, model)
    assert report.passed, report


def test_dims_pin_a_size_or_try_both_ends():
    model = parse("(float[batch,seq] x) => (float[batch,seq] y) { y = Relu(x) }")
    sets = drawn(model, dims=parse_dims(["batch=4", "seq=2..512"]))
    assert {feeds["x"].shape for feeds in sets} == {(4, 2), (4, 7), (4, 512)}
    with pytest.raises(sw.ShardwrightError, match="Did you mean 'batch'"):
        drawn(model, dims={"bacth": 2})
    with pytest.raises(sw.ShardwrightError, match="at most"):
        drawn(model, dims={"seq": 10**12})


@pytest.mark.parametrize("text", ["n", "n=", "=2", "n=-1", "n=5..2", "n=1.5", "n=1..2..3"])
def test_bad_dims(text):
    with pytest.raises(sw.ShardwrightError):
        parse_dims([text])


def test_amounts_of_bytes():
    assert [parse_bytes(x) for x in (12, "1.5kB", "4GiB")] == [12, 1500, 4 << 30]
    with pytest.raises(sw.ShardwrightError):
        parse_bytes("lots")


def test_inputs_that_are_not_given_are_made_to_fit():
    ids = np.ones((2, 9), np.int32)
    (feeds,) = drawn(tiny.transformer(), inputs={"input_ids": ids})
    assert feeds["attention_mask"].shape == (2, 9)
    with pytest.raises(sw.ShardwrightError, match="takes int64"):
        drawn(tiny.transformer(), inputs={"input_ids": ids[0]})
    with pytest.raises(sw.ShardwrightError, match="Did you mean 'input_ids'"):
        drawn(tiny.transformer(), inputs={"input_id": ids})
