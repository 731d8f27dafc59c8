"""Ops that regroup, reorder or repeat dimensions, and those that read or make a shape."""

from __future__ import annotations

import math
from collections.abc import Sequence

import onnx_ir as ir

from shardwright.graph.nodes import opset, permutation, setting
from shardwright.graph.values import Dims, ranked
from shardwright.ops.elementwise import trailing
from shardwright.ops.factors import Entry, FactorRule, Label, signature
from shardwright.ops.local import Local
from shardwright.ops.registry import factors, local_form
from shardwright.sharding import sizes as sz
from shardwright.sharding.sizes import Size


def _shared(a: Size, b: Size) -> Size:
    """The largest size that provably divides both."""
    if isinstance(a, int) and isinstance(b, int):
        return math.gcd(a, b)
    if sz.exact_quotient(b, a) is not None:
        return a
    return b if sz.exact_quotient(a, b) is not None else 1


def regrouped(source: Dims, target: Dims) -> tuple[list[Entry], list[Entry], dict[Label, Size]]:
    """The factors that two shapes of one tensor share, from the front and from the back.

    What is left between them gets factors of its own on each side, named by text.
    """
    sizes: dict[Label, Size] = {}
    rest = list(source), list(target)
    found: dict[tuple[int, int, int], list[Label]] = {}
    for end in (0, -1):
        while all(pending := [[i for i, s in enumerate(side) if s != 1] for side in rest]):
            at = pending[0][end], pending[1][end]
            if (size := _shared(rest[0][at[0]], rest[1][at[1]])) == 1:
                break
            for side in (0, 1):
                rest[side][at[side]] //= size
                found.setdefault((end, side, at[side]), []).append(len(sizes))
            sizes[len(sizes)] = size

    def entry(side: int, index: int) -> Entry:
        middle = {f"{side}.{index}": rest[side][index]} if rest[side][index] != 1 else {}
        sizes.update(middle.items())
        major, minor = found.get((0, side, index), []), found.get((-1, side, index), [])
        labels = (*major, *middle, *reversed(minor))
        return labels[0] if len(labels) == 1 else labels or None

    before, after = ([entry(side, i) for i in range(len(rest[side]))] for side in (0, 1))
    return before, after, sizes


@factors("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def reshape(node: ir.Node) -> FactorRule | None:
    source, target = ranked(node.inputs[0]), ranked(node.outputs[0])
    if 0 in source or 0 in target:
        return None
    before, after, sizes = regrouped(source, target)
    unshared = [label for label in sizes if isinstance(label, str)]
    return signature(node, [before], [after], sizes=sizes, whole=unshared, linear=[(0,)])


@local_form("Reshape")
def reshape_to_the_share(local: Local) -> Sequence[ir.Value]:
    inputs = [local.input(0), local.target(local.input(1))]
    explicit = opset(local.node) >= 14 and all(map(sz.is_known, local.shape()))
    return local.copy(inputs, allowzero=1) if explicit else local.copy(inputs)


@local_form("Squeeze")
def squeeze_the_same_axes(local: Local) -> ir.Value | Sequence[ir.Value]:
    if setting(local.node, "axes"):
        return local.copy()
    return local.op.Reshape(local.input(0), local.device.sizes(local.shape()))  # a share may be 1


@factors("Transpose")
def transpose(node: ir.Node) -> FactorRule:
    perm = permutation(node)
    return signature(node, [range(len(perm))], [perm], linear=[(0,)])


@factors("Expand")
def expand(node: ir.Node) -> FactorRule:
    rank = len(ranked(node.outputs[0]))
    return signature(node, [trailing(node.inputs[0], rank)], [range(rank)], linear=[(0,)])


@local_form("Expand")
def expand_to_the_share(local: Local) -> Sequence[ir.Value]:
    return local.copy([local.input(0), local.target(local.input(1))])


@factors("ConstantOfShape")
def constant_of_shape(node: ir.Node) -> FactorRule:
    return signature(node, [], [range(len(ranked(node.outputs[0])))])


@local_form("ConstantOfShape")
def fill_the_share(local: Local) -> Sequence[ir.Value]:
    return local.copy([local.target(local.input(0))])


@factors("Shape", "Size")
def shape(node: ir.Node) -> FactorRule:
    axes = range(len(ranked(node.inputs[0])))
    return signature(node, [axes], [], dropped=axes)


@local_form("Shape", "Size")
def shape_of_the_whole(local: Local) -> ir.Value:
    op, node = local.op, local.node
    sizes = list(enumerate(ranked(node.inputs[0])))
    unsplit = op.Mul(op.Shape(local.input(0)), [int(not local.layout(i)) for i, _ in sizes])
    whole = op.Add(unsplit, local.device.sizes([s if local.layout(i) else 0 for i, s in sizes]))
    if node.op_type == "Size":
        return op.ReduceProd(whole, keepdims=0)
    return op.Slice(whole, [setting(node, "start", 0)], [setting(node, "end", len(sizes))])
