"""Reductions with any combiner, and the ops that are made of them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from shardwright.formats.stablehlo.attributes import option
from shardwright.graph.nodes import bodies, producer
from shardwright.graph.values import constant, ranked
from shardwright.rules.stablehlo.to_onnx.arrays import (
    arrange,
    cut,
    expand,
    merge,
    rank,
    reshape,
    unexpanded,
)
from shardwright.rules.stablehlo.to_onnx.emitter import (
    BOOL,
    I64,
    U8,
    Emitter,
    dtype_of,
    is_float,
    limits,
    operands,
    uniform,
)
from shardwright.rules.stablehlo.to_onnx.lengths import lengths, product
from shardwright.rules.stablehlo.to_onnx.loops import FEW, fold
from shardwright.rules.stablehlo.to_onnx.registry import apply, defined_by, lowers, source

_COMBINERS = {"add": "add", "multiply": "mul", "maximum": "max", "minimum": "min"}
_ON_BOOLEANS = {"add": "max", "or": "max", "maximum": "max"} | dict.fromkeys(
    ("multiply", "and", "minimum"), "min"
)
_EXACT_SUM_BITS = 53
"""onnxruntime's ReduceSum adds integers as doubles."""


def combiner(region: ir.Graph) -> str | None:
    """`add`, `mul`, `max` or `min`, if that is all that a region does to its two arguments."""
    if len(region.outputs) != 1:
        return None
    known = _ON_BOOLEANS if region.outputs[0].dtype == BOOL else _COMBINERS
    node = defined_by(region.outputs[0], *known)
    if node is None or set(map(source, operands(node))) != set(region.inputs):
        return None
    return known[node.op_type]


def identity(kind: str, dtype: ir.DataType) -> Any:
    """The value that a combiner leaves every other unchanged with."""
    least, most = limits(dtype)
    return {"add": -0.0 if dtype.is_floating_point() else 0, "mul": 1, "max": least, "min": most}[
        kind
    ]


def as_arguments(op: Emitter, region: ir.Graph, xs: Sequence[ir.Value]) -> list[ir.Value]:
    """Operands in the types of a region's first arguments, which may be wider."""
    return [op.cast(x, dtype_of(formal)) for x, formal in zip(xs, region.inputs, strict=False)]


def is_short_and_narrow(x: ir.Value, count: object) -> bool:
    """Whether to round after each of a few steps on narrow floats, as the program says."""
    return is_float(x) and dtype_of(x).bitwidth < 32 and isinstance(count, int) and count <= FEW


@lowers("reduce")
def reduce_op(node: ir.Node, op: Emitter, *inputs: ir.Value) -> list[ir.Value]:
    """ReduceSum, ReduceProd, ReduceMax, ReduceMin, ArgMax or ArgMin; any other combiner is applied
    to whole rows"""
    (region,) = bodies(node)
    half = len(inputs) // 2
    xs, inits = as_arguments(op, region, inputs[:half]), as_arguments(op, region, inputs[half:])
    return reduce(op, region, xs, inits, sorted(option(node, "dimensions")))


def reduce(
    op: Emitter,
    region: ir.Graph,
    xs: Sequence[ir.Value],
    inits: Sequence[ir.Value],
    axes: Sequence[int],
    *,
    in_order: bool = False,
) -> list[ir.Value]:
    """Reduce some axes of tensors together; if `in_order`, never by a kernel that reorders."""
    sizes = lengths(op, xs[0])
    kept = [axis for axis in range(len(sizes)) if axis not in axes]
    count, kind = product(sizes[axis] for axis in axes), combiner(region)
    if kind and count == 1:
        return finished(op, region, reshape(op, xs[0], [sizes[a] for a in kept]), inits[0])
    if kind and count != 0 and not in_order and (result := _native(op, kind, xs[0], axes)):
        return finished(op, region, result, inits[0])
    if count != 0 and (results := _extreme_and_place(op, region, xs, inits, axes)):
        return results
    rows = [merge(op, x, [axes, *([axis] for axis in kept)]) for x in xs]
    while isinstance(count, int) and count > FEW:
        # Neighbours are combined, so that the combiner need not commute.
        pairs = count - count % 2
        sides = [cut(op, x, {0: (start, pairs, 2)}) for start in (0, 1) for x in rows]
        halves = apply(op, region, sides)
        if count % 2:
            lasts = [cut(op, x, {0: (pairs, count, 1)}) for x in rows]
            halves = [op.Concat(*parts, axis=0) for parts in zip(halves, lasts, strict=True)]
        rows, count = halves, count - pairs // 2
    state = [expand(op, init, [sizes[axis] for axis in kept]) for init in inits]
    return fold(op, lambda inner, values: apply(inner, region, values), state, rows)


def finished(op: Emitter, region: ir.Graph, result: ir.Value, init: ir.Value) -> list[ir.Value]:
    """Combine a result with the initial value, unless that is the combiner's identity."""
    kind = combiner(region)
    if kind and uniform(init) == identity(kind, dtype_of(init)):
        return [result]
    return apply(op, region, [init, result])


def _native(op: Emitter, kind: str, x: ir.Value, axes: Sequence[int]) -> ir.Value | None:
    dtype, sizes = dtype_of(x), lengths(op, x)
    count = product(sizes[axis] for axis in axes)
    if kind in ("max", "min"):
        found = op.node(f"Reduce{kind.title()}", [op.ordered(x)], {"axes": axes, "keepdims": 0})
        return op.unordered(found.outputs[0], dtype)
    if is_short_and_narrow(x, count):
        return None
    if is_float(x):
        reduction = op.ReduceSum if kind == "add" else op.ReduceProd
        return op.cast(reduction(op.widened(x), axes=axes, keepdims=0), dtype)
    if kind == "mul":
        return None  # ReduceProd saturates where StableHLO wraps around.
    # A symbolic count stands for one below 2**21, at which 32-bit sums are still exact.
    count_bits = count.bit_length() if isinstance(count, int) else 21
    if dtype.bitwidth + count_bits <= _EXACT_SUM_BITS:
        return op.cast(op.ReduceSum(op.cast(x, I64), axes=axes, keepdims=0), dtype)
    kept = [axis for axis in range(len(sizes)) if axis not in axes]
    rows = merge(op, x, [*([axis] for axis in kept), [], axes])
    total = op.MatMul(rows, expand(op, op.constant(1, like=x), [count, 1]))
    return reshape(op, total, [sizes[axis] for axis in kept])


def _formula(value: ir.Value, region: ir.Graph) -> str:
    """A value of a small region as text, in terms of the arguments a, i, b and j."""
    value = source(value)
    node = value.producer()
    if node is None or node.graph is not region:
        return "aibj"[region.inputs.index(value)] if value in region.inputs else "?"
    name = option(node, "comparison_direction", node.op_type)
    if option(node, "compare_type") == "TOTALORDER":
        name = "?"
    return f"{name}({','.join(_formula(x, region) for x in operands(node))})"


def _first_extreme(direction: str, has_nan: bool) -> list[str]:
    """The formulas with which JAX writes argmax and argmin."""
    wins = f"or({direction}(a,b),NE(a,a))" if has_nan else f"{direction}(a,b)"
    return [f"select({wins},a,b)", f"select(or({wins},and(EQ(a,b),LT(i,j))),i,j)"]


def _counts_along(value: ir.Value, axis: int) -> bool:
    """Whether each element is its own index along an axis."""
    from_end, length = axis - rank(value), ranked(value)[axis]
    value = unexpanded(value)
    sizes = ranked(value)
    if len(sizes) < -from_end or sizes[from_end] != length:
        return False
    if any(size != 1 for i, size in enumerate(sizes) if i != len(sizes) + from_end):
        return False
    if (array := constant(value)) is not None:
        return bool(array.ravel().tolist() == list(range(array.size)))
    dtype = dtype_of(value)
    while inner := producer(value, "Unsqueeze", "Reshape", "Cast"):
        value = operands(inner)[0]
        if value.dtype not in (dtype, I64):
            return False
    steps = producer(value, "Range")
    fits = dtype.bitwidth >= 32 or (isinstance(length, int) and length <= limits(dtype)[1])
    return steps is not None and fits and [uniform(v) for v in operands(steps)[::2]] == [0, 1]


def _extreme_and_place(
    op: Emitter,
    region: ir.Graph,
    xs: Sequence[ir.Value],
    inits: Sequence[ir.Value],
    axes: Sequence[int],
) -> list[ir.Value] | None:
    if len(xs) != 2 or len(axes) != 1 or len(region) > 12 or not _counts_along(xs[1], axes[0]):
        return None
    x, formulas = xs[0], [_formula(value, region) for value in region.outputs]
    for kind, direction in (("max", "GT"), ("min", "LT")):
        forms = [_first_extreme(direction, has_nan) for has_nan in (True, is_float(x))]
        if formulas in forms and list(map(uniform, inits)) == [identity(kind, dtype_of(x)), 0]:
            settings = {"axis": axes[0], "keepdims": 0}
            place = op.node(f"Arg{kind.title()}", [op.ordered(x)], settings).outputs[0]
            if is_float(x):
                nans = op.cast(op.IsNaN(x), U8)
                has_nan = op.cast(op.ReduceMax(nans, axes=axes, keepdims=0), BOOL)
                place = op.Where(has_nan, op.ArgMax(nans, **settings), place)
            extreme = _native(op, kind, x, axes)
            assert extreme is not None
            return [extreme, op.cast(place, dtype_of(xs[1]))]
    return None


@lowers("map")
def map_op(node: ir.Node, op: Emitter, *xs: ir.Value) -> list[ir.Value]:
    """Its region, on whole tensors"""
    return apply(op, bodies(node)[0], xs)


class _Features:
    """Moves between a tensor and vectors over its feature axis, for the batch norm ops."""

    def __init__(self, node: ir.Node, op: Emitter, x: ir.Value) -> None:
        self.node, self.op = node, op
        self.axis, self.rank = option(node, "feature_index"), rank(x)
        self.others = [axis for axis in range(self.rank) if axis != self.axis]

    def spread(self, vector: ir.Value) -> ir.Value:
        return arrange(self.op, self.op.widened(vector), [self.axis], range(self.axis, self.rank))

    def reduced(self, op_type: str, x: ir.Value) -> ir.Value:
        settings = {"axes": self.others, "keepdims": 0}
        return self.op.node(op_type, [x], settings).outputs[0] if self.others else x

    def deviation(self, variance: ir.Value) -> ir.Value:
        return self.op.Sqrt(self.op.Add(self.spread(variance), option(self.node, "epsilon")))

    def narrowed(self, *results: ir.Value) -> list[ir.Value]:
        pairs = zip(results, self.node.outputs, strict=False)
        return [self.op.cast(result, dtype_of(declared)) for result, declared in pairs]


@lowers("batch_norm_inference", "batch_norm_training")
def batch_norm(
    node: ir.Node, op: Emitter, x: ir.Value, scale: ir.Value, offset: ir.Value, *given: ir.Value
) -> list[ir.Value]:
    """Its formula"""
    features, x = _Features(node, op, x), op.widened(x)
    mean = given[0] if given else features.reduced("ReduceMean", x)
    centered = op.Sub(x, features.spread(mean))
    variance = given[1] if given else features.reduced("ReduceMean", op.Mul(centered, centered))
    gain = op.Div(features.spread(scale), features.deviation(variance))
    return features.narrowed(
        op.Add(op.Mul(centered, gain), features.spread(offset)), mean, variance
    )


@lowers("batch_norm_grad")
def batch_norm_gradient(node: ir.Node, op: Emitter, *inputs: ir.Value) -> list[ir.Value]:
    """Its formula"""
    x, scale, mean, variance, upstream = map(op.widened, inputs)
    features = _Features(node, op, x)
    deviation = features.deviation(variance)
    normal = op.Div(op.Sub(x, features.spread(mean)), deviation)
    weighted = op.Mul(upstream, normal)
    drift, tilt = (features.spread(features.reduced("ReduceMean", v)) for v in (upstream, weighted))
    residual = op.Sub(op.Sub(upstream, drift), op.Mul(normal, tilt))
    gradient = op.Mul(residual, op.Div(features.spread(scale), deviation))
    sums = (features.reduced("ReduceSum", v) for v in (weighted, upstream))
    return features.narrowed(gradient, *sums)
