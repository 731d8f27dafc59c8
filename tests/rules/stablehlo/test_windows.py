"""Products, convolutions, padding, reductions and sorts of random and of common forms."""

import os

import ml_dtypes
import numpy as np
import pytest

from tests.rules.stablehlo.lowered import integers, jax, matches_jax, matches_xla, normal

lax, jnp = jax.lax, jax.numpy
SEEDS = range(int(os.environ.get("SHARDWRIGHT_SEEDS", 6)))


def drawn(rng, shape, dtype):
    return (
        (rng.normal(size=shape) * 4)
        .astype(int if np.dtype(dtype).kind != "f" else float)
        .astype(dtype)
    )


def some(rng, low, high, count, plain):
    """Random settings, which are often all the plain one."""
    return (
        rng.integers(low, high, count) if rng.random() < 0.5 else np.full(count, plain)
    ).tolist()


@pytest.mark.parametrize("seed", SEEDS)
def test_random_products(seed):
    rng = np.random.default_rng(seed)
    batch, inner, rows, columns = (
        rng.integers(1, 4, rng.integers(0, 3)).tolist() for _ in range(4)
    )
    dtype, operands, axes = rng.choice(["f4", "f8", "i1", "u8", "?"]), [], []
    for free in (rows, columns):
        sizes = batch + inner + free
        order = rng.permutation(len(sizes)).tolist()
        operands.append(drawn(rng, [sizes[i] for i in order], dtype))
        axes.append([order.index(i) for i in range(len(batch + inner))])
    numbers = [a[len(batch) :] for a in axes], [a[: len(batch)] for a in axes]
    matches_jax(lambda x, y: lax.dot_general(x, y, numbers), *operands)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_convolutions(seed):
    rng = np.random.default_rng(seed)
    count, dtype = rng.integers(1, 4), rng.choice(["f4", "f4", "f8", "i4"])
    groups, batch_groups = [(1, 1), (1, 1), (2, 1), (1, 2)][rng.integers(4)]
    shapes = [2, 2 * groups, *rng.integers(6, 8, count)], [4, 2, *rng.integers(1, 3, count)]
    specs = [tuple(rng.permutation(count + 2).tolist()) for _ in range(3)]
    x, w = (
        drawn(rng, s, dtype).transpose(np.argsort(p)) for s, p in zip(shapes, specs, strict=False)
    )
    strides, spread, dilations = (some(rng, 1, 4, count, 1) for _ in range(3))
    padding = some(rng, -1, 4, (count, 2), 1)
    settings = strides, padding, spread, dilations, lax.ConvDimensionNumbers(*specs)
    matches_jax(lambda x, w: lax.conv_general_dilated(x, w, *settings, groups, batch_groups), x, w)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_windows(seed):
    rng = np.random.default_rng(seed)
    count, dtype = rng.integers(1, 5), np.dtype(rng.choice(["f4", "f4", "f8", "i1", "u8"]))
    x = drawn(rng, rng.integers(3, 7, count), dtype)
    least, most = (
        (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    )
    if dtype.kind == "f":
        x[x > 7], x[x < -1] = np.nan, -np.inf
    sizes = rng.integers(1, 4, count).tolist()
    strides, spread, dilations = (some(rng, 1, 3, count, 1) for _ in range(3))
    settings = sizes, strides, some(rng, 0, 3, (count, 2), 0), spread, dilations

    def function(x):
        pairs = (least, lax.max), (most, lax.min), (0, lax.add)
        return [lax.reduce_window(x, dtype.type(init), f, *settings) for init, f in pairs]

    matches_jax(function, x)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_padding(seed):
    rng = np.random.default_rng(seed)
    config = [(*rng.integers(-1, 3, 2).tolist(), int(rng.integers(3))) for _ in range(2)]
    config[0] = (config[0][0], max(config[0][1], 0), config[0][2])
    x, more = normal(3, 4), [[normal(1, 4)]]
    matches_jax(lambda x: lax.pad(x, np.float32(7), config), x, shapes=["b, _"], more=more, units=0)


def pool(x, combiner=lax.max, init=-np.inf):
    return lax.reduce_window(x, np.float32(init), combiner, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")


def test_pools_are_native_and_keep_nan():
    x = normal(2, 7, 6, 16)
    x[0, 2, 3, :5], x[1, :4], x[1, 0, 0, 0] = np.nan, -np.inf, np.finfo(np.float32).min
    functions = pool, lambda x: pool(jax.nn.relu(x))
    for function in functions:
        ops = matches_jax(function, x, shapes=["b, _, _, _"], units=0)
        assert ops["MaxPool"] == 1 and not ops["Gather"]
    ops = matches_jax(lambda x: pool(x, lax.add, 0) / 9, normal(2, 7, 6, 3))
    assert set(ops) == {"Transpose", "AveragePool"}


def test_what_follows_a_convolution_is_in_a_form_that_folds_into_it():
    w, mean, deviation = normal(3, 3, 2, 4), normal(4), 1 + normal(4, seed=1) ** 2

    def function(x):
        y = lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))
        return jax.nn.relu(pool((y - mean) / jnp.sqrt(deviation)))

    assert {"Sub", "Div"}.isdisjoint(matches_jax(function, normal(2, 6, 6, 2)))


def test_other_operands_of_an_image_keep_their_axes():
    def function(x, w, row):
        y = lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))
        gated = y * y.mean((1, 2), keepdims=True)
        return row - y + x, y / row[:, None], gated + y.transpose(0, 2, 1, 3), jnp.tanh(y) * y

    matches_jax(function, normal(3, 3, 3, 3), normal(3, 3, 3, 3, seed=1), normal(3))


def test_symbolic_image_sizes_and_gradients():
    def function(x, w):
        def loss(x, w):
            numbers = "NHWC", "HWIO", "NHWC"
            y = lax.conv_general_dilated(x, w, (2, 2), "SAME", dimension_numbers=numbers)
            return (pool(y) ** 2).sum()

        return jax.value_and_grad(loss, (0, 1))(x, w)

    w, more = normal(3, 3, 2, 4), [(normal(1, 12, 4, 2), normal(3, 3, 2, 4))]
    matches_jax(function, normal(2, 8, 8, 2), w, shapes=["b, 4*h, 4*w, _", None], more=more)


@pytest.mark.parametrize("shape", [None, "n, _"])
@pytest.mark.parametrize("dtype", [np.float32, np.int32, np.uint64])
def test_long_reductions(dtype, shape):
    x = (
        normal(45, 3)
        if dtype == np.float32
        else integers(0, np.iinfo(dtype).max, 45, 3, dtype=dtype)
    )
    if dtype == np.float32:
        x[[20, 30], 1] = np.nan

    def function(x):
        whole = [f(x, 0) for f in (jnp.max, jnp.min, jnp.argmax, jnp.argmin, jnp.any)]
        wrapping = [f(x, 0, dtype) for f in (jnp.sum, jnp.prod)]
        scans = lax.cumsum, lax.cummax, lax.cumprod
        running = [f(x, 0, reverse) for f in scans for reverse in (False, True)]
        return whole, wrapping, running, jnp.bitwise_xor.reduce(x > 0, 0)

    ops = matches_jax(function, x, shapes=shape and [shape], more=[[x[:1]]] if shape else [])
    assert ops["ArgMax"] and ops["CumSum"] == 2
    assert shape or not ops["Loop"]


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float64, np.uint64, np.int16, bool])
def test_sorts_are_stable(dtype):
    with np.errstate(all="ignore"):
        x = np.array([[2, -0.0, np.nan, 0, -1, 2, -np.inf, np.nan]] * 2).astype(dtype)
    y = integers(0, 3, 2, 8)

    def function(x, y):
        return jnp.argsort(x), jnp.argsort(x, descending=True), lax.sort((y, x, y), 1, num_keys=2)

    ops = matches_jax(
        function, x, y, shapes=["b, n", "b, n"], more=[(x[:1, :1], y[:1, :1])], units=0
    )
    assert ops["TopK"] == 4


def test_top_k():
    x = integers(0, 5, 3, 9, dtype=np.uint32)
    matches_jax(lambda x: (lax.top_k(x, 4), lax.top_k(x.astype("f4"), 2)), x, shapes=["b, _"])
    matches_jax(lambda x: lax.top_k(x.T, x.shape[0]), x, shapes=["b, _"])


def test_an_unusual_comparator():
    body = """%0 = "stablehlo.sort"(%a) <{dimension = 0, is_stable = true}> ({
      ^bb0(%x: tensor<i32>, %y: tensor<i32>):
        %r = stablehlo.remainder %x, %c : tensor<i32>
        %s = stablehlo.remainder %y, %c : tensor<i32>
        %not = stablehlo.compare GE, %r, %s : (tensor<i32>, tensor<i32>) -> tensor<i1>
        %less = stablehlo.not %not : tensor<i1>
        stablehlo.return %less : tensor<i1>
    }) : (tensor<9x2xi32>) -> tensor<9x2xi32>"""
    body = "%c = stablehlo.constant dense<4> : tensor<i32>\n" + body
    matches_xla([integers(0, 50, 9, 2)], ["9x2xi32"], body)


def test_batch_norms():
    x, v = "tensor<4x3x2xf32>", "tensor<3xf32>"
    given = "{epsilon = 0.01 : f32, feature_index = 1}"
    body = f"""
    %0, %1, %2 = "stablehlo.batch_norm_training"(%a, %b, %b) {given}
        : ({x}, {v}, {v}) -> ({x}, {v}, {v})
    %3 = "stablehlo.batch_norm_inference"(%c, %b, %b, %1, %2) {given}
        : ({x}, {v}, {v}, {v}, {v}) -> {x}
    %4, %5, %6 = "stablehlo.batch_norm_grad"(%a, %b, %1, %2, %c) {given}
        : ({x}, {v}, {v}, {v}, {x}) -> ({x}, {v}, {v})"""
    results = [kind[7:-1] for kind in (x, v, v, x, x, v, v)]
    matches_xla([normal(4, 3, 2), normal(3), normal(4, 3, 2, seed=1)], results, body)


def test_ops_that_jax_does_not_emit():
    x, i = "tensor<3x3xf32>", "tensor<3x2xi32>"
    body = f"""
    %0 = stablehlo.dot %a, %a : ({x}, {x}) -> {x}
    %1 = stablehlo.broadcast %a, sizes = [2] : ({x}) -> tensor<2x3x3xf32>
    %2 = stablehlo.einsum %a, %a, config = "ab,cb->ac" : ({x}, {x}) -> {x}
    %3 = "stablehlo.torch_index_select"(%a, %b) {{dim = 1, batch_dims = 1}}
        : ({x}, {i}) -> tensor<3x2xf32>
    %4 = "stablehlo.map"(%a, %0) ({{
      ^bb0(%p: tensor<f32>, %q: tensor<f32>):
        %r = stablehlo.logistic %p : tensor<f32>
        %s = stablehlo.subtract %r, %q : tensor<f32>
        stablehlo.return %s : tensor<f32>
    }}) {{dimensions = array<i64: 0, 1>}} : ({x}, {x}) -> {x}
    %image = stablehlo.reshape %a : ({x}) -> tensor<1x3x3xf32>
    %5 = stablehlo.convolution(%image, %image) dim_numbers = [b, f, 0]x[o, i, 0]->[b, f, 0],
        window = {{pad = [[1, 1]], reverse = [true]}}
        {{batch_group_count = 1, feature_group_count = 1}}
        : (tensor<1x3x3xf32>, tensor<1x3x3xf32>) -> tensor<1x1x3xf32>"""
    results = ["3x3xf32", "2x3x3xf32", "3x3xf32", "3x2xf32", "3x3xf32", "1x1x3xf32"]
    matches_xla([normal(3, 3), integers(0, 3, 3, 2)], results, body)


def test_triangular_solves_and_cholesky():
    a = normal(2, 4, 4) + 4 * np.eye(4, dtype=np.float32)
    kind, results, body = "tensor<2x4x4xf32>", [], ""
    for n in range(16):
        left, lower, unit = (str(bool(n >> bit & 1)).lower() for bit in range(3))
        turned = "TRANSPOSE" if n >> 3 else "NO_TRANSPOSE"
        body += f"""%{n} = "stablehlo.triangular_solve"(%a, %b) {{left_side = {left},
            lower = {lower}, unit_diagonal = {unit}, transpose_a = #stablehlo<transpose {turned}>}}
            : ({kind}, {kind}) -> {kind}\n"""
        results.append("2x4x4xf32")
    body += f"%16 = stablehlo.cholesky %c, lower = true : {kind}\n"
    body += f"%17 = stablehlo.cholesky %c, lower = false : {kind}"
    matches_xla([a, normal(2, 4, 4, seed=1), a @ a.mT], [*results, *results[:2]], body)


def test_empty_tensors():
    def function(x, y):
        joined = jnp.concatenate([x, y], 1)
        return x.sum(1), x.max(1, initial=-3), x @ x.T, joined, jnp.pad(x, 1), x.T * 2, y[:, :0]

    matches_jax(function, normal(2, 0), normal(2, 3))
