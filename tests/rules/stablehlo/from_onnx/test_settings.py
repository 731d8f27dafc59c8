"""Ops with many settings, drawn at random, against onnxruntime: right or refused."""

import random

import numpy as np
import pytest

pytest.importorskip("jax")

import shardwright as sw
from shardwright.formats.stablehlo.xla import XlaProgram
from shardwright.rules.stablehlo.raising import raise_to_stablehlo
from tests.support import assert_close, parse, random_feeds, reference

MODES = ["half_pixel", "pytorch_half_pixel", "half_pixel_symmetric", "align_corners", "asymmetric"]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


def numbers(rng, low, high, count=2):
    return [rng.randint(low, high) for _ in range(count)]


def window(rng):
    kernel, mode = numbers(rng, 1, 3), rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID", "", "", ""])
    pads = [rng.randrange(size) for size in kernel * 2]
    padding = f'auto_pad="{mode}"' if mode else f"pads={pads}"
    steps = f"strides={numbers(rng, 1, 3)}, dilations={rng.choice([[1, 1], numbers(rng, 1, 2)])}"
    return kernel, f"kernel_shape={kernel}, {steps}, {padding}"


def convolution(rng):
    (kernel, settings), groups = window(rng), rng.choice([1, 2])
    if rng.random() < 0.4:
        return f"Conv<{settings}, group={groups}>(x, w)", {"w": (4, 2 // groups, *kernel)}
    extra = rng.choice(["", ", output_padding=[1, 0]", f", output_shape={numbers(rng, 4, 14)}"])
    return f"ConvTranspose<{settings}, group={groups}{extra}>(x, w)", {"w": (2, 3, *kernel)}


def pooling(rng):
    kind = rng.choice(["MaxPool", "AveragePool", "AveragePool", "LpPool"])
    extra = f", count_include_pad={rng.randint(0, 1)}" if kind == "AveragePool" else ""
    return f"{kind}<{window(rng)[1]}, ceil_mode={rng.randint(0, 1)}{extra}>(x)", {}


def resize(rng):
    mode = rng.choice(["nearest", "nearest", "linear", "cubic"])
    settings = f'mode="{mode}", coordinate_transformation_mode="{rng.choice(MODES)}"'
    settings += f', nearest_mode="{rng.choice(ROUNDINGS)}"'
    if rng.random() < 0.5:
        return f"Resize<{settings}>(x, , , s)", {"s": np.int64([1, 2, *numbers(rng, 1, 14)])}
    scales = rng.choices([0.4, 0.5, 1, 1.1, 1.5, 2, 3], k=2)
    return f"Resize<{settings}>(x, , s)", {"s": np.float32([1, 1, *scales])}


def layout(rng):
    axes = np.int64([-1, 2])
    if rng.random() < 0.5:
        mode = rng.choice(["constant", "reflect", "edge", "wrap"])
        return f'Pad<mode="{mode}">(x, p, , a)', {"p": np.int64(numbers(rng, -2, 4, 4)), "a": axes}
    starts, ends = np.int64(numbers(rng, -9, 9)), np.int64(numbers(rng, -9, 9))
    steps = np.int64(rng.choices([-3, -1, 1, 2], k=2))
    return "Slice(x, s, e, a, t)", {"s": starts, "e": ends, "a": axes, "t": steps}


def float_range(rng):
    start, step = rng.randint(-9, 9) / 10, rng.choice([0.1, 0.3, -0.7, 2])
    ends = {"s": start, "e": start + step * rng.randint(-1, 30), "t": step}
    return "Range(s, e, t)", {name: np.float32(end) for name, end in ends.items()}


def compared(draw, seed):
    """Whether onnxruntime ran the drawn op, and it was raised. Fails if the two then differ."""
    rng = random.Random(seed)
    sizes, (call, weights) = numbers(rng, 3, 8), draw(rng)
    proto = parse(f"(float{[1, 2, *sizes]} x) => (float[] y) {{ y = {call} }}", **weights)
    feeds, model = random_feeds(proto), sw.load(proto)
    try:
        expected = reference(proto, feeds)
    except Exception:
        return False
    try:
        raise_to_stablehlo(model, {})
    except sw.ShardwrightError as refusal:
        assert str(refusal).startswith("cannot convert to StableHLO")
        return False
    print(seed, sizes, call, weights)
    assert_close(list(XlaProgram(model).run(feeds).values()), expected)
    return True


@pytest.mark.parametrize("draw", [convolution, pooling, resize, layout, float_range])
@pytest.mark.parametrize("count", [20, pytest.param(300, marks=pytest.mark.real)])
def test_random_settings(draw, count):
    assert sum(compared(draw, seed) for seed in range(count)) > count / 3
