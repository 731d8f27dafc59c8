"""Inferred sizes are the ones that onnxruntime gives."""

import numpy as np
import pytest

from shardwright.api.models import load_with_shapes
from shardwright.graph.values import dims
from shardwright.sharding.sizes import evaluate, is_known
from tests.support import parse, random_feeds, reference


@pytest.mark.parametrize(
    "nodes",
    [
        "y = MaxPool<kernel_shape=[2], strides=[3], pads=[1,1], ceil_mode=1>(x)",
        "y = AveragePool<kernel_shape=[3], strides=[2], pads=[1,1], ceil_mode=1>(x)",
        'y = Conv<strides=[2], auto_pad="SAME_LOWER">(x, w)',
        "y = Conv<strides=[3], dilations=[2], pads=[2,2]>(x, w)",
        "y = MaxPool<kernel_shape=[3], strides=[3]>(x)",
        "y = LpPool<kernel_shape=[4], strides=[2]>(x)",
        "t = Transpose<perm=[1,0,2]>(w) y = ConvTranspose<strides=[2], pads=[1,0]>(x, t)",
        "y = Resize(x, , scales)",
        'y = Einsum<equation="bcn,bcn->bn">(one, x)',
        'y = Einsum<equation="...n,...n">(x, one)',
    ],
)
def test_symbolic_sizes_hold_at_every_length(nodes):
    weights = {"w": (3, 2, 3), "one": (1, 2, 1), "scales": np.float32([1, 2, 0.5])}
    model = parse(f"(float[3,2,n] x) => (y) {{ {nodes} }}", 22, **weights)
    sizes = dims(load_with_shapes(model).graph.outputs[0])
    for n in range(2, 10):
        (y,) = reference(model, random_feeds(model, n=n))
        assert tuple(evaluate(size, {"n": n}) for size in sizes) == y.shape


def test_nested_functions_are_inferred_once_each():
    header = '<domain: "local", opset_import: ["": 20, "local": 1]>'
    functions = [f"{header} f0 (x) => (y) {{ y = Transpose(x) }}"]
    functions += [
        f"{header} f{i + 1} (x) => (y) {{ t = local.f{i}(x) y = local.f{i}(t) }}" for i in range(18)
    ]
    model = parse("(float[2,3] x) => (y) { y = local.f18(x) }", functions=" ".join(functions))
    assert dims(load_with_shapes(model).graph.outputs[0]) == (2, 3)


def test_two_calls_do_not_share_a_size_that_the_data_decides():
    function = '<domain: "local", opset_import: ["": 20]> f (x) => (y) { y = NonZero(x) }'
    text = "(float[4] a, float[4] b) => (y, z) { y = local.f(a) z = local.f(b) }"
    y, z = map(dims, load_with_shapes(parse(text, functions=function)).graph.outputs)
    assert not is_known(y[1]) and y[1] != z[1]
