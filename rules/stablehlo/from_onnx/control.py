"""Control flow. The rule driver goes on to raise the nodes of each body."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_ir as ir

from shardwright.formats.stablehlo import dialects
from shardwright.graph.editing import is_used
from shardwright.graph.nodes import bodies, setting
from shardwright.rules.inlining import paste
from shardwright.rules.opsets.form import Blocked
from shardwright.rules.stablehlo.from_onnx.emitter import (
    BOOL,
    INT64,
    Hlo,
    Type,
    rank,
    resized,
    shape,
    type_of,
)
from shardwright.rules.stablehlo.from_onnx.registry import is_static, raises


@raises("If")
def branch(node: ir.Node, h: Hlo, condition: ir.Value) -> Sequence[ir.Value]:
    """`if`, where both branches give the same shapes; or the branch that the sizes decide."""
    if not all(map(is_static, node.outputs)):
        raise Blocked("its branches give different shapes")
    branches = [node.attributes[name].as_graph() for name in ("then_branch", "else_branch")]
    regions = [graph.clone(allow_outer_scope_values=True) for graph in branches]
    results = list(map(type_of, node.outputs))
    operands = [h.reshape(condition, ())]
    return dialects.build(h.op, "stablehlo.if", operands, results, {"regions": regions})


def _while(
    h: Hlo,
    initial: Sequence[ir.Value],
    goes_on: Callable[..., Sequence[ir.Value]],
    step: Callable[..., Sequence[ir.Value]],
) -> Sequence[ir.Value]:
    types = list(map(type_of, initial))
    regions = [h.region(types, goes_on), h.region(types, step)]
    return dialects.build(h.op, "stablehlo.while", initial, types, {"regions": regions})


def _body(node: ir.Node) -> ir.Graph:
    (body,) = bodies(node)
    if not all(map(is_static, [*body.inputs, *body.outputs])):
        raise Blocked("the sizes in its body are not known before run time")
    return body


def _iteration(h: Hlo, body: ir.Graph, operands: Sequence[ir.Value]) -> list[ir.Value]:
    fitted = [h.reshape(x, shape(formal)) for x, formal in zip(operands, body.inputs, strict=True)]
    return list(filter(None, paste(body, fitted, h.op)))


@raises("Loop")
def loop(
    node: ir.Node, h: Hlo, most: ir.Value | None, first: ir.Value | None = None, *initial: ir.Value
) -> Sequence[ir.Value]:
    """`while`, where the carried values keep their shapes and none is stacked."""
    body = _body(node)
    if any(map(is_used, node.outputs[len(initial) :])):
        raise Blocked("the length of what it stacks is not known before run time")
    limit = h.constant(INT64.max, INT64) if most is None else h.reshape(most, ())

    def goes_on(h: Hlo, index: ir.Value, wanted: ir.Value, *_: ir.Value) -> list[ir.Value]:
        return [h.and_(h.compare(index, "LT", limit), wanted)]

    def step(h: Hlo, index: ir.Value, *state: ir.Value) -> list[ir.Value]:
        wanted, *carried = _iteration(h, body, [index, *state])
        return [h.add(index, 1), h.reshape(wanted, ()), *carried[: len(initial)]]

    start = h.constant(True, BOOL) if first is None else h.reshape(first, ())
    return _while(h, [h.constant(0, INT64), start, *initial], goes_on, step)[2:]


def scan_rows(
    h: Hlo,
    initial: Sequence[ir.Value],
    sequences: Sequence[ir.Value],
    row_types: Sequence[Type],
    step: Callable[..., Sequence[ir.Value]],
) -> Sequence[ir.Value]:
    """The last state, and the stacked rows, of `step(h, *state, *rows) -> (*state, *rows)`.

    Rows are read and stacked along the first axis.
    """
    trips, count = shape(sequences[0])[0], len(initial)
    stacks = [h.full(0, kind, (trips, *sizes)) for kind, sizes in row_types]
    if not trips:
        return [*initial, *stacks]

    def advance(h: Hlo, index: ir.Value, *carried: ir.Value) -> list[ir.Value]:
        def corner(x: ir.Value) -> list[ir.Value]:
            return [index, *[h.constant(0, INT64)] * (rank(x) - 1)]

        def read(x: ir.Value) -> ir.Value:
            sizes = resized(shape(x), 0, 1)
            row = h.emit("dynamic_slice", [x, *corner(x)], sizes, slice_sizes=sizes)
            return h.reshape(row, sizes[1:])

        def write(x: ir.Value, row: ir.Value) -> ir.Value:
            update = h.reshape(row, (1, *shape(row)))
            return h.emit("dynamic_update_slice", [x, update, *corner(x)], shape(x))

        results = step(h, *carried[:count], *map(read, sequences))
        return [h.add(index, 1), *results[:count], *map(write, carried[count:], results[count:])]

    start = [h.constant(0, INT64), *initial, *stacks]
    return _while(h, start, lambda h, index, *_: [h.compare(index, "LT", trips)], advance)[1:]


@raises("Scan")
def scan(node: ir.Node, h: Hlo, *operands: ir.Value) -> list[ir.Value]:
    """`while`, with `dynamic_slice` and `dynamic_update_slice`."""
    body, count = _body(node), len(operands) - setting(node, "num_scan_inputs")

    def walks(side: str, values: Sequence[ir.Value]) -> list[tuple[ir.Value, int, list[int]]]:
        """Each value, its scanned axis, and the axes to reverse once that is the first."""
        axes = setting(node, f"scan_{side}_axes", [0] * len(values))
        backwards = setting(node, f"scan_{side}_directions", [0] * len(values))
        return [(x, d % rank(x), [0] * b) for x, d, b in zip(values, axes, backwards, strict=True)]

    sequences = [
        h.reverse(h.transpose(x, [d, *range(d), *range(d + 1, rank(x))]), flipped)
        for x, d, flipped in walks("input", operands[count:])
    ]
    row_types = list(map(type_of, body.outputs[count:]))
    results = scan_rows(
        h, operands[:count], sequences, row_types, lambda h, *xs: _iteration(h, body, xs)
    )
    stacked = [
        h.transpose(h.reverse(x, flipped), [*range(1, d + 1), 0, *range(d + 1, rank(x))])
        for x, d, flipped in walks("output", results[count:])
    ]
    return [*results[:count], *stacked]
