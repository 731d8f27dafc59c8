"""Windows that slide over a tensor, and the ops that reduce them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from shardwright.formats.stablehlo.attributes import option
from shardwright.graph.nodes import bodies
from shardwright.rules.stablehlo.to_onnx.arrays import (
    arange,
    arrange,
    cut,
    expand,
    flip,
    merge,
    pad,
    rank,
    reshape,
)
from shardwright.rules.stablehlo.to_onnx.emitter import (
    F32,
    F64,
    I8,
    I64,
    U8,
    Emitter,
    dtype_of,
    is_float,
    uniform,
)
from shardwright.rules.stablehlo.to_onnx.lengths import Length, largest, lengths, product, scalar
from shardwright.rules.stablehlo.to_onnx.loops import FEW, fold, repeat
from shardwright.rules.stablehlo.to_onnx.reductions import (
    as_arguments,
    combiner,
    finished,
    identity,
    is_short_and_narrow,
    reduce,
)
from shardwright.rules.stablehlo.to_onnx.registry import apply, lowers
from shardwright.rules.stablehlo.to_onnx.scatters import scatter_along


@dataclass(frozen=True)
class Window:
    """A window along one axis. The default takes each element alone."""

    size: Length = 1
    low: Length = 0
    high: Length = 0
    stride: Length = 1
    dilation: Length = 1
    base_dilation: Length = 1

    @property
    def span(self) -> Length:
        """From the first element that it reads to the last."""
        return (self.size - 1) * self.dilation + 1


def padded(op: Emitter, x: ir.Value, value: ir.Value, windows: Sequence[Window]) -> ir.Value:
    """A tensor with the padding and the base dilation of its windows."""
    edges = [(w.low, w.high) for w in windows]
    return pad(op, x, value, edges, [w.base_dilation - 1 for w in windows])


def extract(op: Emitter, x: ir.Value, windows: Sequence[Window]) -> tuple[ir.Value, list[int]]:
    """The windows of a padded tensor, and the new axes that run within them."""
    within: list[int] = []
    for index, (window, length) in enumerate(zip(windows, lengths(op, x), strict=True)):
        axis = index + len(within)
        if window.size == 1:
            x = cut(op, x, {axis: (0, length, window.stride)})
            continue
        count = largest(op, length - window.span + window.stride, 0) // window.stride
        starts = op.Mul(arange(op, count), scalar(op, window.stride))
        offsets = op.Mul(arange(op, window.size), scalar(op, window.dilation))
        x = op.Gather(x, op.Add(op.Unsqueeze(starts, axes=[1]), offsets), axis=axis)
        within.append(axis + 1)
    return x, within


def _windows(node: ir.Node, count: int) -> list[Window]:
    names = "window_dimensions", "window_strides", "window_dilations", "base_dilations"
    columns = [option(node, name) or [1] * count for name in names]
    rows = zip(option(node, "padding", [(0, 0)] * count), *columns, strict=True)
    return [Window(size, low, high, *steps) for (low, high), size, *steps in rows]


@lowers("reduce_window")
def reduce_window_op(node: ir.Node, op: Emitter, *inputs: ir.Value) -> list[ir.Value]:
    """MaxPool, AveragePool or CumSum; otherwise Gather of the windows, and as `reduce`"""
    return reduce_window(op, bodies(node)[0], inputs, _windows(node, rank(inputs[0])))


def reduce_window(
    op: Emitter, region: ir.Graph, inputs: Sequence[ir.Value], windows: Sequence[Window]
) -> list[ir.Value]:
    """Reduce each window of some tensors, which are followed by their initial values."""
    half = len(inputs) // 2
    xs, inits = as_arguments(op, region, inputs[:half]), as_arguments(op, region, inputs[half:])
    if results := _cumulative(op, region, xs, inits, windows):
        return results
    # A short sum that is no pool over a batch and channels is cheap to round as the program says.
    kind, count = combiner(region), product(w.size for w in windows)
    is_short = kind == "add" and is_float(xs[0]) and count in range(FEW + 1)
    in_order = is_short and list(windows).count(Window()) < 2
    if kind and not in_order and (pooled := _pool(op, kind, xs[0], inits[0], windows)):
        return finished(op, region, pooled, inits[0])
    pairs = zip(xs, inits, strict=True)
    parts = [extract(op, padded(op, x, init, windows), windows) for x, init in pairs]
    return reduce(op, region, [x for x, _ in parts], inits, parts[0][1], in_order=in_order)


def _cumulative(
    op: Emitter,
    region: ir.Graph,
    xs: Sequence[ir.Value],
    inits: Sequence[ir.Value],
    windows: Sequence[Window],
) -> list[ir.Value] | None:
    """A window as long as its axis, which ends or starts at each element."""
    moving = [axis for axis, window in enumerate(windows) if window != Window()]
    if len(moving) != 1:
        return None
    (axis,) = moving
    x, length = xs[0], lengths(op, xs[0])[axis]
    is_reversed = windows[axis] == Window(length, high=length - 1)
    if not is_reversed and windows[axis] != Window(length, low=length - 1):
        return None
    if combiner(region) == "add" and uniform(inits[0]) == 0 and not is_short_and_narrow(x, length):
        return [op.CumSum(x, scalar(op, axis), reverse=int(is_reversed))]
    if isinstance(length, int) and length <= FEW:
        return None
    if not isinstance(length, int):
        return _running(op, region, xs, inits, axis, is_reversed)
    # Each round doubles how far the elements reach.
    for reach in (1 << level for level in range((length - 1).bit_length())):
        sides = [cut(op, v, {axis: (at, at + length - reach, 1)}) for at in (0, reach) for v in xs]
        done = (length - reach, length, 1) if is_reversed else (0, reach, 1)
        pairs = zip((cut(op, v, {axis: done}) for v in xs), apply(op, region, sides), strict=True)
        xs = [op.Concat(*pair[:: -1 if is_reversed else 1], axis=axis) for pair in pairs]
    return (
        finished(op, region, xs[0], inits[0]) if len(xs) == 1 else apply(op, region, [*inits, *xs])
    )


def _running(
    op: Emitter,
    region: ir.Graph,
    xs: Sequence[ir.Value],
    inits: Sequence[ir.Value],
    axis: int,
    is_reversed: bool,
) -> list[ir.Value]:
    """A cumulative reduction as a loop, for an axis of symbolic length."""
    sizes, backwards = lengths(op, xs[0]), [axis] if is_reversed else []
    order = [axis, *(other for other in range(len(sizes)) if other != axis)]
    xs = [flip(op, x, backwards) for x in xs]

    def step(op: Emitter, index: ir.Value, state: Sequence[ir.Value]) -> list[ir.Value]:
        rows = [op.Gather(x, index, axis=axis) for x in xs]
        return 2 * apply(op, region, [*rows, *state] if is_reversed else [*state, *rows])

    state = [expand(op, init, [sizes[other] for other in order[1:]]) for init in inits]
    stacks = repeat(op, sizes[axis], state, step)[len(xs) :]
    stacks = [reshape(op, stack, [sizes[other] for other in order]) for stack in stacks]
    return [flip(op, arrange(op, stack, order, sorted(order)), backwards) for stack in stacks]


def _pool(
    op: Emitter, kind: str, x: ir.Value, init: ir.Value, windows: Sequence[Window]
) -> ir.Value | None:
    dtype = dtype_of(x)
    numbers = [n for w in windows for n in (w.size, w.stride, w.dilation)]
    if not all(isinstance(number, int) for number in numbers):
        return None
    count = product(w.size for w in windows)
    has_kernel = (is_float(x) and dtype != F64) or (kind == "max" and dtype in (I8, U8))
    if kind == "add":
        has_kernel &= all(w.dilation == 1 for w in windows) and not is_short_and_narrow(x, count)
    # A pool keeps two axes, batch and channels, which are added here if need be.
    still = [axis for axis, window in enumerate(windows) if window == Window()]
    channels_last = len(windows) - 1 in still
    kept = [*still[:1], *still[1:][-1 if channels_last else 0 :][:1]]
    spatial = [axis for axis in range(len(windows)) if axis not in kept]
    if not has_kernel or kind == "mul" or count == 1 or len(spatial) > 3:
        return None
    order = [*[-2, -1][len(kept) :], *kept, *spatial]

    def is_implicit(w: Window) -> bool:
        size = w.size if isinstance(w.size, int) else 0
        return w.base_dilation == 1 and w.low in range(size) and w.high in range(size)

    if uniform(init) != identity(kind, dtype) or not all(map(is_implicit, windows)):
        x, windows = padded(op, x, init, windows), [replace(w, low=0, high=0) for w in windows]
    sliding = [windows[axis] for axis in spatial]
    settings = {
        "kernel_shape": [w.size for w in sliding],
        "strides": [w.stride for w in sliding],
        "pads": [w.low for w in sliding] + [w.high for w in sliding],
    }
    x = arrange(op, op.widened(x), range(len(windows)), order)
    if kind == "add":
        y = op.Mul(op.AveragePool(x, count_include_pad=1, **settings), scalar(op, count, F32))
    else:
        settings["dilations"] = [w.dilation for w in sliding]
        y = (
            op.MaxPool(x, **settings)
            if kind == "max"
            else op.Neg(op.MaxPool(op.Neg(x), **settings))
        )
    y = reshape(op, y, lengths(op, y)[2 - len(kept) :])
    return op.cast(arrange(op, y, [*kept, *spatial], range(len(windows))), dtype)


@lowers("select_and_scatter")
def select_and_scatter(
    node: ir.Node, op: Emitter, x: ir.Value, updates: ir.Value, init: ir.Value
) -> ir.Value:
    """Gather of the windows, a choice among their places, and as `scatter`"""
    select, scatter = bodies(node)
    sizes, windows = lengths(op, x), _windows(node, rank(x))

    def rows(values: ir.Value, outside: ir.Value) -> ir.Value:
        values, within = extract(op, padded(op, values, outside, windows), windows)
        return merge(op, values, [within, [a for a in range(rank(values)) if a not in within]])

    def choose(op: Emitter, values: Sequence[ir.Value]) -> list[ir.Value]:
        best, best_place, value, place = values
        holds = op.And(op.GreaterOrEqual(best_place, 0), apply(op, select, [best, value])[0])
        keeps = op.Or(holds, op.Less(place, 0))
        return [op.where(keeps, best, value), op.Where(keeps, best_place, place)]

    nowhere, blank = op.constant(-1, dtype=I64), op.constant(0, like=x)
    places = reshape(op, arange(op, product(sizes)), sizes)
    count = [product(lengths(op, updates))]
    state = [expand(op, blank, count), expand(op, nowhere, count)]
    _, chosen = fold(op, choose, state, [rows(x, blank), rows(places, nowhere)])
    init, updates = as_arguments(op, scatter, [init, reshape(op, updates, count)])
    flat = expand(op, init, [product(sizes)])
    is_valid = op.GreaterOrEqual(chosen, 0)
    (result,) = scatter_along(op, scatter, [flat], op.Max(chosen, 0), is_valid, [updates], axis=0)
    return reshape(op, result, sizes)
