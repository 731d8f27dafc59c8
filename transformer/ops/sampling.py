"""Ops that resample an image, or move elements between its channels and its space."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from shardwright.graph.nodes import NotConstant, setting
from shardwright.graph.shapes.sizes import listed
from shardwright.graph.shapes.windows import resized_axes
from shardwright.graph.values import ranked
from shardwright.ops.factors import Entry, FactorRule, Label, signature
from shardwright.ops.halo import Halo, cropped, halo_ranges
from shardwright.ops.local import Local
from shardwright.ops.registry import factors, local_form
from shardwright.sharding import sizes as sz
from shardwright.sharding.layout import Range
from shardwright.sharding.sizes import Size

_MARGINS = {"nearest": 1, "linear": 1, "cubic": 2}
_SHIFT_INVARIANT = ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric", "asymmetric")


class Magnified(Halo, frozen=True):
    """The operand of a Resize by a whole number."""

    times: int
    margin: int

    def reads(self, start: Size, stop: Size) -> Range:
        return start // self.times - self.margin, (stop - 1) // self.times + 1 + self.margin


def _transformation(node: ir.Node) -> str:
    return str(setting(node, "coordinate_transformation_mode", "half_pixel"))


def _whole_scales(node: ir.Node) -> dict[int, int]:
    """The scale of each resized dimension for which it is provably a whole number."""
    axes, source, result = resized_axes(node), ranked(node.inputs[0]), ranked(node.outputs[0])
    if _transformation(node) not in (*_SHIFT_INVARIANT, "align_corners"):
        return {}
    if setting(node, "keep_aspect_ratio_policy", "stretch") != "stretch":
        return {}
    try:
        if not listed(node, "sizes"):
            scales = zip(axes, setting(node, "scales"), strict=True)
            return {along: int(scale) for along, scale in scales if scale.is_integer()}
    except NotConstant:
        return {}
    ratios = ((along, sz.exact_quotient(result[along], source[along])) for along in axes)
    return {along: ratio for along, ratio in ratios if isinstance(ratio, int) and ratio}


def _margin(node: ir.Node) -> int:
    """How many neighbours of its source row a magnified row may read."""
    mode, rounding = setting(node, "mode", "nearest"), setting(node, "nearest_mode", "round")
    repeats = rounding.startswith("floor" if _transformation(node) == "asymmetric" else "round")
    return 0 if mode == "nearest" and repeats else _MARGINS[mode]


@factors("Resize")
def resize(node: ir.Node) -> FactorRule | None:
    if setting(node, "mode", "nearest") not in _MARGINS:
        return None
    shape, scales = ranked(node.inputs[0]), _whole_scales(node)
    source: list[Entry] = list(range(len(shape)))
    result = source.copy()
    shifts = _transformation(node) in _SHIFT_INVARIANT and not setting(node, "antialias", 0)
    for along in resized_axes(node):
        if (times := scales.get(along)) == 1:
            continue
        if times and shifts:
            size = shape[along]
            source[along] = Magnified(along, size, size * times, times, _margin(node))
        else:
            source[along] = result[along] = None
    return signature(node, [source], [result])


@local_form("Resize")
def resize_the_share(local: Local) -> ir.Value:
    node, inputs = local.node, local.inputs.copy()
    scales, crops = _whole_scales(node), {}
    for along, ((start, stop), (first, _)) in halo_ranges(local).items():
        crops[along] = start - first * scales[along], stop - first * scales[along]
    if len(inputs) > 3 and inputs[3] is not None and ranked(inputs[3]) != (0,):
        held = local.operands[0].local_shape(ranked(node.inputs[0]), local.device.place)
        axes = enumerate(resized_axes(node))
        sizes = {index: held[i] * scales[i] for index, i in axes if local.layout(i)}
        inputs[3] = local.amended(inputs[3], sizes)
    return cropped(local, local.copy(inputs)[0], crops)


@factors("GridSample")
def grid_sample(node: ir.Node) -> FactorRule:
    points = range(2, len(ranked(node.inputs[0])))
    operands: list[list[Entry]] = [[0, 1, *[None] * len(points)], [0, *points, None]]
    return signature(node, operands, [[0, 1, *points]])


@factors("AffineGrid")
def affine_grid(node: ir.Node) -> FactorRule:
    rest = [None] * (len(ranked(node.outputs[0])) - 1)
    return signature(node, [[0, None, None]], [[0, *rest]])


@local_form("AffineGrid")
def grids_of_the_share(local: Local) -> Sequence[ir.Value]:
    return local.copy([local.input(0), local.amended(local.input(1), {0: local.length(0)})])


@factors("RoiAlign", "MaxRoiPool")
def pool_regions(node: ir.Node) -> FactorRule:
    operands: list[list[Entry]] = [[None, "channel", None, None], ["region", None], ["region"]]
    return signature(node, operands, [["region", "channel", None, None]])


@factors("DepthToSpace", "SpaceToDepth")
def move_blocks(node: ir.Node) -> FactorRule:
    block, to_space = setting(node, "blocksize"), node.op_type == "DepthToSpace"
    deep, wide = (*node.inputs, *node.outputs)[:: 1 if to_space else -1]
    sizes: dict[Label, Size] = {"down": block, "across": block, "channel": ranked(wide)[1]}
    depth: Entry = ("channel", "down", "across")
    if setting(node, "mode", "DCR") == "DCR":
        depth = ("down", "across", "channel")
    entries: list[list[Entry]] = [
        ["batch", depth, "row", "column"],
        ["batch", "channel", ("row", "down"), ("column", "across")],
    ]
    source, result = entries if to_space else entries[::-1]
    sizes["row"], sizes["column"] = ranked(deep)[2:]
    return signature(node, [source], [result], sizes=sizes, whole=["down", "across"], linear=[(0,)])


@factors("Col2Im")
def columns_to_image(node: ir.Node) -> FactorRule:
    _, channels, *image = ranked(node.outputs[0])
    block = sz.exact_quotient(ranked(node.inputs[0])[1], channels)
    result = ["batch", "channel" if block else None, *[None] * len(image)]
    source: list[Entry] = ["batch", ("channel", "block") if block else None, None]
    return signature(node, [source], [result], sizes={"block": block or 1})
