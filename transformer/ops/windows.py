"""Convolutions and pooling: by batch, by channel, and in space."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from shardwright.graph.nodes import NotConstant, setting
from shardwright.graph.shapes.windows import kernel_settings, pads_as_specified, slidings
from shardwright.graph.values import ranked
from shardwright.ops.factors import Entry, FactorRule, Label, signature
from shardwright.ops.halo import Halo, Windows, cropped, halo_ranges
from shardwright.ops.local import Local, identity
from shardwright.ops.registry import factors, local_form
from shardwright.sharding import sizes as sz
from shardwright.sharding.layout import Range
from shardwright.sharding.sizes import Size


class Spread(Halo, frozen=True):
    """The input of a transposed convolution, each row of which reaches several of the result."""

    reach: int
    stride: int
    before: int

    def reads(self, start: Size, stop: Size) -> Range:
        first = (start + self.before - self.reach + self.stride) // self.stride
        return sz.minimum(first, self.size - 1), (stop - 1 + self.before) // self.stride + 1


def spatial_factors(node: ir.Node) -> tuple[list[Entry], list[Entry]]:
    """The entries of a sliding window's spatial dimensions, in its input and in its result."""
    whole: list[Entry] = [None] * (len(ranked(node.inputs[0])) - 2)
    source, result = whole.copy(), whole.copy()
    try:
        paths = slidings(node)
    except NotConstant:
        return source, result
    if not pads_as_specified(node) or not all(sz.is_known(path.before) for path in paths):
        return source, result
    for index, path in enumerate(paths):
        # A window that lay wholly in the padding would leave its device no input.
        if not any(sz.at_most(path.reach, pad) for pad in (path.before, path.after)):
            result[index] = label = index + 2
            same = (path.reach, path.stride) == (1, 1)
            halo = Windows(label, path.size, path.count, path.reach, path.stride, path.before)
            source[index] = label if same else halo
    return source, result


def _grouped(node: ir.Node, label: str) -> Entry:
    return label if setting(node, "group", 1) == 1 else ("group", label)


def convolution_factors(
    node: ir.Node, weight: ir.Value | None
) -> tuple[list[Entry], list[Entry], list[Entry], dict[Label, Size]]:
    """The entries of a convolution's input, weight and result, and the sizes of its factors.

    The factors are `batch`, `group`, a group's `in` and `out` channels, and the numbers of the
    spatial dimensions. `in` is to be reduced.
    """
    groups, (filters, depth, *kernel) = setting(node, "group", 1), ranked(weight)
    source, result = spatial_factors(node)
    sizes: dict[Label, Size] = {"group": groups, "in": depth, "out": filters // groups}
    return (
        ["batch", _grouped(node, "in"), *source],
        [_grouped(node, "out"), "in", *[None] * len(kernel)],
        ["batch", _grouped(node, "out"), *result],
        sizes,
    )


def framed(local: Local, fill: Any, x: ir.Value | None = None) -> tuple[ir.Value, dict[str, Any]]:
    """The input and the changed attributes with which a sliding window makes this device's share.

    Only the true edges are padded. Where the amount varies from call to call it cannot be an
    attribute, and the input is padded with `fill`.
    """
    x = local.input(0) if x is None else x
    if not (ranges := halo_ranges(local)):
        return x, {}
    crops: dict[int, Range] = {}
    pads: list[Range] = []
    for index, path in enumerate(slidings(local.node), 2):
        if index not in ranges:
            pads.append((path.before, path.after))
            continue
        (start, stop), (first, last) = ranges[index]
        low = start * path.stride - path.before
        high = (stop - 1) * path.stride - path.before + path.reach
        if not sz.at_most(last, high):
            crops[index] = 0, high - first
        pads.append((sz.maximum(-low, 0), sz.minimum(sz.maximum(high - path.size, 0), path.after)))
    x = cropped(local, x, crops)
    amounts = [pair[side] for side in (0, 1) for pair in pads]
    varying = [0 if isinstance(amount, int) else amount for amount in amounts]
    if any(amount != 0 for amount in varying):
        edges = local.device.sizes([0, 0, *varying[: len(pads)], 0, 0, *varying[len(pads) :]])
        x = local.op.Pad(x, edges, fill)
    return x, {"pads": [a if isinstance(a, int) else 0 for a in amounts], "auto_pad": None}


@factors("Conv")
def conv(node: ir.Node) -> FactorRule:
    x, w, y, sizes = convolution_factors(node, node.inputs[1])
    return signature(node, [x, w, w[:1]], [y], sizes=sizes, reduced=["in"])


def _adding_its_bias_once(local: Local) -> list[ir.Value | None]:
    return local.inputs[1:] if local.leads else local.inputs[1:2]


@local_form("Conv")
def convolve_the_share(local: Local) -> Sequence[ir.Value]:
    x, attributes = framed(local, 0)
    return local.copy([x, *_adding_its_bias_once(local)], group=local.length("group"), **attributes)


@factors("ConvTranspose")
def conv_transpose(node: ir.Node) -> FactorRule:
    groups, (channels, depth, *kernel) = setting(node, "group", 1), ranked(node.inputs[1])
    source: list[Entry] = [None] * len(kernel)
    result = source.copy()
    if setting(node, "auto_pad", "NOTSET") == "NOTSET" and not setting(node, "output_shape"):
        sizes = zip(ranked(node.inputs[0])[2:], ranked(node.outputs[0])[2:], strict=True)
        for i, (pair, settings) in enumerate(zip(sizes, kernel_settings(node), strict=True)):
            reach, stride, before, _ = settings
            if reach >= stride:
                source[i], result[i] = Spread(i + 2, *pair, reach, stride, before), i + 2
    ins, outs = _grouped(node, "in"), _grouped(node, "out")
    return signature(
        node,
        [["batch", ins, *source], [ins, "out", *[None] * len(kernel)], [outs]],
        [["batch", outs, *result]],
        sizes={"group": groups, "in": channels // groups, "out": depth},
        reduced=["in"],
    )


@local_form("ConvTranspose")
def spread_the_share(local: Local) -> ir.Value:
    crops, settings = {}, kernel_settings(local.node)
    pads = [[before, after] for _, _, before, after in settings]
    for index, ((start, stop), (first, _)) in halo_ranges(local).items():
        _, stride, before, _ = settings[index - 2]
        crops[index] = start + before - first * stride, stop + before - first * stride
        pads[index - 2] = [0, 0]
    changed = {"pads": [pair[side] for side in (0, 1) for pair in pads]} if crops else {}
    inputs = [local.input(0), *_adding_its_bias_once(local)]
    return cropped(local, local.copy(inputs, group=local.length("group"), **changed)[0], crops)


@factors("DeformConv")
def deform_conv(node: ir.Node) -> FactorRule:
    rest = [None] * (len(ranked(node.inputs[0])) - 2)
    filters = "out" if setting(node, "group", 1) == 1 else None
    image = ["batch", None, *rest]
    operands: list[Sequence[Entry]] = [image, [filters, None, *rest], image, [filters], image]
    return signature(node, operands, [["batch", filters, *rest]])


@factors("CausalConvWithState")
def causal_conv(node: ir.Node) -> FactorRule:
    signal = ["batch", "channel", None]
    return signature(node, [signal, ["channel", None, None], ["channel"], signal], [signal] * 2)


def _gives_indices(node: ir.Node) -> bool:
    return len(node.outputs) > 1 and bool(node.outputs[1].name)


@factors("MaxPool", "AveragePool", "LpPool")
def pool(node: ir.Node) -> FactorRule:
    shape, (source, result) = ranked(node.inputs[0]), spatial_factors(node)
    whole = range(0)
    if _gives_indices(node):
        whole = range(2 if all(map(sz.is_known, shape)) else 0, len(shape))
    return signature(node, [[0, 1, *source]], [[0, 1, *result]] * 2, whole=whole)


@local_form("LpPool")
def pool_the_share(local: Local) -> Sequence[ir.Value]:
    x, attributes = framed(local, 0)
    return local.copy([x], **attributes)


@local_form("MaxPool")
def max_pool_with_global_indices(local: Local) -> Sequence[ir.Value]:
    dtype, op, size = local.input(0).dtype, local.op, local.device.size
    assert dtype is not None
    x, attributes = framed(local, identity("max", dtype))
    pooled = local.copy([x], **attributes)
    if not _gives_indices(local.node):
        return pooled
    _, channels, *image = ranked(local.node.inputs[0])

    def planes(rows: ir.Value, columns: ir.Value, width: Size) -> ir.Value:
        return op.Add(op.Unsqueeze(op.Mul(rows, size(width)), axes=[1]), columns)

    own = [op.Range(size(0), size(local.length(label)), size(1)) for label in (0, 1)]
    moved = op.Sub(
        planes(local.indices(0), local.indices(1), channels),
        planes(own[0], own[1], local.length(1)),
    )
    shift = op.Mul(moved, size(sz.product(image)))
    return [pooled[0], op.Add(pooled[1], op.Unsqueeze(shift, axes=[*range(2, 2 + len(image))]))]


@local_form("AveragePool")
def average_without_the_padding(local: Local) -> ir.Value:
    x, attributes = framed(local, 0)
    (mean,), op, padded = local.copy([x], **attributes), local.op, x.producer()
    if x is local.input(0) or padded is None or padded.op_type != "Pad":
        return mean
    if setting(local.node, "count_include_pad", 0):
        return mean
    assert x.dtype is not None
    plane = op.Concat([1, 1], op.Slice(op.Shape(local.input(0)), [2], [len(local.shape())]), axis=0)
    ones, _ = framed(local, 0, local.device.full(plane, 1, x.dtype))
    return op.Div(mean, local.copy([ones], **attributes)[0])


@factors("LRN")
def local_response_norm(node: ir.Node) -> FactorRule:
    _, channels, *image = ranked(node.inputs[0])
    reach, rest = setting(node, "size"), range(2, 2 + len(image))
    neighbours = Windows(1, channels, channels, reach, 1, (reach - 1) // 2)
    return signature(node, [[0, neighbours, *rest]], [[0, 1, *rest]])


@local_form("LRN")
def normalize_and_drop_the_halo(local: Local) -> ir.Value:
    ranges = halo_ranges(local).items()
    crops = {i: (start - first, stop - first) for i, ((start, stop), (first, _)) in ranges}
    return cropped(local, local.copy()[0], crops)
