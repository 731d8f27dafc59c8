"""Matrix products and convolutions."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from shardwright.formats.stablehlo.attributes import option
from shardwright.graph.values import ranked
from shardwright.rules.stablehlo.to_onnx.arithmetic import converted, multiply
from shardwright.rules.stablehlo.to_onnx.arrays import (
    arrange,
    flip,
    merge,
    rank,
    reshape,
    transpose,
)
from shardwright.rules.stablehlo.to_onnx.emitter import F32, F64, Emitter, dtype_of, is_float
from shardwright.rules.stablehlo.to_onnx.lengths import Length, entries, lengths
from shardwright.rules.stablehlo.to_onnx.registry import lowers, result_type
from shardwright.rules.stablehlo.to_onnx.windows import Window, extract, padded


def _promoted(node: ir.Node, op: Emitter, *xs: ir.Value) -> list[ir.Value]:
    """The operands in the type in which their products are summed."""
    dtype = result_type(node)
    if dtype.is_floating_point():
        dtype = F64 if F64 in (dtype, *map(dtype_of, xs)) else F32
    return [converted(op, x, dtype) for x in xs]


@lowers("dot_general")
def dot_general(node: ir.Node, op: Emitter, x: ir.Value, y: ir.Value) -> ir.Value:
    """MatMul; Mul if nothing is contracted"""
    numbers = option(node, "dot_dimension_numbers")
    x, y = _promoted(node, op, x, y)
    x_batch, x_inner = numbers.lhs_batching_dimensions, numbers.lhs_contracting_dimensions
    y_batch, y_inner = numbers.rhs_batching_dimensions, numbers.rhs_contracting_dimensions
    rows = [axis for axis in range(rank(x)) if axis not in x_batch + x_inner]
    columns = [axis for axis in range(rank(y)) if axis not in y_batch + y_inner]
    x_sizes, y_sizes = lengths(op, x), lengths(op, y)
    shape = [x_sizes[axis] for axis in x_batch + rows] + [y_sizes[axis] for axis in columns]
    if not x_inner:
        x = merge(op, x, [*([axis] for axis in x_batch + rows), *([] for _ in columns)])
        y = merge(op, y, [*([a] for a in y_batch), *([] for _ in rows), *([a] for a in columns)])
        return op.cast(multiply(node, op, x, y), result_type(node))
    # Without batch axes, MatMul takes any number of leading axes on its left as they are.
    row_groups = [rows] if x_batch or not rows else [[axis] for axis in rows]
    x = merge(op, x, [*([axis] for axis in x_batch), *row_groups, x_inner])
    y = merge(op, y, [*([axis] for axis in y_batch), y_inner, columns])
    return op.cast(reshape(op, op.MatMul(x, y), shape), result_type(node))


@lowers("dot")
def dot(node: ir.Node, op: Emitter, x: ir.Value, y: ir.Value) -> ir.Value:
    """MatMul"""
    return op.cast(op.MatMul(*_promoted(node, op, x, y)), result_type(node))


@lowers("einsum", "unary_einsum")
def einsum(node: ir.Node, op: Emitter, *xs: ir.Value) -> ir.Value:
    """Einsum"""
    result = op.Einsum(*_promoted(node, op, *xs), equation=option(node, "einsum_config"))
    return op.cast(result, result_type(node))


@lowers("convolution", "dynamic_conv")
def convolution(
    node: ir.Node, op: Emitter, x: ir.Value, kernel: ir.Value, padding: ir.Value | None = None
) -> ir.Value:
    """Conv, or ConvTranspose for a dilated input; windows and MatMul for float64 and integers"""
    n = option(node, "dimension_numbers")
    x, kernel = _promoted(node, op, x, kernel)
    x = transpose(
        op, x, [n.input_batch_dimension, n.input_feature_dimension, *n.input_spatial_dimensions]
    )
    features = n.kernel_output_feature_dimension, n.kernel_input_feature_dimension
    kernel = transpose(op, kernel, [*features, *n.kernel_spatial_dimensions])
    count = rank(x) - 2
    reversal = option(node, "window_reversal", ())
    kernel = flip(op, kernel, [2 + axis for axis, flipped in enumerate(reversal) if flipped])
    edges = option(node, "padding", [(0, 0)] * count)
    if padding is not None:
        amounts = entries(op, reshape(op, padding, [2 * count]))
        edges = list(zip(amounts[::2], amounts[1::2], strict=True))
    names = "window_strides", "rhs_dilation", "lhs_dilation"
    steps = [option(node, name) or [1] * count for name in names]
    spatial = zip(lengths(op, kernel)[2:], edges, *steps, strict=True)
    windows = [Window(size, low, high, *rest) for size, (low, high), *rest in spatial]

    groups = option(node, "feature_group_count")
    if (batch_groups := option(node, "batch_group_count")) > 1:
        # Each group of the batch meets its own kernels, just as a group of features does.
        batch, *others = lengths(op, x)
        x = reshape(op, x, [batch_groups, batch // batch_groups, *others])
        x, groups = merge(op, x, [[1], [0, 2], *([3 + i] for i in range(count))]), batch_groups
    has_kernel = is_float(x) and x.dtype != F64 and count and 0 not in ranked(x)
    y = (_native if has_kernel else _by_windows)(op, x, kernel, windows, groups)
    axes = [n.output_batch_dimension, n.output_feature_dimension, *n.output_spatial_dimensions]
    return op.cast(arrange(op, y, axes, range(count + 2)), result_type(node))


def _static(amounts: Sequence[Length]) -> list[int] | None:
    """The amounts, if they are fit to be the `pads` of an op."""
    fit = [amount for amount in amounts if isinstance(amount, int) and amount >= 0]
    return fit if len(fit) == len(amounts) else None


def _native(
    op: Emitter, x: ir.Value, kernel: ir.Value, windows: Sequence[Window], groups: int
) -> ir.Value:
    strides, dilations = [w.stride for w in windows], [w.dilation for w in windows]
    spread = [w.base_dilation for w in windows]
    edges = [w.low for w in windows] + [w.high for w in windows]
    if set(spread) != {1} and set(strides) == {1} and groups == 1:
        # ConvTranspose pads by a whole window less one, and `pads` takes away from that.
        crops = _static([w.span - 1 - edge for w, edge in zip([*windows] * 2, edges, strict=True)])
        if crops is not None:
            spatial = range(2, rank(x))
            kernel = flip(op, transpose(op, kernel, [1, 0, *spatial]), spatial)
            return op.ConvTranspose(x, kernel, strides=spread, dilations=dilations, pads=crops)
    pads = _static(edges) if set(spread) == {1} else None
    if pads is None:
        x = padded(op, x, op.constant(0, like=x), [Window(), Window(), *windows])
    return op.Conv(x, kernel, strides=strides, dilations=dilations, pads=pads, group=groups)


def _by_windows(
    op: Emitter, x: ir.Value, kernel: ir.Value, windows: Sequence[Window], groups: int
) -> ir.Value:
    whole = [Window(), Window(), *windows]
    x, within = extract(op, padded(op, x, op.constant(0, like=x), whole), whole)
    places = [axis for axis in range(2, rank(x)) if axis not in within]
    sizes, outputs = lengths(op, x), lengths(op, kernel)[0]
    x = merge(op, x, [[0], [1, *within], places])
    batch, depth, count = lengths(op, x)
    x = reshape(op, x, [batch, groups, depth // groups, count])
    kernel = reshape(op, kernel, [groups, outputs // groups, depth // groups])
    return reshape(op, op.MatMul(kernel, x), [batch, outputs, *(sizes[axis] for axis in places)])
