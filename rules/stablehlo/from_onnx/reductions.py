"""Reductions, rankings, and the normalizations that are made of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import onnx_ir as ir

from shardwright.formats.stablehlo import dialects
from shardwright.graph.nodes import axis, setting
from shardwright.rules.opsets.form import Blocked
from shardwright.rules.stablehlo.from_onnx.emitter import INT64, Hlo, dtype, rank, shape
from shardwright.rules.stablehlo.from_onnx.registry import raises, result_shape

Axes = Sequence[int]


def _mean(h: Hlo, x: ir.Value, axes: Axes) -> ir.Value:
    return h.divide(h.reduce("add", x, axes), math.prod(shape(x)[d] for d in axes))


def _log_sum_exp(h: Hlo, x: ir.Value, axes: Axes) -> ir.Value:
    peak = h.reduce("maximum", x, axes)
    peak = h.select(h.compare(h.abs(peak), "LT", math.inf), peak, 0)
    terms = h.exponential(h.subtract(x, h.restore(peak, x, axes)))
    return h.add(h.log(h.reduce("add", terms, axes)), peak)


def _magnitude(h: Hlo, x: ir.Value) -> ir.Value:
    return h.abs(x) if dtype(x).is_signed() else x


_REDUCTIONS: dict[str, Callable[[Hlo, ir.Value, Axes], ir.Value]] = {
    "ReduceL1": lambda h, x, axes: h.reduce("add", _magnitude(h, x), axes),
    "ReduceL2": lambda h, x, axes: h.sqrt(h.reduce("add", h.multiply(x, x), axes)),
    "ReduceLogSum": lambda h, x, axes: h.log(h.reduce("add", x, axes)),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": lambda h, x, axes: h.reduce("maximum", x, axes),
    "ReduceMean": _mean,
    "ReduceMin": lambda h, x, axes: h.reduce("minimum", x, axes),
    "ReduceProd": lambda h, x, axes: h.reduce("multiply", x, axes),
    "ReduceSum": lambda h, x, axes: h.reduce("add", x, axes),
    "ReduceSumSquare": lambda h, x, axes: h.reduce("add", h.multiply(x, x), axes),
}
_IRRATIONAL = ("ReduceL2", "ReduceLogSum", "ReduceLogSumExp")


@raises(*_REDUCTIONS, wide=True)
def reduction(node: ir.Node, h: Hlo, x: ir.Value, *_: ir.Value | None) -> ir.Value:
    """`reduce`."""
    axes = sorted({d % rank(x) for d in setting(node, "axes") or ()})
    if not axes and not setting(node, "noop_with_empty_axes", 0):
        axes = list(range(rank(x)))
    if node.op_type in _IRRATIONAL and dtype(x).is_integer():
        x = h.convert(x, ir.DataType.DOUBLE)
    return h.reshape(_REDUCTIONS[node.op_type](h, x, axes), result_shape(node))


@raises("GlobalAveragePool", "GlobalMaxPool", wide=True)
def global_pool(node: ir.Node, h: Hlo, x: ir.Value) -> ir.Value:
    """`reduce`."""
    combine = _REDUCTIONS["ReduceMax" if node.op_type == "GlobalMaxPool" else "ReduceMean"]
    return h.reshape(combine(h, x, range(2, rank(x))), result_shape(node))


def _position(h: Hlo, combiner: str, x: ir.Value, along: int, last: bool = False) -> ir.Value:
    """Where the extreme element is. A NaN counts as one, so that there always is a position."""
    extreme = h.restore(h.reduce(combiner, x, [along]), x, [along])
    found = h.or_(h.compare(x, "EQ", extreme), h.compare(x, "NE", x))
    candidates = h.select(found, h.iota(shape(x), along), 0 if last else shape(x)[along])
    return h.reduce("maximum" if last else "minimum", candidates, [along])


@raises("ArgMax", "ArgMin")
def extreme_position(node: ir.Node, h: Hlo, x: ir.Value) -> ir.Value:
    """`reduce` for the extreme, and again for its position."""
    combiner = "maximum" if node.op_type == "ArgMax" else "minimum"
    found = _position(h, combiner, x, axis(node), setting(node, "select_last_index", 0))
    return h.reshape(found, result_shape(node))


@raises("Hardmax")
def hardmax(node: ir.Node, h: Hlo, x: ir.Value) -> ir.Value:
    """`reduce` for the extreme, and again for its position."""
    along = axis(node, -1)
    found = h.restore(_position(h, "maximum", x, along), x, [along])
    return h.compare(found, "EQ", h.iota(shape(x), along))


@raises("TopK")
def top(node: ir.Node, h: Hlo, x: ir.Value, _: ir.Value) -> list[ir.Value]:
    """A stable `sort`, and `slice`."""
    along, direction = axis(node, -1), "GT" if setting(node, "largest", 1) else "LT"
    order = h.region(
        [(kind, ()) for kind in (dtype(x), dtype(x), INT64, INT64)],
        lambda inner, a, b, *_: [inner.compare(a, direction, b)],
    )
    ordered = dialects.build(
        h.op,
        "stablehlo.sort",
        [x, h.iota(shape(x), along)],
        [(dtype(x), shape(x)), (INT64, shape(x))],
        {"dimension": along, "is_stable": True, "regions": [order]},
    )
    return [h.slice(each, {along: range(result_shape(node)[along])}) for each in ordered]


@raises("CumSum", "CumProd", wide=True)
def cumulative(node: ir.Node, h: Hlo, x: ir.Value, _: ir.Value) -> ir.Value:
    """`reduce_window`."""
    given = setting(node, "axis")
    along = (given[0] if isinstance(given, list) else given) % rank(x)
    if not (size := shape(x)[along]):
        return x
    exclusive, backwards = setting(node, "exclusive", 0), setting(node, "reverse", 0)
    window, padding = [1] * rank(x), [(0, 0)] * rank(x)
    window[along], reach = size, size - 1 + exclusive
    padding[along] = (0, reach) if backwards else (reach, 0)
    totals = h.reduce_window("add" if node.op_type == "CumSum" else "multiply", x, window, padding)
    first = int(exclusive and backwards)
    return h.slice(totals, {along: range(first, first + size)})


@raises("Softmax", "LogSoftmax", wide=True)
def softmax(node: ir.Node, h: Hlo, x: ir.Value) -> ir.Value:
    """`reduce` and elementwise arithmetic."""
    axes = [axis(node, -1)]
    shifted = h.subtract(x, h.restore(h.reduce("maximum", x, axes), x, axes))
    terms = h.exponential(shifted)
    total = h.reduce("add", terms, axes)
    if node.op_type == "Softmax":
        return h.divide(terms, h.restore(total, x, axes))
    return h.subtract(shifted, h.restore(h.log(total), x, axes))


def _rescaled(node: ir.Node, h: Hlo, x: ir.Value, axes: Axes) -> tuple[ir.Value, ir.Value]:
    """`x` with a mean square of 1, and the factor that made it so."""
    factor = h.rsqrt(h.add(_mean(h, h.multiply(x, x), axes), setting(node, "epsilon", 1e-5)))
    return h.multiply(x, h.restore(factor, x, axes)), factor


@raises("LayerNormalization", wide=True)
def layer_norm(
    node: ir.Node, h: Hlo, x: ir.Value, scale: ir.Value, bias: ir.Value | None = None
) -> list[ir.Value]:
    """`reduce` and elementwise arithmetic."""
    axes = range(axis(node, -1), rank(x))
    mean = _mean(h, x, axes)
    normal, factor = _rescaled(node, h, h.subtract(x, h.restore(mean, x, axes)), axes)
    scaled, kept = h.multiply(normal, scale), (*shape(mean), *[1] * len(axes))
    result = scaled if bias is None else h.add(scaled, bias)
    return [result, h.reshape(mean, kept), h.reshape(factor, kept)]


@raises("RMSNormalization", "SimplifiedLayerNormalization", wide=True)
def rms_norm(node: ir.Node, h: Hlo, x: ir.Value, scale: ir.Value) -> ir.Value:
    """`reduce` and elementwise arithmetic."""
    normal, _ = _rescaled(node, h, x, range(axis(node, -1), rank(x)))
    return h.multiply(h.convert(normal, dtype(scale)), scale)


def per_channel(h: Hlo, parameter: ir.Value, x: ir.Value) -> ir.Value:
    """A number for each channel, repeated to the shape of `x`."""
    return h.broadcast(h.convert(parameter, dtype(x)), shape(x), [1] if rank(x) > 1 else [0])


@raises("InstanceNormalization", wide=True)
def instance_norm(node: ir.Node, h: Hlo, x: ir.Value, scale: ir.Value, bias: ir.Value) -> ir.Value:
    """`reduce` and elementwise arithmetic."""
    axes = range(2, rank(x))
    normal, _ = _rescaled(node, h, h.subtract(x, h.restore(_mean(h, x, axes), x, axes)), axes)
    return h.add(h.multiply(normal, per_channel(h, scale, x)), per_channel(h, bias, x))


@raises("LpNormalization", wide=True)
def unit_norm(node: ir.Node, h: Hlo, x: ir.Value) -> ir.Value:
    """`reduce` and elementwise arithmetic."""
    axes = [axis(node, -1)]
    norm = h.restore(_REDUCTIONS[f"ReduceL{setting(node, 'p', 2)}"](h, x, axes), x, axes)
    return h.select(h.compare(norm, "EQ", 0), 0, h.divide(x, norm))


@raises("BatchNormalization", wide=True)
def batch_norm(node: ir.Node, h: Hlo, x: ir.Value, *parameters: ir.Value) -> ir.Value:
    """Elementwise arithmetic; refused in training mode."""
    if setting(node, "training_mode", 0) or any(value.name for value in node.outputs[1:]):
        raise Blocked("it is in training mode")
    scale, bias, mean, variance = (h.convert(each, dtype(x)) for each in parameters)
    factor = h.multiply(scale, h.rsqrt(h.add(variance, setting(node, "epsilon", 1e-5))))
    centred = h.subtract(x, per_channel(h, mean, x))
    return h.add(h.multiply(centred, per_channel(h, factor, x)), per_channel(h, bias, x))
