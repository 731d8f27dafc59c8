"""The sizes of the ops where the library guesses, or that turn shape arithmetic into shapes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from functools import reduce

import onnx_ir as ir

from shardwright.graph.nodes import NotConstant, axis, input_names, operand, opset, setting
from shardwright.graph.values import Dims, constant, contents, dims
from shardwright.sharding import sizes as sz
from shardwright.sharding.sizes import Size

SizeRule = Callable[[ir.Node], Sequence[Dims | None]]

SIZE_RULES: dict[tuple[str, str], SizeRule] = {}

BROADCASTING_OPS = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Mod", "Max", "Min", "Sum", "Mean", "Where"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "And", "Or", "Xor"),
    *("BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "StringConcat"),
)

_TO_THE_END = 2**31 - 1
"""Exporters write this, or more, for a slice without a bound."""


def result_sizes(*op_types: str, domain: str = "") -> Callable[[SizeRule], SizeRule]:
    """Register the sizes of ops' results. The rule may raise `NotConstant` to say "unknown"."""

    def register(rule: SizeRule) -> SizeRule:
        SIZE_RULES.update({(domain, op_type): rule for op_type in op_types})
        return rule

    return register


def needed(value: ir.Value | None) -> Dims:
    """An operand's sizes, for a rule that can say nothing without them."""
    if (sizes := dims(value)) is None:
        raise NotConstant
    return sizes


def listed(node: ir.Node, name: str) -> list[Size] | None:
    """A list of integers that is an attribute or an input; arbitrary ones if it is computed."""
    if name in node.attributes:
        return list(setting(node, name))
    names = input_names(node.op_type, opset(node), node.domain)
    if name not in names or (value := operand(node, names.index(name))) is None:
        return None
    if (known := contents(value)) is not None:
        return list(known.flat)
    count = sz.product(needed(value))
    if not isinstance(count, int) or count > 64:
        raise NotConstant
    return [sz.unknown(signed=True) for _ in range(count)]


def as_size(size: Size) -> Size:
    """An element of a shape tensor as a size: unknown, if nothing is known of it."""
    return sz.unknown() if sz.is_arbitrary(size) else size


def broadcast_shapes(shapes: Iterable[Dims]) -> Dims:
    """The shape that operands broadcast to."""
    columns = itertools.zip_longest(*(reversed(shape) for shape in shapes), fillvalue=1)
    return tuple(reduce(sz.broadcast, column) for column in columns)[::-1]


@result_sizes(*BROADCASTING_OPS)
def _broadcasting(node: ir.Node) -> list[Dims]:
    if opset(node) < 7:
        return [needed(node.inputs[0])]
    return [broadcast_shapes(map(needed, node.inputs))]


@result_sizes("MatMul", "MatMulInteger", "QLinearMatMul")
def _matmul(node: ir.Node) -> list[Dims]:
    a, b = needed(node.inputs[0]), needed(node.inputs[3 if node.op_type[0] == "Q" else 1])
    return [broadcast_shapes([a[:-2], b[:-2]]) + a[-2:-1] + b[1:][-1:]]


def einsum_labels(node: ir.Node) -> tuple[list[list[str | int]], list[str | int]]:
    """The subscripts of each operand and of the result. An ellipsis counts back from -1."""
    inputs, arrow, output = setting(node, "equation").replace(" ", "").partition("->")
    if not arrow:
        output = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    operands: list[list[str | int]] = []
    for term, value in zip(inputs.split(","), node.inputs, strict=True):
        before, _, after = term.partition("...")
        operands.append([*before, *range(len(before + after) - len(needed(value)), 0), *after])
    elided = sorted({label for labels in operands for label in labels if isinstance(label, int)})
    before, ellipsis, after = output.partition("...")
    return operands, [*before, *(elided if ellipsis else ()), *after]


@result_sizes("Einsum")
def _einsum(node: ir.Node) -> list[Dims | None]:
    operands, result = einsum_labels(node)
    sizes: dict[str | int, Size] = {}
    for labels, value in zip(operands, node.inputs, strict=True):
        for label, size in zip(labels, needed(value), strict=True):
            sizes[label] = sz.broadcast(sizes.get(label, 1), size)
    return [tuple(sizes[label] for label in result) if sizes.keys() >= set(result) else None]


@result_sizes("Expand")
def _expand(node: ir.Node) -> list[Dims]:
    target = tuple(map(as_size, listed(node, "shape") or ()))
    return [broadcast_shapes([needed(node.inputs[0]), target])]


@result_sizes("ConstantOfShape")
def _filled(node: ir.Node) -> list[Dims]:
    return [tuple(map(as_size, listed(node, "input") or ()))]


@result_sizes("Tile")
def _tile(node: ir.Node) -> list[Dims]:
    repeats = map(as_size, listed(node, "repeats") or ())
    return [tuple(a * b for a, b in zip(needed(node.inputs[0]), repeats, strict=True))]


@result_sizes("Reshape")
def _reshape(node: ir.Node) -> list[Dims]:
    source, target = dims(node.inputs[0]), [*map(as_size, listed(node, "shape") or ())]
    if not setting(node, "allowzero", 0):
        kept = source or [sz.unknown() for _ in target]
        target = [kept[i] if size == 0 else size for i, size in enumerate(target)]
    if -1 in target:
        others = sz.product(size for size in target if size != -1)
        rest = sz.unknown() if source is None or others == 0 else sz.product(source) // others
        target[target.index(-1)] = rest
    return [tuple(target)]


@result_sizes("Squeeze")
def _squeeze(node: ir.Node) -> list[Dims | None]:
    source, axes = needed(node.inputs[0]), setting(node, "axes")
    if axes is None or axes == []:
        static = all(isinstance(size, int) for size in source)
        return [tuple(size for size in source if size != 1) if static else None]
    dropped = {index % len(source) for index in (axes if isinstance(axes, list) else [axes])}
    return [tuple(size for index, size in enumerate(source) if index not in dropped)]


@result_sizes("Concat")
def _concat(node: ir.Node) -> list[Dims]:
    shapes = [needed(value) for value in node.inputs]
    along, columns = axis(node), list(zip(*shapes, strict=True))

    def plainest(column: Dims) -> Size:
        # onnxruntime skips an empty operand without checking its other sizes.
        sizes = [s for s, shape in zip(column, shapes, strict=True) if shape[along] != 0]
        return min(sizes or column, key=lambda s: (not isinstance(s, int), not sz.is_known(s)))

    return [tuple(sz.total(c) if i == along else plainest(c) for i, c in enumerate(columns))]


@result_sizes("Split")
def _split(node: ir.Node) -> list[Dims]:
    source, count = needed(node.inputs[0]), len(node.outputs)
    along, lengths = axis(node), listed(node, "split")
    if not lengths:
        each = (source[along] + count - 1) // count
        lengths = [each] * (count - 1) + [source[along] - each * (count - 1)]
    return [(*source[:along], as_size(length), *source[along + 1 :]) for length in lengths]


def _steps(span: Size, step: Size) -> Size:
    if not isinstance(step, int) or step == 0:
        return sz.unknown()
    span, step = (span, step) if step > 0 else (-span, -step)
    return as_size((sz.maximum(span, 0) + step - 1) // step)


@result_sizes("Range")
def _range(node: ir.Node) -> list[Dims]:
    floats = [
        x.flat[0] for x in map(constant, node.inputs) if x is not None and x.dtype.kind == "f"
    ]
    if len(floats) == 3 and floats[2]:
        # onnxruntime subtracts in the operands' type, and divides in float64.
        count = float(floats[1] - floats[0]) / float(floats[2])
        return [(max(math.ceil(count), 0) if math.isfinite(count) else sz.unknown(),)]
    known = [contents(value) for value in node.inputs]
    start, limit, step = (sz.unknown(signed=True) if k is None else k.flat[0] for k in known)
    return [(_steps(limit - start, step),)]


def _clamped(index: Size, size: Size, low: Size, high: Size) -> Size:
    if isinstance(index, int) and abs(index) >= _TO_THE_END and not isinstance(size, int):
        return high if index > 0 else low
    if not sz.non_negative(index):
        if not sz.at_most(index, -1):
            return sz.unknown(signed=True)
        index = index + size
    return sz.minimum(sz.maximum(index, low), high)


def slice_ranges(node: ir.Node) -> dict[int, tuple[Size, Size, Size]]:
    """For each axis that a Slice names: the first index, the number of elements and the step."""
    source, starts = needed(node.inputs[0]), listed(node, "starts") or []
    axes = setting(node, "axes") or range(len(starts))
    ends, steps = listed(node, "ends") or [], listed(node, "steps") or [1] * len(starts)
    ranges = {}
    for index, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = source[index]
        if isinstance(step, int) and step < 0:
            # onnxruntime reads a huge end as "to the front" here, against the standard.
            huge = isinstance(end, int) and end >= _TO_THE_END
            first = _clamped(start, size, 0, size - 1)
            last = sz.unknown(signed=True) if huge else _clamped(end, size, -1, size - 1)
        else:
            first, last = _clamped(start, size, 0, size), _clamped(end, size, 0, size)
        ranges[index % len(source)] = first, _steps(last - first, step), step
    return ranges


@result_sizes("Slice")
def _slice(node: ir.Node) -> list[Dims]:
    source = needed(node.inputs[0])
    try:
        ranges = slice_ranges(node)
    except NotConstant:
        return [tuple(sz.unknown() for _ in source)]
    return [tuple(ranges[i][1] if i in ranges else size for i, size in enumerate(source))]


def pad_amounts(node: ir.Node) -> dict[int, tuple[Size, Size]]:
    """For each axis that a Pad names, in its order: how much goes before and after."""
    rank, pads = len(needed(node.inputs[0])), listed(node, "pads") or []
    axes = [index % rank for index in setting(node, "axes") or range(rank)]
    pairs = zip(pads[: len(axes)], pads[len(axes) :], strict=True)
    return dict(zip(axes, pairs, strict=True))


@result_sizes("Pad")
def _pad(node: ir.Node) -> list[Dims]:
    source = needed(node.inputs[0])
    try:
        amounts = pad_amounts(node)
    except NotConstant:
        return [tuple(sz.unknown() for _ in source)]
    return [tuple(as_size(size + sz.total(amounts.get(i, ()))) for i, size in enumerate(source))]


@result_sizes("TopK")
def _top_k(node: ir.Node) -> list[Dims]:
    source, along = needed(node.inputs[0]), axis(node, default=-1)
    k = setting(node, "k") if opset(node) < 10 else (listed(node, "K") or [])[0]
    return [(*source[:along], as_size(k), *source[along + 1 :])] * 2


@result_sizes("AffineGrid")
def _affine_grid(node: ir.Node) -> list[Dims]:
    _, _, *image = map(as_size, listed(node, "size") or ())
    return [(needed(node.inputs[0])[0], *image, len(image))]


@result_sizes("MelWeightMatrix")
def _mel_weights(node: ir.Node) -> list[Dims]:
    bins, length = ((listed(node, name) or [])[0] for name in ("num_mel_bins", "dft_length"))
    return [(as_size(length // 2 + 1), as_size(bins))]


@result_sizes("Unique")
def _unique(node: ir.Node) -> list[Dims]:
    source, count = needed(node.inputs[0]), sz.unknown()
    if setting(node, "axis") is None:
        return [(count,), (count,), (sz.product(source),), (count,)]
    along = axis(node)
    return [(*source[:along], count, *source[along + 1 :]), (count,), (source[along],), (count,)]
