"""Building ONNX loops and branches from Python functions."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_ir as ir

from shardwright.graph.values import Dims, dims, shape_of
from shardwright.rules.stablehlo.to_onnx.emitter import BOOL, I64, Emitter, dtype_of
from shardwright.rules.stablehlo.to_onnx.lengths import Length, lengths, scalar

FEW = 32
"""Steps up to which a fold is written out in place of a loop."""

Step = Callable[[Emitter, ir.Value, Sequence[ir.Value]], Sequence[ir.Value]]
Combine = Callable[[Emitter, Sequence[ir.Value]], Sequence[ir.Value]]


def formal(op: Emitter, hint: str, dtype: ir.DataType, sizes: Dims | None = ()) -> ir.Value:
    """An input of a subgraph."""
    shape = None if sizes is None else shape_of(sizes)
    return ir.Value(name=op.names.fresh(hint), type=ir.TensorType(dtype), shape=shape)


def repeat(op: Emitter, trips: Length, state: Sequence[ir.Value], step: Step) -> list[ir.Value]:
    """A Loop of `step(op, index, state)`, whose results past the new state are stacked."""
    inner = Emitter(op, nested=True)
    index, going = formal(op, "index", I64), formal(op, "going", BOOL)
    carried = [formal(op, "state", dtype_of(x), dims(x)) for x in state]
    results = step(inner, index, carried)
    shapes = [result.shape for result in results]
    body = inner.graph([index, going, *carried], [going, *results])
    made = op.Loop(scalar(op, trips), op.constant(True), *state, body=body, outputs=len(results))
    for value, initial in zip(made, state, strict=False):
        value.shape = initial.shape
    for value, shape in list(zip(made, shapes, strict=True))[len(state) :]:
        value.shape = ir.Shape([trips if isinstance(trips, int) else None, *(shape or ())])
    return list(made)


def fold(
    op: Emitter, combine: Combine, state: Sequence[ir.Value], xs: Sequence[ir.Value]
) -> list[ir.Value]:
    """Combine the state with each row of the tensors in turn. It has the shape of a row."""

    def step(op: Emitter, index: ir.Value, state: Sequence[ir.Value]) -> Sequence[ir.Value]:
        return combine(op, [*state, *(op.Gather(x, index) for x in xs)])

    count = lengths(op, xs[0])[0]
    if not isinstance(count, int) or count > FEW:
        return repeat(op, count, state, step)
    for index in range(count):
        state = step(op, scalar(op, index), state)
    return list(state)
