"""Reductions over a split dimension exchange statistics, not the tensor."""

import numpy as np
import pytest

from tests.ops.support import split, split_both_ways
from tests.splitting import assert_same_when_split, kinds
from tests.support import parse

LONG = 301
WEIGHTS = {
    "s": (4,),
    "b": (4,),
    "mean": (4,),
    "v": np.ones(4, np.float32),
    "one": np.ones(1, np.float32),
    "last": np.array([-1]),
    "two": np.array(2),
}


@pytest.mark.parametrize(
    ("opset", "node"),
    [
        (11, "y = Softmax(x)"),
        (13, "y = Softmax(x)"),
        (13, "y = LogSoftmax(x)"),
        (13, "y = Hardmax(x)"),
        (17, "y = LayerNormalization<axis=1>(x, one, one)"),
        (17, "n, m, i = LayerNormalization(x, one) k = Add(n, m) y = Mul(k, i)"),
        (23, "y = RMSNormalization<axis=1>(x, one)"),
        (11, "y = InstanceNormalization<epsilon=0.1>(x, s, b)"),
        (21, "y = GroupNormalization<num_groups=2>(x, s, b)"),
        (15, "y, m, n = BatchNormalization<training_mode=1>(x, s, b, mean, v)"),
        (15, "n, m, y = BatchNormalization<training_mode=1>(x, s, b, mean, v)"),
        (13, "y = MeanVarianceNormalization<axes=[0,2]>(x)"),
        (11, "y = LpNormalization<p=1>(x)"),
        (11, "y = LpNormalization(x)"),
        (11, "y = ReduceL2<axes=[1,2], keepdims=0>(x)"),
        (18, "y = ReduceLogSumExp(x, last)"),
        (11, "a = Abs(x) y = ReduceLogSum(a)"),
        (11, "y = GlobalAveragePool(x)"),
        (11, "y = GlobalMaxPool(x)"),
        (11, "y = GlobalLpPool<p=3>(x)"),
        (11, "y = CumSum(x, two)"),
        (14, "y = CumSum<exclusive=1, reverse=1>(x, two)"),
        (26, "y = CumProd<reverse=1>(x, two)"),
        (11, "i = ArgMin<axis=2>(x) y = Cast<to=1>(i)"),
    ],
)
def test_only_statistics_cross(opset, node):
    text = f"(float[2,4,N] x) => (y) {{ {node} }}"
    weights = {name: w for name, w in WEIGHTS.items() if f" {name}" in node}
    _, fixed = split_both_ways(text, "_, _, d", 3, [2, 4, 7, LONG], opset, **weights)
    assert 0 < max(step.bytes for step in fixed.collectives) <= 2 * 4 * 3 * 8


@pytest.mark.parametrize("dtype", ["float16", "double"])
@pytest.mark.parametrize("op", ["Softmax", "LpNormalization", "ReduceLogSumExp"])
def test_other_float_types(dtype, op):
    split(f"({dtype}[3,50] x) => (y) {{ y = {op}(x) }}", "_, d", 2, 13, tolerance=2e-3)


@pytest.mark.parametrize("op", ["Softmax", "ReduceLogSumExp<axes=[1]>", "ArgMax<axis=1>"])
def test_masked_shares_large_numbers_and_nan(op):
    low = -np.inf
    rows = [[low, low, 1, 2], [900, 0, 901, low], [low] * 4]
    rows += [[1, 0, np.nan, 2], [np.nan, 0, 1, 2]] * op.startswith("Arg")
    model = parse(f"(float[N,4] x) => (y) {{ y = {op}(x) }}", 13)
    assert_same_when_split(model, {"x": np.float32(rows)}, mesh={"d": 2}, shard={"x": "_, d"})


def test_a_large_mean_does_not_cancel_the_variance():
    model = parse("(float[2,64] x) => (y) { y = LayerNormalization(x, s) }", s=(64,))
    x = (np.random.default_rng(0).normal(size=(2, 64)) + 1000).astype(np.float32)
    assert_same_when_split(model, {"x": x}, tolerance=1e-3, mesh={"d": 2}, shard={"x": "_, d"})


@pytest.mark.parametrize(
    "node",
    [
        "y = ArgMax<axis=1>(x)",
        "y = ArgMax<axis=1, select_last_index=1, keepdims=0>(x)",
        "y = ArgMin<axis=-1, select_last_index=1>(x)",
        "v, y = TopK(x, k)",
        "v, y = TopK<largest=0>(x, k)",
        "y, i = TopK(x, k)",
    ],
)
@pytest.mark.parametrize("dtype", ["int32", "float"])
def test_ties_go_to_the_same_global_index(node, dtype):
    cast = f"x = Cast<to={1 if dtype == 'float' else 6}>(n)"
    text, k = f"(int64[6,N] n) => (y) {{ {cast} {node} }}", {"k": np.array([3])}
    _, fixed = split_both_ways(text, {"n": "_, b+a"}, {"a": 2, "b": 2}, [3, 5, 9, LONG], **k)
    assert max(step.bytes for step in fixed.collectives) <= 6 * 4 * 3 * 8
    split(text.replace("6,N", "6,12"), {"n": "_, (3, 4:d)"}, 2, **k)


def test_group_norm_splits_between_groups_for_free():
    text = "(float[2,12,5] x) => (y) { y = GroupNormalization<num_groups=3>(x, s, s) }"
    assert kinds(split(text, "_, (3:d, 4), _", 2, 21, s=(12,))) == []
    assert kinds(split(text, "_, (3, 4:d), _", 2, 21, s=(12,))) == ["all_reduce"] * 2


@pytest.mark.parametrize("op", ["SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss"])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_losses_weigh_all_samples(op, reduction):
    text = f"""(float[N,3,4] x, int64[N,4] t) => (y) {{
        y = {op}<reduction="{reduction}", ignore_index=1>(x, t, w) }}"""
    for parts in split_both_ways(text, "d, _, _", 3, [1, 2, 7], w=np.float32([1, 2, 3])):
        assert set(kinds(parts)) <= {"all_reduce"}
