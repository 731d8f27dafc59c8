"""Ops that join or cut along a dimension."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from shardwright.graph.nodes import axis
from shardwright.graph.shapes.sizes import slice_ranges
from shardwright.graph.values import ranked
from shardwright.ops.factors import Entry, FactorRule, Label, Parts, signature
from shardwright.ops.halo import Windows, halo_ranges
from shardwright.ops.local import Local
from shardwright.ops.registry import factors, local_form
from shardwright.sharding import sizes as sz
from shardwright.sharding.sizes import Size


def with_entry(rank: int, along: int, entry: Entry) -> list[Entry]:
    """Factor `i` for each dimension `i`, but for one."""
    return [entry if index == along else index for index in range(rank)]


def _joined_and_pieces(node: ir.Node, count: int) -> tuple[list[Entry], list[list[Entry]]]:
    rank, along = len(ranked(node.inputs[0])), axis(node)
    labels = [f"part{index}" for index in range(count)]
    return with_entry(rank, along, Parts.of(labels)), [with_entry(rank, along, p) for p in labels]


@factors("Concat")
def concat(node: ir.Node) -> FactorRule:
    joined, pieces = _joined_and_pieces(node, len(node.inputs))
    return signature(node, pieces, [joined], linear=[range(len(pieces))])


@factors("Split")
def split(node: ir.Node) -> FactorRule:
    joined, pieces = _joined_and_pieces(node, len(node.outputs))
    return signature(node, [joined], pieces)


@local_form("Split")
def split_into_shares(local: Local) -> Sequence[ir.Value]:
    along, op = axis(local.node), local.op
    if not local.operands[0].dims[along]:
        return local.copy()
    lengths = [local.shape(index)[along] for index in range(len(local.results))]
    if all(isinstance(length, int) for length in lengths):
        return op.Split(local.input(0), axis=along, split=lengths, outputs=len(lengths))
    edges = [local.device.sizes([sz.total(lengths[:i])]) for i in range(len(lengths) + 1)]
    return [op.Slice(local.input(0), edges[i], edges[i + 1], [along]) for i in range(len(lengths))]


@factors("Slice")
def slice_(node: ir.Node) -> FactorRule:
    shape, ranges = ranked(node.inputs[0]), slice_ranges(node)
    source: list[Entry] = list(range(len(shape)))
    result = source.copy()
    sizes: dict[Label, Size] = {}
    plain = all(sz.is_known(bound) for bounds in ranges.values() for bound in bounds)
    plain = plain and all(sz.at_most(1, step) for _, _, step in ranges.values())
    for along, (first, count, step) in ranges.items():
        if not plain or not sz.is_known(shape[along]) or not isinstance(step, int):
            source[along] = result[along] = None
        elif step > 1:
            source[along] = Windows(along, shape[along], count, 1, step, -first)
        else:
            pieces: dict[Label, Size] = {f"before{along}": first, along: count}
            pieces[f"after{along}"] = shape[along] - first - count
            sizes |= pieces
            source[along] = Parts.of(f for f in pieces if pieces[f] != 0 or f == along)
    return signature(node, [source], [result], sizes=sizes, dropped=sizes, linear=[(0,)])


@local_form("Slice")
def slice_the_share(local: Local) -> Sequence[ir.Value]:
    ranges, split, halos = slice_ranges(local.node), local.operands[0].dims, halo_ranges(local)
    if not any(split[along] or along in halos for along in ranges):
        return local.copy()
    bounds = []
    for along, (first, _, step) in ranges.items():
        if along in halos:
            (start, _), (held, _) = halos[along]
            first += start * step - held
        elif split[along]:
            first = local.length(f"before{along}")
        bounds.append((first, first + local.shape()[along] * step, along, step))
    return local.copy([local.input(0), *map(local.device.sizes, zip(*bounds, strict=True))])
