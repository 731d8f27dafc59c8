"""The geometry of sliding windows and of resampling, and the sizes that follow from it."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir
from msgspec import Struct

from shardwright.graph.nodes import NotConstant, setting
from shardwright.graph.shapes.sizes import as_size, listed, needed, result_sizes
from shardwright.graph.values import Dims
from shardwright.sharding import sizes as sz
from shardwright.sharding.sizes import Size


class Sliding(Struct, frozen=True):
    """A window's path along one dimension."""

    size: Size
    reach: int
    """How far one window extends, with its dilation."""
    stride: int
    before: Size
    after: Size
    count: Size
    """The number of windows."""


def _weights(node: ir.Node) -> Dims:
    return needed(node.inputs[3 if node.op_type == "QLinearConv" else 1])


def kernel_settings(node: ir.Node) -> list[tuple[int, int, int, int]]:
    """For each spatial dimension: the reach, the stride, and the two pads as they are written."""
    kernel = setting(node, "kernel_shape") or _weights(node)[2:]
    if not all(isinstance(size, int) for size in kernel):
        raise NotConstant("kernel_shape")
    rank = len(kernel)
    dilations, strides = (setting(node, name) or [1] * rank for name in ("dilations", "strides"))
    pads = setting(node, "pads") or [0] * 2 * rank
    reaches = [(size - 1) * step + 1 for size, step in zip(kernel, dilations, strict=True)]
    return list(zip(reaches, strides, pads[:rank], pads[rank:], strict=True))


def slidings(node: ir.Node) -> list[Sliding]:
    """How a convolution or a pooling passes along each spatial dimension."""
    mode, found = setting(node, "auto_pad", "NOTSET"), []
    before: Size
    after: Size
    for size, settings in zip(needed(node.inputs[0])[2:], kernel_settings(node), strict=True):
        reach, stride, before, after = settings
        if mode.startswith("SAME"):
            count = (size + stride - 1) // stride
            both = sz.maximum((count - 1) * stride + reach - size, 0)
            before = (both + (mode == "SAME_LOWER")) // 2
            found.append(Sliding(size, reach, stride, before, both - before, count))
            continue
        if mode == "VALID":
            before = after = 0
        if setting(node, "ceil_mode", 0):  # The last window may overhang, but starts in the data.
            count = (size + before + sz.minimum(after - reach + stride, 0) + stride - 1) // stride
        else:
            count = (size + before + after - reach) // stride + 1
            if node.op_type.endswith("Pool"):
                count = _rounded_towards_zero(count, size, before + after - reach, stride)
        found.append(Sliding(size, reach, stride, before, after, count))
    return found


def _rounded_towards_zero(count: Size, size: Size, slack: Size, stride: int) -> Size:
    """onnxruntime pools one window from an input that is less than a stride too short for it."""
    if stride == 1 or sz.non_negative(slack + 1):
        return count
    fits: Size = 1
    if not sz.non_negative(slack + stride):
        fits = sz.minimum(sz.maximum(size + slack + stride, 0), 1)
    return sz.maximum(count, fits)


def pads_as_specified(node: ir.Node) -> bool:
    """False for the automatic padding on which onnxruntime and the standard may disagree."""
    if not setting(node, "auto_pad", "").startswith("SAME"):
        return True
    dilated = any(step != 1 for step in setting(node, "dilations", ()))
    return not dilated and all(reach >= stride for reach, stride, _, _ in kernel_settings(node))


def _spatial(node: ir.Node) -> Dims:
    try:
        return tuple(sliding.count for sliding in slidings(node))
    except NotConstant:
        return tuple(sz.unknown() for _ in needed(node.inputs[0])[2:])


@result_sizes("Conv", "ConvInteger", "QLinearConv")
def _convolution(node: ir.Node) -> list[Dims]:
    return [(needed(node.inputs[0])[0], _weights(node)[0], *_spatial(node))]


@result_sizes("ConvTranspose")
def _transposed_convolution(node: ir.Node) -> list[Dims]:
    batch, _, *image = needed(node.inputs[0])
    mode, channels = (
        setting(node, "auto_pad", "NOTSET"),
        _weights(node)[1] * setting(node, "group", 1),
    )
    if given := setting(node, "output_shape"):
        return [(batch, channels, *given[-len(image) :])]
    try:
        kernel = kernel_settings(node)
    except NotConstant:
        return [(batch, channels, *(sz.unknown() for _ in image))]
    extras, sizes = setting(node, "output_padding") or [0] * len(image), list[Size]()
    for size, extra, (reach, stride, before, after) in zip(image, extras, kernel, strict=True):
        if not mode.startswith("SAME"):
            sizes.append((size - 1) * stride + reach + extra - (before + after) * (mode != "VALID"))
        else:  # onnxruntime does not pad outwards to reach the standard's size.
            sizes.append(size * stride if reach + extra >= stride else sz.unknown())
    return [(batch, channels, *sizes)]


@result_sizes("MaxPool", "AveragePool", "LpPool")
def _pooling(node: ir.Node) -> list[Dims]:
    dilated = any(step != 1 for step in setting(node, "dilations", ()))
    sizes = _spatial(node)
    if dilated and not pads_as_specified(node):
        sizes = tuple(sz.unknown() for _ in sizes)
    return [(*needed(node.inputs[0])[:2], *sizes)] * len(node.outputs)


def resized_axes(node: ir.Node) -> list[int]:
    """The dimensions that the settings of a Resize or a CenterCropPad refer to."""
    rank = len(needed(node.inputs[0]))
    return [index % rank for index in setting(node, "axes") or range(rank)]


def _scaled(size: Size, scale: float) -> Size:
    if isinstance(size, int):
        return int(np.float32(size) * np.float32(scale))
    if scale.is_integer():
        return size * int(scale)
    halves = scale > 0 and math.frexp(scale)[0] == 0.5
    return size // int(1 / scale) if halves else sz.unknown()


def _resized(node: ir.Node, source: list[Size]) -> list[Size]:
    if not (sizes := listed(node, "sizes")):
        if setting(node, "coordinate_transformation_mode") == "tf_crop_and_resize":
            raise NotConstant  # the standard scales the region, onnxruntime the whole
        return [_scaled(*pair) for pair in zip(source, setting(node, "scales"), strict=True)]
    if (policy := setting(node, "keep_aspect_ratio_policy", "stretch")) == "stretch":
        return list(map(as_size, sizes))
    if not all(isinstance(size, int) and size for size in (*source, *sizes)):
        raise NotConstant
    old, new = np.array(source, np.float32), np.array(sizes, np.float32)
    scale = (new / old).min() if policy == "not_larger" else (new / old).max()
    return [int(size + 0.5) for size in old * scale]


@result_sizes("Resize")
def _resize(node: ir.Node) -> list[Dims]:
    source, axes = needed(node.inputs[0]), resized_axes(node)
    try:
        sizes = _resized(node, [source[index] for index in axes])
    except NotConstant:
        sizes = [sz.unknown() for _ in axes]
    changed = dict(zip(axes, sizes, strict=True))
    return [tuple(changed.get(index, size) for index, size in enumerate(source))]
