"""Ops that move elements, or make them from their positions."""

from __future__ import annotations

from itertools import accumulate, pairwise

import numpy as np
import onnx_ir as ir

from shardwright.graph.nodes import axis, permutation, setting
from shardwright.rules.opsets.form import Blocked
from shardwright.rules.stablehlo.from_onnx.emitter import INT64, Hlo, dtype, rank, shape
from shardwright.rules.stablehlo.from_onnx.registry import is_static, raises, result_shape


@raises("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def reshape(node: ir.Node, h: Hlo, x: ir.Value, *_: ir.Value | None) -> ir.Value:
    """`reshape`."""
    if np.prod(shape(x)) != np.prod(result_shape(node)):
        raise Blocked(f"at these sizes it makes {list(result_shape(node))} of {list(shape(x))}")
    return h.reshape(x, result_shape(node))


@raises("Transpose")
def transpose(node: ir.Node, h: Hlo, x: ir.Value) -> ir.Value:
    """`transpose`."""
    return h.transpose(x, permutation(node))


@raises("Expand")
def expand(node: ir.Node, h: Hlo, x: ir.Value, _: ir.Value) -> ir.Value:
    """`broadcast_in_dim`."""
    return h.broadcast(x, result_shape(node))


@raises("ConstantOfShape")
def filled(node: ir.Node, h: Hlo, _: ir.Value) -> ir.Value:
    """`broadcast_in_dim`."""
    given = setting(node, "value")
    value = 0 if given is None else given.numpy().reshape(())
    return h.full(value, dtype(node.outputs[0]), result_shape(node))


@raises("Tile")
def tile(node: ir.Node, h: Hlo, x: ir.Value, _: ir.Value) -> ir.Value:
    """`broadcast_in_dim` and `reshape`."""
    sizes = [n for pair in zip(setting(node, "repeats"), shape(x), strict=True) for n in pair]
    return h.reshape(h.broadcast(x, sizes, range(1, len(sizes), 2)), result_shape(node))


@raises("Concat")
def concatenate(node: ir.Node, h: Hlo, *parts: ir.Value) -> ir.Value:
    """`concatenate`."""
    return h.concatenate(parts, axis(node))


@raises("Split")
def split(node: ir.Node, h: Hlo, x: ir.Value, *_: ir.Value | None) -> list[ir.Value]:
    """`slice`, after `reverse` for a negative step."""
    if not all(map(is_static, node.outputs)):
        raise Blocked("the sizes of its parts are not known before run time")
    along = axis(node)
    cuts = accumulate((shape(part)[along] for part in node.outputs), initial=0)
    return [h.slice(x, {along: range(start, stop)}) for start, stop in pairwise(cuts)]


@raises("Slice")
def slice_(node: ir.Node, h: Hlo, x: ir.Value, *_: ir.Value | None) -> ir.Value:
    """`slice`, after `reverse` for a negative step."""
    starts = setting(node, "starts")
    axes = [d % rank(x) for d in setting(node, "axes") or range(len(starts))]
    steps = setting(node, "steps") or [1] * len(starts)
    parts = {}
    for along, start, step in zip(axes, starts, steps, strict=True):
        last = shape(x)[along] - 1
        first = min(max(start + last + 1 if start < 0 else start, 0), last)
        first = first if step > 0 else last - first
        parts[along] = range(first, first + result_shape(node)[along] * abs(step), abs(step))
    backwards = [along for along, step in zip(axes, steps, strict=True) if step < 0]
    return h.slice(h.reverse(x, backwards), parts)


@raises("Pad")
def pad(
    node: ir.Node,
    h: Hlo,
    x: ir.Value,
    _pads: ir.Value,
    value: ir.Value | None = None,
    _axes: ir.Value | None = None,
) -> ir.Value:
    """`pad`, or `gather` to reflect, wrap or repeat the edge."""
    pads, mode = setting(node, "pads"), setting(node, "mode", "constant")
    low, high = [0] * rank(x), [0] * rank(x)
    for index, along in enumerate(setting(node, "axes") or range(rank(x))):
        low[along], high[along] = pads[index], pads[index + len(pads) // 2]
    if mode == "constant":
        return h.emit(
            "pad",
            [x, h.constant(0, dtype(x)) if value is None else h.reshape(value, ())],
            result_shape(node),
            edge_padding_low=low,
            edge_padding_high=high,
            interior_padding=[0] * rank(x),
        )
    for along, (size, before, after) in enumerate(zip(shape(x), low, high, strict=True)):
        if before or after:
            kept = np.arange(max(-before, 0), size + min(after, 0))
            x = h.take(x, along, np.pad(kept, (max(before, 0), max(after, 0)), mode))
    return x


@raises("DepthToSpace")
def depth_to_space(node: ir.Node, h: Hlo, x: ir.Value) -> ir.Value:
    """`reshape` and `transpose`."""
    (batch, _, rows, columns), block = shape(x), setting(node, "blocksize")
    depth = result_shape(node)[1]
    if setting(node, "mode", "DCR") == "DCR":
        channels, order = (block, block, depth), (0, 3, 4, 1, 5, 2)
    else:
        channels, order = (depth, block, block), (0, 1, 4, 2, 5, 3)
    blocks = h.reshape(x, (batch, *channels, rows, columns))
    return h.reshape(h.transpose(blocks, order), result_shape(node))


@raises("SpaceToDepth")
def space_to_depth(node: ir.Node, h: Hlo, x: ir.Value) -> ir.Value:
    """`reshape` and `transpose`."""
    (batch, _, rows, columns), block = result_shape(node), setting(node, "blocksize")
    blocks = h.reshape(x, (batch, shape(x)[1], rows, block, columns, block))
    order = (0, 3, 5, 1, 2, 4) if setting(node, "mode", "DCR") == "DCR" else (0, 1, 3, 5, 2, 4)
    return h.reshape(h.transpose(blocks, order), result_shape(node))


@raises("Range", wide=True)
def range_(node: ir.Node, h: Hlo, start: ir.Value, _: ir.Value, step: ir.Value) -> ir.Value:
    """Arithmetic on `iota`."""
    return h.add(h.multiply(h.iota(result_shape(node), 0, dtype(start)), step), start)


def _diagonals(h: Hlo, x: ir.Value) -> ir.Value:
    """For each element of a matrix, how far above the main diagonal it lies."""
    matrix = shape(x)[-2:]
    return h.subtract(h.iota(matrix, 1), h.iota(matrix, 0))


@raises("Trilu")
def triangle(node: ir.Node, h: Hlo, x: ir.Value, k: ir.Value | None = None) -> ir.Value:
    """Arithmetic on `iota`."""
    direction = "GE" if setting(node, "upper", 1) else "LE"
    kept = h.compare(_diagonals(h, x), direction, 0 if k is None else h.reshape(k, ()))
    return h.select(kept, x, 0)


@raises("EyeLike")
def eye(node: ir.Node, h: Hlo, x: ir.Value) -> ir.Value:
    """Arithmetic on `iota`."""
    return h.compare(_diagonals(h, x), "EQ", setting(node, "k", 0))


@raises("OneHot")
def one_hot(node: ir.Node, h: Hlo, indices: ir.Value, _: ir.Value, values: ir.Value) -> ir.Value:
    """Arithmetic on `iota`."""
    sizes = result_shape(node)
    along, indices = setting(node, "axis", -1) % len(sizes), h.convert(indices, INT64)
    indices = h.select(h.compare(indices, "LT", 0), h.add(indices, sizes[along]), indices)
    positions = h.iota(sizes, along)
    off, on = (h.reshape(h.slice(values, {0: range(i, i + 1)}), ()) for i in (0, 1))
    return h.select(h.compare(h.restore(indices, positions, [along]), "EQ", positions), on, off)
