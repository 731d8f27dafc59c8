"""Ops for which it matters where a share lies."""

import numpy as np
import pytest

from tests.ops.support import split_both_ways
from tests.splitting import assert_same_when_split, kinds
from tests.support import parse


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
@pytest.mark.parametrize("pads", [[0, 2, 0, 1], [1, 0, 1, 3], [0, -1, 0, 2]])
def test_pad(mode, pads):
    text = f'(float[3,N] x) => (y) {{ y = Pad<mode="{mode}">(x, pads) }}'
    _, fixed = split_both_ways(text, "_, d", 3, [4, 5, 6, 13], pads=np.array(pads))
    assert (kinds(fixed) == []) == (mode != "wrap" and min(pads) >= 0)


@pytest.mark.parametrize("mode", ["constant", "edge"])
def test_a_share_that_is_all_border(mode):
    text = f'(float[N] x) => (y) {{ y = Pad<mode="{mode}">(x, pads) }}'
    split_both_ways(text, {"y": "d"}, 4, [1, 3, 2], 11, pads=np.array([7, 6]))


@pytest.mark.parametrize(
    "settings",
    [
        'mode="nearest"',
        'mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor"',
        'mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="ceil"',
        'mode="nearest", nearest_mode="floor"',
        'mode="linear"',
        'mode="linear", coordinate_transformation_mode="asymmetric"',
        'mode="cubic", exclude_outside=1',
        'mode="linear", coordinate_transformation_mode="align_corners"',
    ],
)
@pytest.mark.parametrize("times", [2, 3])
def test_resize_in_space(settings, times):
    text = f"(float[1,2,N,3] x) => (y) {{ y = Resize<{settings}>(x, , scales) }}"
    scales = np.float32([1, 1, times, 1.5])
    for parts in split_both_ways(text, "_, _, d, _", 3, [1, 2, 5, 16], scales=scales):
        assert ("all_gather" in kinds(parts)) == ("align_corners" in settings)


@pytest.mark.parametrize("spec", ["d, _, _, _", "_, d, _, _", "_, _, d, _"])
def test_resize_to_computed_sizes(spec):
    text = """(float[N,4,N,3] x) => (y) {
        shape = Shape(x)
        sizes = Mul(shape, times)
        y = Resize<mode="linear">(x, , , sizes) }"""
    for parts in split_both_ways(text, spec, 2, [1, 7], times=np.array([1, 1, 2, 3])):
        assert "all_gather" not in kinds(parts)


@pytest.mark.parametrize(
    ("node", "shard"),
    [
        ("y = Trilu(x)", {"x": "d, _"}),
        ("y = Trilu<upper=0>(x, k)", {"x": "_, d"}),
        ("y = EyeLike<k=1>(x)", {"x": "_, d"}),
        ("y = Tile(x, repeats)", {"x": "d, _"}),
        ("y = Tile(x, repeats)", {"x": "_, d"}),
        ("n = Size(x) y = Range(n, k, k)", {"y": "d"}),
    ],
)
def test_no_data_moves(node, shard):
    weights = {"k": np.array(-2), "repeats": np.array([2, 3])}
    for parts in split_both_ways(
        f"(float[N,5] x) => (y) {{ {node} }}", shard, 3, [1, 7], **weights
    ):
        assert kinds(parts) == []


@pytest.mark.parametrize("spec", ["d, _, _, _", "_, _, d, _", "_, _, _, d"])
@pytest.mark.parametrize("mode", ["DCR", "CRD"])
def test_blocks_move_within_a_share(spec, mode):
    text = f"""(float[2,8,N,3] x) => (y) {{
        wide = DepthToSpace<blocksize=2, mode="{mode}">(x)
        y = SpaceToDepth<blocksize=2>(wide) }}"""
    for parts in split_both_ways(text, spec, 2, [1, 5]):
        assert kinds(parts) == []


@pytest.mark.parametrize(("op", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
@pytest.mark.parametrize("shard", [{"x": "_, d, _"}, {"w": "d, _, _"}])
def test_recurrent_layers_split_by_batch_and_direction(op, gates, shard):
    activations = ['"Sigmoid"', *['"Tanh"'] * 2][: max(gates - 1, 1)]
    listed = ", ".join([*activations, '"Softsign"', *activations[1:]])
    text = f"""(float[4,N,3] x, float[2,N,5] h) => (y, last) {{
        y, last = {op}<hidden_size=5, direction="bidirectional",
                       activations=[{listed}]>(x, w, r, b, , h) }}"""
    weights = {"w": (2, 5 * gates, 3), "r": (2, 5 * gates, 5), "b": (2, 10 * gates)}
    for parts in split_both_ways(text, shard, 3, [1, 4], **weights):
        assert kinds(parts) == []


@pytest.mark.parametrize(
    ("start", "end", "step"), [(0, 99, 2), (1, -1, 3), (5, 7, 4), (-1, -99, -1)]
)
@pytest.mark.parametrize("shard", [{"x": "_, d"}, {"y": "_, d"}])
def test_slices_with_steps(start, end, step, shard):
    text = "(float[3,N] x) => (y) { y = Slice(x, starts, ends, axes, steps) }"
    bounds = {"starts": [1, start], "ends": [3, end], "axes": [0, 1], "steps": [1, step]}
    weights = {name: np.array(value) for name, value in bounds.items()}
    for parts in split_both_ways(text, shard, 3, [1, 2, 6, 13], **weights):
        assert step < 0 or "all_gather" not in kinds(parts)


@pytest.mark.parametrize("spec", ["(2, 2:d), _", "_, (2, 2:d)"])
def test_strings_are_sliced_into_factored_shares(spec):
    model = parse("(string[4,4] x) => (string[4,4] y) { y = Identity(x) }")
    feeds = {"x": np.array(list("abcdefghijklmnop"), object).reshape(4, 4)}
    assert_same_when_split(model, feeds, mesh={"d": 2}, shard={"x": "_, _", "y": spec})
