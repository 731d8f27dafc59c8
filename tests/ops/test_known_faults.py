"""Mistakes that partitioners are known to make. test_statistics.py has those about ties."""

import numpy as np
import pytest

from tests.ops.support import split, split_both_ways
from tests.splitting import kinds


@pytest.mark.parametrize(
    "nodes",
    [
        "p = MatMul(x, w) y = Add(p, b)",
        "p = MatMul(x, w) one = Constant<value_float=1.0>() y = Sub(one, p)",
        "p = MatMul(x, w) q = Add(p, b) y = ReduceSum(q)",
        "p = MatMul(x, w) y = Sum(p, b, b)",
        "y = Gemm<beta=0.5>(x, w, b)",
    ],
)
@pytest.mark.parametrize("devices", [2, 4])
def test_a_bias_after_a_split_product_is_added_once(nodes, devices):
    parts = split(f"(float[2,3] x) => (y) {{ {nodes} }}", "_, d", devices, w=(3, 4), b=(4,))
    assert kinds(parts) == ["all_reduce"]


@pytest.mark.parametrize(("rows", "devices"), [(5, 2), (3, 4)])
def test_the_mean_is_of_all_rows(rows, devices):
    text = "(float[N,4] x) => (y) { y = ReduceMean<axes=[0]>(x) }"
    for parts in split_both_ways(text, "d, _", devices, [1, rows], 13):
        assert kinds(parts) == ["all_reduce"]


def test_halves_that_cut_a_row_are_resharded_before_a_reshape():
    text = "(float[12] x) => (y) { y = Reshape(x, shape) }"
    assert len(split(text, "d", shape=np.array([3, 4])).collectives) == 1
    assert kinds(split(text, "d", shape=np.array([4, 3]))) == []


@pytest.mark.parametrize("opset", [11, 20])
def test_batch_one_on_two_devices(opset):
    text = """(float[N,2,4,4] x) => (y) {
        c = Conv(x, w)
        p = MaxPool<kernel_shape=[2,2]>(c)
        flat = Reshape(p, shape)
        s = Softmax(flat)
        y = ArgMax<axis=1>(s) }"""
    weights = {"w": (3, 2, 2, 2), "shape": np.array([0, -1])}
    symbolic, _ = split_both_ways(text, "d, _, _, _", 2, [3, 1], opset, **weights)
    assert kinds(symbolic) == []
