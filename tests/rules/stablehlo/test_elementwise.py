"""Elementwise ops follow XLA at their edges: zeros, infinities, NaN and the ends of each type."""

import itertools
import math

import ml_dtypes
import numpy as np
import pytest

from tests.rules.stablehlo.lowered import check, jax, matches_jax, matches_xla, normal, program

lax, jnp = jax.lax, jax.numpy
INTEGERS = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64]
FLOATS = [ml_dtypes.bfloat16, np.float16, np.float32, np.float64]
EDGES = [0, -0.0, 0.5, -0.5, 1, -1, 1.5, -2.5, 3, 1e-3, -7.25, 40, 6e4, np.inf, -np.inf, np.nan]


def pairs(values, dtype):
    return np.array(list(itertools.product(values, repeat=2)), dtype).T


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.int64, np.uint64])
def test_integer_ops(dtype):
    info = np.iinfo(dtype)
    values = [0, 1, 2, 3, 7, info.bits - 1, info.bits, 100, info.max - 1, info.max]
    values += [-1, -2, -7, info.min + 1, info.min] if info.min else []
    binary = [lax.add, lax.sub, lax.mul, lax.div, lax.rem, lax.max, lax.min, lax.lt, lax.ne]
    binary += [lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic, lax.mulhi]
    unary = [lax.neg, lax.sign, lax.population_count, lax.clz, lax.bitwise_not, jnp.abs]

    def function(x, y):
        others = [jnp.where(x > y, x, y), lax.clamp(y, x, dtype(7)), x // dtype(3), x % dtype(3)]
        return [f(x, y) for f in binary], [f(x) for f in unary], others

    matches_jax(function, *pairs(values, dtype))


def test_integer_powers_wrap_around():
    x, y = pairs([-3, -1, 0, 1, 2, 3, 39, 70], np.int64)
    wrapped = [
        (pow(int(a), int(b), 2**64) if b >= 0 else int(a) ** -int(b) % 2**64 * (abs(int(a)) == 1))
        for a, b in zip(x, y, strict=True)
    ]
    model = program([x, y], ["64xi64"], "%0 = stablehlo.power %a, %b : tensor<64xi64>")
    check(model, [([x, y], [np.array(wrapped, np.uint64).view(np.int64)])])


@pytest.mark.parametrize("dtype", FLOATS)
def test_exact_float_ops(dtype):
    binary = [lax.add, lax.mul, lax.rem, lax.max, lax.min, lax.le, lax.ne, lax.nextafter]
    unary = [lax.sign, lax.round, jnp.round, lax.floor, lax.is_finite, jnp.isnan, jnp.signbit]
    unary += [jax.nn.relu, lambda x: jnp.clip(x, -1, 2), lambda x: lax.reduce_precision(x, 4, 3)]

    def function(x, y):
        return [f(x, y) for f in binary], [f(x) for f in unary], lax.clamp(y, x, dtype(2))

    matches_jax(function, *pairs(EDGES, dtype), units=0)


REFERENCES = {
    lax.cbrt: np.cbrt,
    lax.log1p: np.log1p,
    lax.expm1: np.expm1,
    lax.rsqrt: lambda x: 1 / np.sqrt(x),
    lax.sin: np.sin,
    lax.cos: np.cos,
    lax.tan: np.tan,
    lax.atan: np.arctan,
    lax.asin: np.arcsin,
    lax.acos: np.arccos,
    lax.asinh: np.arcsinh,
    lax.atanh: np.arctanh,
    lax.erf: np.vectorize(math.erf),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_functions_are_within_a_few_units_of_numpy(dtype):
    x = np.concatenate([EDGES, [1e-20, np.pi, -np.pi / 2, 1e5, 1e9], 3 * normal(200)]).astype(dtype)
    with jax.enable_x64(True), np.errstate(all="ignore"):
        exported = jax.export.export(jax.jit(lambda x: [f(x) for f in REFERENCES]))(x)
        expected = [f(x.astype(np.float64)).astype(dtype) for f in REFERENCES.values()]
    check(exported, [([x], expected)], units=4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_two_argument_functions(dtype):
    matches_jax(lambda x, y: (lax.atan2(x, y), lax.pow(x, y)), *pairs(EDGES, dtype), units=4)


def test_special_functions_with_a_symbolic_size():
    special = [lax.lgamma, lax.digamma, lax.erfc, lax.bessel_i1e, lax.sinh, lax.cosh]

    def function(x):
        return (
            [f(x) for f in special],
            lax.erf_inv(x / 9),
            lax.zeta(x + 1, x),
            lax.polygamma(2.0, x),
        )

    matches_jax(function, np.linspace(0.3, 8, 20), shapes=["n"], more=[[np.array([2.5])]])


@pytest.mark.parametrize("source", [np.float16, np.float32, np.float64, np.int64, np.uint32, bool])
def test_conversions_saturate_and_wrap(source):
    targets = [*INTEGERS, *FLOATS, bool, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
    with np.errstate(all="ignore"):
        x = np.array([*EDGES, 255.9, -129, 2.0**31, 2.0**32, 2.0**63, -1e30]).astype(source)
    matches_jax(lambda x: [x.astype(target) for target in targets], x, units=0)


def test_small_types_are_widened_exactly():
    def function(x, f):
        q, u = x.astype(ml_dtypes.int4), x.astype(ml_dtypes.uint4)
        results = q + q, q * q, u - u[::-1], q.reshape(4, 4).T.ravel(), u > u[::-1]
        return [*(r.astype(np.int8) for r in results), f * f, f[::-1], f > f[::-1]]

    # NumPy is the reference, since XLA lets a sum of 4 bits keep a fifth.
    inputs = np.arange(-8, 8, dtype="i1"), normal(9, dtype=ml_dtypes.float8_e4m3fn)
    check(jax.export.export(jax.jit(function))(*inputs), [(inputs, function(*inputs))], units=0)


def test_bitcasts_between_widths():
    def function(x):
        parts = [lax.bitcast_convert_type(x, t) for t in (np.int8, np.uint16, np.int32)]
        return parts, [lax.bitcast_convert_type(p, np.float32) for p in parts], x.view(np.int64)

    matches_jax(function, normal(3, 4), units=0)


def test_a_total_order_tells_zeros_and_nans_apart():
    x, y = pairs([0, -0.0, 1, -np.inf, np.nan, -np.nan], np.float32)
    kinds = "(tensor<36xf32>, tensor<36xf32>) -> tensor<36xi1>"
    body = "\n".join(
        f"%{i} = stablehlo.compare {direction}, %a, %b, TOTALORDER : {kinds}"
        for i, direction in enumerate(["LT", "EQ", "GE"])
    )
    matches_xla([x, y], ["36xi1"] * 3, body)


def test_chlo_ops_that_broadcast():
    both = "(tensor<2x3xf32>, tensor<2xf32>) -> tensor<2x3x"
    rows = "broadcast_dimensions = array<i64: 0>"
    body = f"""
    %0 = chlo.broadcast_maximum %a, %b {{{rows}}} : {both}f32>
    %1 = chlo.broadcast_compare %a, %b
        {{{rows}, comparison_direction = #chlo<comparison_direction LT>}} : {both}i1>
    %2 = chlo.broadcast_next_after %a, %b {{{rows}}} : {both}f32>
    %3 = chlo.broadcast_xor %1, %c : (tensor<2x3xi1>, tensor<3xi1>) -> tensor<2x3xi1>
    %4 = "chlo.constant_like"(%a) {{value = 2.5 : f32}} : (tensor<2x3xf32>) -> tensor<2x3xf32>
    %5 = chlo.is_neg_inf %a : tensor<2x3xf32> -> tensor<2x3xi1>
    %6 = chlo.broadcast_select %1, %a, %4
        : (tensor<2x3xi1>, tensor<2x3xf32>, tensor<2x3xf32>) -> tensor<2x3xf32>"""
    results = [f"2x3x{kind}" for kind in ("f32", "i1", "f32", "i1", "f32", "i1", "f32")]
    inputs = a, b, c = normal(2, 3), normal(2), np.array([True, False, True])
    less, like = a < b[:, None], np.full_like(a, 2.5)
    expected = [np.maximum(a, b[:, None]), less, np.nextafter(a, b[:, None]), less ^ c, like]
    expected += [np.isneginf(a), np.where(less, a, like)]
    check(program(inputs, results, body), [(inputs, expected)], units=0)
