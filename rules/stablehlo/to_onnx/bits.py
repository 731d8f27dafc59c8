"""Ops on the bits of integers, booleans and floats."""

from __future__ import annotations

import ml_dtypes
import onnx_ir as ir

from shardwright.formats.stablehlo.attributes import option
from shardwright.rules.stablehlo.to_onnx.arrays import arange, rank, reshape
from shardwright.rules.stablehlo.to_onnx.emitter import (
    BF16,
    BOOL,
    F32,
    F64,
    I32,
    I64,
    U16,
    U32,
    U64,
    Emitter,
    dtype_of,
    is_float,
    limits,
    operands,
    uniform,
)
from shardwright.rules.stablehlo.to_onnx.lengths import lengths
from shardwright.rules.stablehlo.to_onnx.registry import elementwise, lowers, refuse, result_type


def _width(dtype: ir.DataType) -> int:
    return 1 if dtype == BOOL else dtype.bitwidth


def _unsigned_type(dtype: ir.DataType) -> ir.DataType:
    return ir.DataType[f"UINT{max(dtype.bitwidth, 8)}"]


def unsigned(op: Emitter, x: ir.Value) -> ir.Value:
    """A value's bits as an unsigned integer of at least one byte."""
    dtype = dtype_of(x)
    if dtype == BF16:  # By way of float32, which is how bfloat16 is run.
        return op.cast(right(op, unsigned(op, op.widened(x)), 16), U16)
    if is_float(x):
        return op.BitCast(x, to=int(_unsigned_type(dtype)))
    bits = op.cast(x, _unsigned_type(dtype))
    return bits if dtype.bitwidth >= 8 else op.BitwiseAnd(bits, (1 << dtype.bitwidth) - 1)


def _from_bits(op: Emitter, bits: ir.Value, dtype: ir.DataType) -> ir.Value:
    if dtype == BF16:
        return op.cast(_from_bits(op, left(op, op.cast(bits, U32), 16), F32), BF16)
    if dtype.is_floating_point():
        return op.BitCast(op.cast(bits, _unsigned_type(dtype)), to=int(dtype))
    return op.cast(op.BitwiseAnd(bits, 1) if dtype == BOOL else bits, dtype)


def left(op: Emitter, x: ir.Value, count: ir.Value | int) -> ir.Value:
    """Shift unsigned integers by less than their width."""
    return op.BitShift(x, count, direction="LEFT")


def right(op: Emitter, x: ir.Value, count: ir.Value | int) -> ir.Value:
    """Shift unsigned integers by less than their width."""
    return op.BitShift(x, count, direction="RIGHT")


def total_order(op: Emitter, x: ir.Value) -> ir.Value:
    """Integers in the order -NaN, -inf, ..., -0, 0, ..., inf, NaN of these floats."""
    dtype = I64 if x.dtype == F64 else I32
    bits = op.BitCast(op.widened(x), to=int(dtype))
    return op.Where(op.Less(bits, 0), op.BitwiseXor(bits, limits(dtype)[1]), bits)


@elementwise("and", "or", "xor", "not")
def logic(node: ir.Node, op: Emitter, *xs: ir.Value) -> ir.Value:
    """And, Or, Xor and Not, or their bitwise forms"""
    prefix = "" if xs[0].dtype == BOOL else "Bitwise"
    return op.node(prefix + node.op_type.removeprefix("broadcast_").title(), xs).outputs[0]


def _shift(op: Emitter, x: ir.Value, count: ir.Value, direction: str) -> ir.Value:
    width, bits, amount = dtype_of(x).bitwidth, unsigned(op, x), unsigned(op, count)
    if (known := uniform(amount)) is not None and known < width:
        return op.BitShift(bits, amount, direction=direction)
    shifted = op.BitShift(bits, op.BitwiseAnd(amount, width - 1), direction=direction)
    return op.Where(op.Less(amount, width), shifted, 0)


@elementwise("shift_left")
def shift_left(node: ir.Node, op: Emitter, x: ir.Value, count: ir.Value) -> ir.Value:
    """BitShift; 0 for a count that is negative or past the width"""
    return _shift(op, x, count, "LEFT")


@elementwise("shift_right_logical")
def shift_right(node: ir.Node, op: Emitter, x: ir.Value, count: ir.Value) -> ir.Value:
    """BitShift; 0 for a count that is negative or past the width"""
    return _shift(op, x, count, "RIGHT")


@elementwise("shift_right_arithmetic")
def shift_right_signed(node: ir.Node, op: Emitter, x: ir.Value, count: ir.Value) -> ir.Value:
    """BitShift, filling with the top bit"""
    dtype = dtype_of(x)
    fill = op.cast(op.Neg(right(op, unsigned(op, x), dtype.bitwidth - 1)), dtype)
    return op.BitwiseXor(op.cast(_shift(op, op.BitwiseXor(x, fill), count, "RIGHT"), dtype), fill)


def _count_ones(op: Emitter, bits: ir.Value) -> ir.Value:
    """Add neighbouring fields of 1, 2, 4, ... bits."""
    width = dtype_of(bits).bitwidth
    for field in (1 << level for level in range(width.bit_length() - 1)):
        mask = ((1 << width) - 1) // ((1 << field) + 1)
        bits = op.Add(op.BitwiseAnd(bits, mask), op.BitwiseAnd(right(op, bits, field), mask))
    return bits


@elementwise("popcnt")
def population_count(node: ir.Node, op: Emitter, x: ir.Value) -> ir.Value:
    """Shifts, masks and sums"""
    return _count_ones(op, unsigned(op, x))


@elementwise("count_leading_zeros")
def leading_zeros(node: ir.Node, op: Emitter, x: ir.Value) -> ir.Value:
    """Shifts, masks and sums"""
    bits, width = unsigned(op, x), dtype_of(x).bitwidth
    for level in range(width.bit_length() - 1):
        bits = op.BitwiseOr(bits, right(op, bits, 1 << level))
    return op.Sub(width, _count_ones(op, bits))


@elementwise("chlo.mulhi")
def high_product(node: ir.Node, op: Emitter, x: ir.Value, y: ir.Value) -> ir.Value:
    """Mul in 64 bits, or by halves"""
    dtype = dtype_of(x)
    if dtype.bitwidth < 64:
        return right(op, op.Mul(op.cast(x, U64), op.cast(y, U64)), dtype.bitwidth)
    a, b, mask = unsigned(op, x), unsigned(op, y), (1 << 32) - 1
    (a0, a1), (b0, b1) = ((op.BitwiseAnd(v, mask), right(op, v, 32)) for v in (a, b))
    middle = op.Add(op.Mul(a1, b0), right(op, op.Mul(a0, b0), 32))
    carry = op.Add(op.Mul(a0, b1), op.BitwiseAnd(middle, mask))
    high = op.Add(op.Mul(a1, b1), op.Add(right(op, middle, 32), right(op, carry, 32)))
    if dtype.is_signed():
        high = op.Sub(high, op.Add(op.Mul(right(op, a, 63), b), op.Mul(right(op, b, 63), a)))
    return high


def _keeps_shape(node: ir.Node) -> bool:
    return rank(node.outputs[0]) == rank(operands(node)[0])


@lowers("bitcast_convert", is_elementwise=_keeps_shape)
def bitcast(node: ir.Node, op: Emitter, x: ir.Value) -> ir.Value:
    """BitCast, with shifts between widths"""
    old, new = dtype_of(x), result_type(node)
    if any(dtype.is_floating_point() and dtype.bitwidth < 8 for dtype in (old, new)):
        refuse(node, "reads or makes the bits of floats that are less than a byte. Use convert.")
    if old == new:
        return x
    bits = unsigned(op, x)
    if _width(old) == _width(new):
        return _from_bits(op, bits, new)
    narrow, wide = sorted((old, new), key=_width)
    word = _unsigned_type(wide)
    offsets = op.Mul(arange(op, _width(wide) // _width(narrow), word), _width(narrow))
    if old == wide:
        return _from_bits(op, right(op, reshape(op, bits, [*lengths(op, x), 1]), offsets), new)
    # The parts share no bits, so their sum is their union. MatMul sums int64 exactly.
    parts = left(op, op.cast(bits, word), offsets)
    ones = op.constant([1] * (_width(wide) // _width(narrow)), dtype=word)
    return _from_bits(op, op.MatMul(parts, ones), new)


@elementwise("reduce_precision")
def reduce_precision(node: ir.Node, op: Emitter, x: ir.Value) -> ir.Value:
    """Rounding to even on the bits, then overflow to infinity and underflow to 0"""
    exponent, mantissa = option(node, "exponent_bits"), option(node, "mantissa_bits")
    x = op.cast(x, F32) if dtype_of(x).bitwidth < 16 else x
    info = ml_dtypes.finfo(dtype_of(x).numpy())
    bits = unsigned(op, x)
    if (dropped := info.nmant - mantissa) > 0:
        is_odd = op.BitwiseAnd(right(op, bits, dropped), 1)
        bits = op.Add(bits, op.Add(is_odd, (1 << dropped - 1) - 1))
        bits = left(op, right(op, bits, dropped), dropped)
    if exponent < info.nexp:
        bias, reach = (1 << info.nexp - 1) - 1, (1 << exponent - 1) - 1
        infinity = (1 << info.nexp) - 1 << info.nmant
        field, sign = op.BitwiseAnd(bits, infinity), op.BitwiseAnd(bits, 1 << info.bits - 1)
        overflows = op.Greater(field, bias + reach << info.nmant)
        bits = op.Where(overflows, op.BitwiseOr(sign, infinity), bits)
        bits = op.Where(op.LessOrEqual(field, bias - reach << info.nmant), sign, bits)
    return op.Where(op.IsNaN(x), x, _from_bits(op, bits, dtype_of(x)))
