"""Ops that extend a dimension: with a border, or by repeating it."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from shardwright.graph.nodes import setting
from shardwright.graph.shapes.sizes import listed, pad_amounts
from shardwright.graph.shapes.windows import resized_axes
from shardwright.graph.values import ranked
from shardwright.ops.factors import Entry, FactorRule, Label, signature
from shardwright.ops.halo import Halo, cropped, halo_ranges
from shardwright.ops.local import Local
from shardwright.ops.registry import factors, local_form
from shardwright.sharding import sizes as sz
from shardwright.sharding.layout import Range
from shardwright.sharding.sizes import Size


class Bordered(Halo, frozen=True):
    """The operand of a Pad. The devices at the ends make the border."""

    before: Size
    mirrored: bool

    def reads(self, start: Size, stop: Size) -> Range:
        after = self.count - self.size - self.before
        last = self.size - 1 - (after if self.mirrored else 0)
        first = 1 + (self.before if self.mirrored else 0)
        return sz.minimum(start - self.before, last), sz.maximum(stop - self.before, first)


@factors("Pad")
def pad(node: ir.Node) -> FactorRule:
    shape, mode = ranked(node.inputs[0]), setting(node, "mode", "constant")
    source: list[Entry] = list(range(len(shape)))
    result = source.copy()
    amounts = pad_amounts(node)
    known = all(sz.is_known(amount) for pair in amounts.values() for amount in pair)
    for along, (before, after) in amounts.items():
        if (before, after) == (0, 0):
            continue
        grows = sz.non_negative(before) and sz.non_negative(after)
        if known and grows and mode != "wrap" and shape[along] != 0:
            count = shape[along] + before + after
            source[along] = Bordered(along, shape[along], count, before, mode == "reflect")
        else:
            source[along] = result[along] = None
    return signature(node, [source], [result])


@local_form("Pad")
def pad_the_true_edges(local: Local) -> ir.Value | Sequence[ir.Value]:
    if not (ranges := halo_ranges(local)):
        return local.copy()
    amounts, crops = pad_amounts(local.node), {}
    for along, ((start, stop), (first, last)) in ranges.items():
        before = amounts[along][0]
        early, late = first + before - start, stop - before - last
        amounts[along] = sz.maximum(early, 0), sz.maximum(late, 0)
        if not (sz.non_negative(early) and sz.non_negative(late)):
            skipped = sz.maximum(-early, 0)
            crops[along] = skipped, skipped + stop - start
    pads = local.device.sizes([pair[side] for side in (0, 1) for pair in amounts.values()])
    return cropped(local, local.copy([local.input(0), pads, *local.inputs[2:]])[0], crops)


def _cropped_axes(node: ir.Node) -> list[tuple[int, bool]]:
    before, after = ranked(node.inputs[0]), ranked(node.outputs[0])
    return [(along, before[along] != after[along]) for along in resized_axes(node)]


@factors("CenterCropPad")
def center_crop_pad(node: ir.Node) -> FactorRule:
    axes = range(len(ranked(node.inputs[0])))
    return signature(
        node, [axes], [axes], whole=[i for i, changes in _cropped_axes(node) if changes]
    )


@local_form("CenterCropPad")
def crop_to_the_share(local: Local) -> Sequence[ir.Value]:
    axes = enumerate(resized_axes(local.node))
    lengths = {index: local.length(along) for index, along in axes if local.layout(along)}
    shape = local.amended(local.op.Cast(local.input(1), to=ir.DataType.INT64), lengths)
    return local.copy([local.input(0), shape])


@factors("Tile")
def tile(node: ir.Node) -> FactorRule:
    source: list[Entry] = []
    result: list[Entry] = []
    sizes: dict[Label, Size] = {}
    pairs = zip(ranked(node.inputs[0]), listed(node, "repeats") or (), strict=True)
    for along, (size, repeats) in enumerate(pairs):
        known = sz.is_known(repeats)
        sizes |= {along: size, f"repeat{along}": repeats} if known else {}
        source.append(along if known else None)
        result.append(along if repeats == 1 else (f"repeat{along}", along) if known else None)
    return signature(node, [source], [result], sizes=sizes, linear=[(0,)])


@local_form("Tile")
def repeat_for_the_share(local: Local) -> Sequence[ir.Value]:
    labels = enumerate(f"repeat{along}" for along in range(len(local.shape())))
    counts = {along: local.length(label) for along, label in labels if local.layout(label)}
    return local.copy([local.input(0), local.amended(local.input(1), counts)])
