import random

import numpy as np
import pytest

from tests.ops.support import split, split_both_ways
from tests.splitting import assert_same_when_split, kinds
from tests.support import parse, random_feeds

IMAGE = "(float[2,4,N,5] x) => (float[?,?,?,?] y)"


def random_window(rng, op):
    """A node with a random path along the split dimension, and the fewest rows that it takes."""
    kernel, stride = rng.randint(1, 4), rng.randint(1, 3)
    dilation = rng.choice([1, 1, 2]) if op != "LpPool" else 1
    settings = [f"kernel_shape=[{kernel},2]", f"strides=[{stride},2]"]
    if rng.random() < 0.25 and kernel >= stride and op != "ConvTranspose":
        settings.append(f'auto_pad="{rng.choice(["SAME_UPPER", "SAME_LOWER"])}"')
        least = 1
    else:
        before, after = rng.randrange(kernel), rng.randrange(kernel)
        settings += [f"pads=[{before},1,{after},0]", f"dilations=[{dilation},1]"]
        least = max((kernel - 1) * dilation + 1 - before - after, dilation)
        if op == "ConvTranspose":
            settings.append(f"output_padding=[{rng.randrange(stride)},0]")
            least = kernel
        elif "Pool" in op:
            settings.append(f"ceil_mode={rng.randint(0, 1)}")
    if op == "AveragePool":
        settings.append(f"count_include_pad={rng.randint(0, 1)}")
    weights = {"w": (4, 4, kernel, 2), "b": (4,)} if "Conv" in op else {}
    return f"y = {op}<{', '.join(settings)}>({', '.join(['x', *weights])})", least, weights


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose", "MaxPool", "AveragePool", "LpPool"])
@pytest.mark.parametrize("seed", range(8))
def test_random_windows_split_in_space(op, seed):
    rng = random.Random(f"{op}{seed}")
    node, least, weights = random_window(rng, op)
    lengths = [*range(least, least + 7), rng.randint(least, 24)]
    split_both_ways(f"{IMAGE} {{ {node} }}", "_, _, d, _", rng.randint(2, 4), lengths, **weights)


def test_a_network_exchanges_one_halo_for_each_wide_window():
    text = """(float[1,3,N,16] x) => (float[1,4,?,4] y) {
        a = Conv<pads=[1,1,1,1]>(x, w)
        n = BatchNormalization(a, s, s, s, v)
        r = Relu(n)
        p = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(r)
        c = Conv(p, point)
        e = Add(c, p)
        y = AveragePool<kernel_shape=[2,2], strides=[2,2]>(e) }"""
    weights = {"w": (4, 3, 3, 3), "point": (4, 4, 1, 1), "s": (4,), "v": np.ones(4, np.float32)}
    symbolic, fixed = split_both_ways(text, "_, _, d, _", 2, [3, 9, 32], **weights)
    assert kinds(symbolic) == ["all_to_all"] * 3
    assert kinds(fixed) == ["all_to_all"] * 2  # The last windows do not straddle the cut.


def test_both_spatial_dimensions_split_with_their_corners():
    text = "(float[1,2,9,N] x) => (float[1,3,9,?] y) { y = Conv<pads=[1,1,1,1]>(x, w) }"
    for parts in split_both_ways(text, "_, _, a, b", {"a": 2, "b": 2}, [1, 7], w=(3, 2, 3, 3)):
        assert kinds(parts) == ["all_to_all"]


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize(
    ("groups", "shard", "devices", "expected"),
    [
        (1, {"x": "d, _, _"}, 3, []),
        (1, {"y": "_, d, _"}, 3, []),
        (1, {"x": "_, d, _"}, 3, ["all_reduce"]),
        (2, {"x": "_, d, _"}, 2, []),
        (2, {"y": "_, d, _"}, 4, []),
        (2, {"x": "_, (2, 4:d), _"}, 2, ["all_reduce"]),
        (8, {"x": "_, d, _"}, 3, []),
        (2, {"x": "_, d, _"}, 3, ["all_gather"]),
    ],
)
def test_channels_and_groups(op, groups, shard, devices, expected):
    text = f"(float[2,8,6] x) => (float[2,8,?] y) {{ y = {op}<group={groups}>(x, w, b) }}"
    assert kinds(split(text, shard, devices, w=(8, 8 // groups, 3), b=(8,))) == expected


@pytest.mark.parametrize("spec", ["d, _, _, _", "_, d, _, _", "_, _, d, _"])
@pytest.mark.parametrize("order", [0, 1])
def test_max_pool_gives_global_indices(spec, order):
    text = f"""(float[N,5,6,4] x) => (float[N,5,5,3] y, int64[N,5,5,3] i) {{
        y, i = MaxPool<kernel_shape=[2,2], storage_order={order}>(x) }}"""
    split_both_ways(text, spec, 2, [1, 3])


def test_local_response_norm_exchanges_neighbouring_channels():
    text = "(float[2,N,3,3] x) => (float[2,N,3,3] y) { y = LRN<size=5, alpha=0.9>(x) }"
    for parts in split_both_ways(text, "_, d, _, _", 3, [1, 2, 4, 16]):
        assert kinds(parts) == ["all_to_all"]


@pytest.mark.parametrize("dtype", ["float", "double", "float16"])
@pytest.mark.parametrize("dilation", [1, 2])
def test_max_pool_of_nothing_but_minus_infinity(dtype, dilation):
    node = f"y = MaxPool<kernel_shape=[2], pads=[1,1], dilations=[{dilation}]>(x)"
    model = parse(f"({dtype}[1,1,N] x) => (y) {{ {node} }}")
    feeds = [{"x": np.full_like(random_feeds(model, N=n)["x"], -np.inf)} for n in (2, 6)]
    assert_same_when_split(model, *feeds, mesh={"d": 2}, shard={"x": "_, _, d"})
