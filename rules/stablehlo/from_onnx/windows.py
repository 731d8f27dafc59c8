"""Convolutions and poolings."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple, cast

import numpy as np
import onnx_ir as ir

from shardwright.graph.nodes import setting
from shardwright.graph.shapes.windows import kernel_settings, pads_as_specified, slidings
from shardwright.rules.opsets.form import Blocked
from shardwright.rules.stablehlo.from_onnx.emitter import Hlo, dtype, rank, shape
from shardwright.rules.stablehlo.from_onnx.reductions import per_channel
from shardwright.rules.stablehlo.from_onnx.registry import raises, result_shape


class _Path(NamedTuple):
    """A `Sliding` whose sizes are numbers."""

    size: int
    reach: int
    stride: int
    before: int
    after: int
    windows: int

    @property
    def overhang(self) -> int:
        """How far the last window reaches past the data."""
        return (self.windows - 1) * self.stride + self.reach - self.size - self.before


def _dilations(node: ir.Node) -> list[int]:
    return setting(node, "dilations") or [1] * (len(result_shape(node)) - 2)


def _paths(node: ir.Node) -> list[_Path]:
    paths = [
        _Path(*cast(Any, (s.size, s.reach, s.stride, s.before, s.after, s.count)))
        for s in slidings(node)
    ]
    # With one element left over, both start at the first.
    in_doubt = max(_dilations(node)) > 1 or any(path.overhang < -1 for path in paths)
    if in_doubt and not pads_as_specified(node):
        raise Blocked("onnxruntime and the standard disagree on this auto_pad; give explicit pads")
    return paths


def _convolve(
    node: ir.Node,
    h: Hlo,
    operands: Sequence[ir.Value],
    bias: ir.Value | None,
    kernel_layout: str,
    padding: Sequence[tuple[int, int]],
    **steps: Sequence[int],
) -> ir.Value:
    space = ", ".join(map(str, range(len(padding))))
    layout = f"[b, f, {space}]x[{kernel_layout}, {space}]->[b, f, {space}]"
    result = h.emit(
        "convolution",
        operands,
        result_shape(node),
        None,
        dimension_numbers=f"#stablehlo.conv<{layout}>",
        padding=np.array(padding, np.int64),
        rhs_dilation=_dilations(node),
        feature_group_count=setting(node, "group", 1),
        batch_group_count=1,
        **steps,
    )
    return result if bias is None else h.add(result, per_channel(h, bias, result))


@raises("Conv")
def convolution(
    node: ir.Node, h: Hlo, x: ir.Value, weights: ir.Value, bias: ir.Value | None = None
) -> ir.Value:
    """`convolution`."""
    paths = _paths(node)
    padding, strides = [(p.before, p.after) for p in paths], [p.stride for p in paths]
    return _convolve(node, h, [x, weights], bias, "o, i", padding, window_strides=strides)


@raises("ConvTranspose")
def transposed_convolution(
    node: ir.Node, h: Hlo, x: ir.Value, weights: ir.Value, bias: ir.Value | None = None
) -> ir.Value:
    """`convolution`."""
    (channels, features, *kernel), groups = shape(weights), setting(node, "group", 1)
    if groups > 1:
        grouped = h.reshape(weights, (groups, channels // groups, features, *kernel))
        swapped = h.transpose(grouped, (1, 0, *range(2, rank(grouped))))
        weights = h.reshape(swapped, (channels // groups, groups * features, *kernel))
    mode, padding, strides = setting(node, "auto_pad", "NOTSET"), [], []
    extras = setting(node, "output_padding") or [0] * len(kernel)
    spatial = zip(shape(x)[2:], result_shape(node)[2:], extras, kernel_settings(node), strict=True)
    for size, target, extra, (reach, stride, before, _) in spatial:
        if mode.startswith("SAME") or setting(node, "output_shape"):
            excess = max((size - 1) * stride + reach + extra - target, 0)
            before = (excess + (mode != "SAME_UPPER")) // 2
        elif mode == "VALID":
            before = 0
        padding.append((reach - 1 - before, target + before - (size - 1) * stride - 1))
        strides.append(stride)
    flipped = h.reverse(weights, range(2, rank(weights)))
    return _convolve(node, h, [x, flipped], bias, "i, o", padding, lhs_dilation=strides)


def _pooled(node: ir.Node, h: Hlo, combiner: str, x: ir.Value) -> ir.Value:
    paths = _paths(node)
    return h.reduce_window(
        combiner,
        x,
        [1, 1, *setting(node, "kernel_shape")],
        [(0, 0), (0, 0), *((path.before, max(path.overhang, 0)) for path in paths)],
        [1, 1, *(path.stride for path in paths)],
        [1, 1, *_dilations(node)],
    )


@raises("MaxPool")
def max_pool(node: ir.Node, h: Hlo, x: ir.Value) -> ir.Value:
    """`reduce_window`; refused if its indices are read."""
    return _pooled(node, h, "maximum", x)


@raises("AveragePool", wide=True)
def average_pool(node: ir.Node, h: Hlo, x: ir.Value) -> ir.Value:
    """`reduce_window`."""
    counts, with_padding = [], setting(node, "count_include_pad", 0)
    for path, dilation in zip(_paths(node), _dilations(node), strict=True):
        starts = np.arange(path.windows) * path.stride - path.before
        taps = starts[:, None] + np.arange(0, path.reach, dilation)
        low, high = (-path.before, path.size + path.after) if with_padding else (0, path.size)
        count = np.maximum(((low <= taps) & (taps < high)).sum(axis=1), 1)
        counts.append(count[:1] if len(set(count)) == 1 else count)
    divisor = h.constant(reduce(np.multiply.outer, counts), dtype(x))
    return h.divide(_pooled(node, h, "add", x), divisor)


@raises("LpPool", wide=True)
def norm_pool(node: ir.Node, h: Hlo, x: ir.Value) -> ir.Value:
    """`reduce_window`."""
    p = setting(node, "p", 2)
    return h.power(_pooled(node, h, "add", h.power(h.abs(x), p)), 1 / p)


@raises("LRN", wide=True)
def local_response(node: ir.Node, h: Hlo, x: ir.Value) -> ir.Value:
    """`reduce_window`."""
    size, window, padding = setting(node, "size"), [1] * rank(x), [(0, 0)] * rank(x)
    window[1], padding[1] = size, ((size - 1) // 2, size // 2)
    energy = h.reduce_window("add", h.multiply(x, x), window, padding)
    base = h.add(h.multiply(energy, setting(node, "alpha", 1e-4) / size), setting(node, "bias", 1))
    return h.divide(x, h.power(base, setting(node, "beta", 0.75)))
