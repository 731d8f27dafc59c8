"""An even split of a block-quantized dimension means an even split of its blocks."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

import onnx_ir as ir
from msgspec.structs import replace

from shardwright.graph.values import SHARDING, sharding_of
from shardwright.ops.factors import Entry, FactorRule, labels_of
from shardwright.ops.quantized_blocks import BLOCKS
from shardwright.sharding.layout import Layout, even


def align_to_blocks(rules: Mapping[ir.Node, FactorRule]) -> None:
    """Move the cuts of annotated values to the edges of blocks, in place. Explicit shares stay."""
    for node, rule in rules.items():
        if all(label != BLOCKS for label, _ in rule.sizes) or BLOCKS in rule.whole:
            continue
        for value, entries in zip((*node.inputs, *node.outputs), rule.tensors, strict=True):
            if value is not None and (sharding := sharding_of(value)) is not None:
                pairs = zip(entries, sharding.dims, strict=True)
                layouts = tuple(_aligned(rule, entry, layout) for entry, layout in pairs)
                value.meta[SHARDING] = replace(sharding, dims=layouts)


def _aligned(rule: FactorRule, entry: Entry, layout: Layout) -> Layout:
    if layout and labels_of([entry])[:1] == [BLOCKS]:
        for axes in itertools.permutations(sorted(layout.axes)):
            if layout == even(layout.size, *axes):
                return rule.compose(entry, {BLOCKS: even(rule.size(BLOCKS), *axes)}) or layout
    return layout
