"""CHLO. What ONNX lacks is first written in StableHLO, by StableHLO's own pass."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import onnx_ir as ir

from shardwright.formats.stablehlo import dialects
from shardwright.formats.stablehlo.attributes import option
from shardwright.formats.stablehlo.bindings import context, run_passes
from shardwright.formats.stablehlo.reader import read_module
from shardwright.formats.stablehlo.writer import write_module
from shardwright.graph.nodes import reads
from shardwright.rules.stablehlo.to_onnx.arrays import arrange, expand, rank
from shardwright.rules.stablehlo.to_onnx.emitter import F64, Emitter, dtype_of
from shardwright.rules.stablehlo.to_onnx.lengths import lengths
from shardwright.rules.stablehlo.to_onnx.registry import (
    LOWERINGS,
    apply,
    elementwise,
    evaluate,
    lowered,
    lowers,
    refuse,
    result_type,
)

_NATIVE = ("acosh", "asinh", "atanh", "erf")
_DECOMPOSED = (
    *("acos", "asin", "atan", "_asin_acos_kernel", "bessel_i1e", "digamma", "erf_inv", "erfc"),
    *("cosh", "sinh", "lgamma", "next_after", "polygamma", "zeta"),
)
_BROADCASTING = (
    *("add", "and", "atan2", "compare", "divide", "maximum", "minimum", "multiply", "next_after"),
    *("or", "polygamma", "power", "remainder", "select", "shift_left", "shift_right_arithmetic"),
    *("shift_right_logical", "subtract", "xor", "zeta"),
)


def _decomposed(function: ir.Graph) -> ir.Graph:
    """A function of one CHLO op, in StableHLO."""
    model = ir.Model(function, ir_version=dialects.IR_VERSION)
    problem = (
        f"cannot convert to ONNX: {dialects.full_name(function[0])} has no form in StableHLO here"
    )
    with context(problem):
        module = write_module(model)
        run_passes(module, "func.func(chlo-legalize-to-stablehlo)")
        return read_module(module, problem).graph


@cache
def scalar_function(name: str, dtype: ir.DataType, arity: int) -> ir.Graph:
    """An elementwise op of CHLO as a region on scalars."""
    result, *inputs = (
        ir.Value(name=f"x{i}", type=ir.TensorType(dtype), shape=ir.Shape([]))
        for i in range(arity + 1)
    )
    node = ir.Node(dialects.CHLO, name, inputs, outputs=[result])
    return _decomposed(ir.Graph(inputs, [result], nodes=[node]))


def _broadcast_together(op: Emitter, xs: Sequence[ir.Value]) -> list[ir.Value]:
    if len(xs) == 1:
        return list(xs)
    zeros = op.constant(False)
    for x in xs:
        zeros = op.Or(zeros, op.Expand(op.constant(False), op.Shape(x)))
    return [expand(op, x, lengths(op, zeros)) for x in xs]


def _special(name: str) -> None:
    is_native = name in _NATIVE
    doc = f"{name.title()}; in float64, StableHLO's expansion" if is_native else None

    @elementwise(f"chlo.{name}", doc=doc)
    def lowering(node: ir.Node, op: Emitter, *xs: ir.Value) -> ir.Value:
        """StableHLO's expansion"""
        if is_native and xs[0].dtype != F64:
            return op.node(name.title(), [op.widened(xs[0])]).outputs[0]
        function = scalar_function(name, dtype_of(xs[0]), len(xs))
        return apply(op, function, _broadcast_together(op, xs))[0]


for _name in (*_NATIVE, *_DECOMPOSED):
    _special(_name)


@lowers(*(f"chlo.broadcast_{name}" for name in _BROADCASTING))
def broadcasting(node: ir.Node, op: Emitter, *xs: ir.Value) -> ir.Value:
    """As the op that does not broadcast"""
    full = rank(node.outputs[0])
    if axes := option(node, "broadcast_dimensions"):
        xs = tuple(arrange(op, x, axes, range(full)) if rank(x) < full else x for x in xs)
    name = node.op_type.removeprefix("broadcast_")
    lowering = LOWERINGS.get(f"stablehlo.{name}") or LOWERINGS[f"chlo.{name}"]
    result = op.cast(lowering.function(node, op, *xs), result_type(node))
    return _broadcast_together(op, [result, *xs])[0]


@elementwise("chlo.constant_like")
def constant_like(node: ir.Node, op: Emitter, x: ir.Value) -> ir.Value:
    """Expand"""
    return op.constant(option(node, "value"), dtype=result_type(node))


@lowers("chlo.ragged_dot", "chlo.scan")
def expansion(node: ir.Node, op: Emitter, *xs: ir.Value) -> list[ir.Value]:
    """StableHLO's expansion, where it has one"""
    read = list(dict.fromkeys(reads(node)))
    function = _decomposed(ir.GraphView(read, node.outputs, nodes=[node]).clone())
    if any(inner.op_identifier() == node.op_identifier() for inner in function.all_nodes()):
        refuse(node, "has no form in StableHLO for these operands. Export it for the CPU.")
    return evaluate(op, function, [lowered(op, value) for value in read])
