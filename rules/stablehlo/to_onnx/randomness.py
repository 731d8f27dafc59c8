"""Random numbers. The bit generators give the same bits as XLA's."""

from __future__ import annotations

import math
from collections.abc import Sequence

import onnx_ir as ir

from shardwright.formats.stablehlo.attributes import option
from shardwright.graph.values import ranked
from shardwright.rules.stablehlo.to_onnx.arrays import arange, cut, expand, reshape
from shardwright.rules.stablehlo.to_onnx.bits import left, right
from shardwright.rules.stablehlo.to_onnx.emitter import BOOL, F64, U32, U64, Emitter, dtype_of
from shardwright.rules.stablehlo.to_onnx.layout import result_shape
from shardwright.rules.stablehlo.to_onnx.registry import lowers, refuse, result_type

# From Salmon and others, "Parallel random numbers: as easy as 1, 2, 3".
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


@lowers("rng")
def rng(node: ir.Node, op: Emitter, a: ir.Value, b: ir.Value, shape: ir.Value) -> ir.Value:
    """RandomUniformLike or RandomNormalLike"""
    dtype = result_type(node)
    like = expand(op, op.constant(0, dtype=F64), result_shape(node, op, shape))
    a, b = op.cast(a, F64), op.cast(b, F64)
    if option(node, "rng_distribution") == "NORMAL":
        return op.cast(op.Add(op.Mul(op.RandomNormalLike(like), b), a), dtype)
    drawn = op.Add(op.Mul(op.RandomUniformLike(like), op.Sub(b, a)), a)
    return op.cast(op.Floor(drawn) if dtype.is_integer() or dtype == BOOL else drawn, dtype)


def _halves(op: Emitter, word: ir.Value) -> list[ir.Value]:
    return [op.cast(word, U32), op.cast(right(op, word, 32), U32)]


def _joined(op: Emitter, low: ir.Value, high: ir.Value) -> ir.Value:
    return op.BitwiseOr(op.cast(low, U64), left(op, op.cast(high, U64), 32))


def _threefry(op: Emitter, key: ir.Value, counters: ir.Value) -> list[ir.Value]:
    keys = _halves(op, key)
    keys.append(op.BitwiseXor(op.BitwiseXor(*keys), _PARITY))
    x, y = (op.Add(half, k) for half, k in zip(_halves(op, counters), keys, strict=False))
    for group in range(1, 6):
        for distance in _ROTATIONS[(group - 1) % 2]:
            x = op.Add(x, y)
            y = op.BitwiseXor(x, op.BitwiseOr(left(op, y, distance), right(op, y, 32 - distance)))
        x, y = op.Add(x, keys[group % 3]), op.Add(y, op.Add(keys[(group + 1) % 3], group))
    return [x, y]


def _threefry_bits(
    op: Emitter, state: Sequence[ir.Value], shape: Sequence[int], is_wide: bool
) -> tuple[list[ir.Value], ir.Value]:
    key, counter, *rest = state
    half = list(shape) or [1]
    # Two words fill neighbours along the first even axis or, failing that, the longest.
    axis = next((a for a, size in enumerate(half) if size % 2 == 0), half.index(max(half)))
    length = half[axis]
    half[axis] = length if is_wide else (length + 1) // 2
    words = _threefry(op, key, op.Add(arange(op, math.prod(half), U64), counter))
    state = [key, op.Add(counter, math.prod(half)), *rest]
    if is_wide:
        return state, _joined(op, *words)
    before, after = half[:axis], half[axis + 1 :]
    columns = [reshape(op, word, [*before, half[axis], 1, *after]) for word in words]
    pairs = reshape(op, op.Concat(*columns, axis=axis + 1), [*before, 2 * half[axis], *after])
    return state, cut(op, pairs, {axis: (0, length, 1)})


def _advanced(op: Emitter, low: ir.Value, high: ir.Value, steps: ir.Value) -> list[ir.Value]:
    """A sum in 128 bits."""
    total = op.Add(low, steps)
    return [total, op.Add(high, op.cast(op.Less(total, low), U64))]


def _philox_bits(
    op: Emitter, state: Sequence[ir.Value], shape: Sequence[int], is_wide: bool
) -> tuple[list[ir.Value], ir.Value]:
    key, low, high = [*state, state[0]][:3]
    count = math.prod(shape)
    blocks = -(-count // (2 if is_wide else 4))
    keys = _halves(op, key)
    x = [half for w in _advanced(op, low, high, arange(op, blocks, U64)) for half in _halves(op, w)]
    for _ in range(10):
        pairs = zip(x[::2], _MULTIPLIERS, strict=True)
        (low0, high0), (low1, high1) = (_halves(op, op.Mul(op.cast(v, U64), m)) for v, m in pairs)
        first = op.BitwiseXor(op.BitwiseXor(high1, x[1]), keys[0])
        x = [first, low1, op.BitwiseXor(op.BitwiseXor(high0, x[3]), keys[1]), low0]
        keys = [op.Add(k, step) for k, step in zip(keys, _KEY_STEPS, strict=True)]
    words = [_joined(op, *x[:2]), _joined(op, *x[2:])] if is_wide else x
    rows = op.Concat(*(reshape(op, word, [blocks, 1]) for word in words), axis=1)
    bits = cut(op, reshape(op, rows, [blocks * len(words)]), {0: (0, count, 1)})
    after = _advanced(op, low, high, op.constant(blocks, dtype=U64))
    return [key, *after][: len(state)], bits


@lowers("rng_bit_generator")
def bit_generator(node: ir.Node, op: Emitter, state: ir.Value) -> list[ir.Value]:
    """Threefry, or Philox (also the default), in integer ops, for static shapes"""
    sizes, dtype = ranked(node.outputs[1]), dtype_of(node.outputs[1])
    shape = [size for size in sizes if isinstance(size, int)]
    if len(shape) != len(sizes) or not dtype.is_integer():
        refuse(node, "must give integers of a static shape. Use JAX's default generator.")
    if state.dtype != U64 or ranked(state) not in ((2,), (3,)):
        refuse(node, "must have a state of two or three uint64. Use JAX's default generator.")
    words = [cut(op, state, {0: (i, i + 1, 1)}) for i in range(2 if ranked(state) == (2,) else 3)]
    generate = _threefry_bits if option(node, "rng_algorithm") == "THREE_FRY" else _philox_bits
    words, bits = generate(op, words, shape, dtype.bitwidth == 64)
    return [op.Concat(*words, axis=0), op.cast(reshape(op, bits, shape), dtype)]
