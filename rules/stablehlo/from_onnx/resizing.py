"""Resize, one axis at a time, with the positions and weights worked out beforehand."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from shardwright.graph.nodes import setting
from shardwright.graph.shapes.windows import resized_axes
from shardwright.rules.opsets.form import Blocked
from shardwright.rules.stablehlo.from_onnx.emitter import Hlo, dtype, shape
from shardwright.rules.stablehlo.from_onnx.registry import raises, result_shape

Array = NDArray[Any]

_TIE = 1e-6
"""onnxruntime takes a position this near to a half for one."""

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x.astype(float) - 0.5 - _TIE),
    "round_prefer_ceil": lambda x: np.floor(x.astype(float) + 0.5 + _TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}


@raises("Resize", wide=True)
def resize(node: ir.Node, h: Hlo, x: ir.Value, *_: ir.Value | None) -> ir.Value:
    """`gather` and a weighted sum; refused if it crops, antialiases or keeps an aspect ratio."""
    mode = setting(node, "mode", "nearest")
    if setting(node, "antialias", 0):
        raise Blocked("antialias is not supported")
    if setting(node, "keep_aspect_ratio_policy", "stretch") != "stretch":
        raise Blocked("keep_aspect_ratio_policy is not supported")
    if mode != "nearest" and dtype(x).is_integer():
        raise Blocked("integers cannot be interpolated")
    if shape(x) == result_shape(node):
        return x
    scales = setting(node, "scales")
    for index, along in enumerate(resized_axes(node)):
        size, target = shape(x)[along], result_shape(node)[along]
        scale = np.float32(scales[index]) if scales else np.float32(target) / np.float32(size or 1)
        if scale == 1 and size == target:
            continue
        sources = _sources(node, size, target, scale)
        if mode == "nearest":
            nearest = _ROUNDINGS[setting(node, "nearest_mode", "round_prefer_floor")](sources)
            x = h.take(x, along, nearest.clip(0, size - 1))
        else:
            x = _interpolated(node, h, x, along, sources)
    return x


def _sources(node: ir.Node, size: int, target: int, scale: np.float32) -> Array:
    """Where each result lies in the operand: in float32, so that ties fall as in onnxruntime."""
    positions: Array = np.arange(target, dtype=np.float32)
    centres: Array = (positions + 0.5) / float(scale) - 0.5
    match mode := setting(node, "coordinate_transformation_mode", "half_pixel"):
        case "half_pixel":
            return centres
        case "pytorch_half_pixel":
            return centres if target > 1 else positions
        case "half_pixel_symmetric":
            offset = size / 2 * (1 - target / (scale * size))
            return np.asarray(offset + (np.arange(target) + 0.5) / scale - 0.5, np.float32)
        case "align_corners":
            return np.asarray(positions * (size - 1) / max(target - 1, 1))
        case "asymmetric":
            return positions / float(scale)
    raise Blocked(f"the coordinate_transformation_mode {mode} is not supported")


def _interpolated(node: ir.Node, h: Hlo, x: ir.Value, along: int, sources: Array) -> ir.Value:
    is_cubic, last = setting(node, "mode") == "cubic", shape(x)[along] - 1
    taps = np.floor(sources) + np.array([-1, 0, 1, 2] if is_cubic else [0, 1])[:, None]
    gap = np.abs(taps - sources)
    weights = 1 - gap
    if is_cubic:
        a = setting(node, "cubic_coeff_a", -0.75)
        near, far = ((a + 2) * gap - a - 3) * gap**2 + 1, a * (((gap - 5) * gap + 8) * gap - 4)
        weights = np.where(gap <= 1, near, far)
    if setting(node, "exclude_outside", 0):
        weights = weights * ((taps >= 0) & (taps <= last))
        weights /= weights.sum(axis=0)
    terms = []
    for positions, factors in zip(taps.clip(0, last), weights, strict=True):
        taken = h.take(x, along, positions)
        spread = h.broadcast(h.constant(factors, dtype(x)), shape(taken), [along])
        terms.append(h.multiply(taken, spread))
    return reduce(h.add, terms)
