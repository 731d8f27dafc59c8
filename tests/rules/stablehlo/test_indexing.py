"""Gather and scatter of random forms, with indices that repeat and that are out of range."""

import itertools
import os

import numpy as np
import pytest

from tests.rules.stablehlo.lowered import check, integers, jax, matches_jax, matches_xla, normal

lax, jnp = jax.lax, jax.numpy
SEEDS = range(int(os.environ.get("SHARDWRIGHT_SEEDS", 8)))


def random_access(rng):
    """An operand, indices, the windows' widths and dimension numbers in `lax`'s order."""
    shape = rng.integers(1, 5, rng.integers(1, 5)).tolist()
    roles = rng.choice(["batching", "collapsed", "window"], len(shape), p=[0.25, 0.35, 0.4])
    batching, collapsed, windows = (
        np.flatnonzero(roles == role).tolist() for role in ("batching", "collapsed", "window")
    )
    batching = sorted(batching)
    indexed = [axis for axis in rng.permutation(collapsed + windows).tolist() if rng.random() < 0.7]
    widths = [int(rng.integers(1, n + 1)) if a in windows else 1 for a, n in enumerate(shape)]
    widths = [shape[a] if a in windows and rng.random() < 0.4 else w for a, w in enumerate(widths)]
    sizes = [shape[axis] for axis in batching] + rng.integers(1, 4, rng.integers(0, 3)).tolist()
    order = rng.permutation(len(sizes)).tolist()
    dtype = rng.choice(["i4", "i8", "u1", "u8", "i2"])
    indices = rng.integers(-1, 5, [sizes[i] for i in order] + [len(indexed)]).astype(dtype)
    offsets = sorted(rng.permutation(len(sizes) + len(windows))[: len(windows)].tolist())
    numbers = offsets, collapsed, indexed, batching, [order.index(i) for i in range(len(batching))]
    return normal(*shape), indices, widths, [tuple(map(int, part)) for part in numbers]


@pytest.mark.parametrize("seed", SEEDS)
def test_random_gathers(seed):
    x, indices, widths, numbers = random_access(np.random.default_rng(seed))
    numbers = lax.GatherDimensionNumbers(*numbers)
    matches_jax(lambda x, i: lax.gather(x, i, numbers, widths), x, indices, units=0)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_scatters(seed):
    rng = np.random.default_rng([1, seed])
    drawn = (random_access(rng) for _ in itertools.count())
    x, indices, widths, numbers = next(access for access in drawn if access[1].size)
    shape = jax.eval_shape(
        lambda: lax.gather(x, indices, lax.GatherDimensionNumbers(*numbers), widths)
    ).shape
    numbers, updates = lax.ScatterDimensionNumbers(*numbers), normal(*shape, seed=1)
    updates[updates > 1.5] = np.nan

    def function(x, i, u):
        combiners = lax.scatter, lax.scatter_add, lax.scatter_max, lax.scatter_sub
        return [scatter(x, i, u, numbers) for scatter in combiners]

    matches_jax(function, x, indices, updates)


@pytest.mark.parametrize(
    ("function", "wanted"),
    [
        (lambda x, i: x[:, i], "Gather"),
        (lambda x, i: jnp.take(x, i[0], axis=2), "Gather"),
        (jax.vmap(lambda x, i: x[i]), "GatherND"),
        (jax.vmap(lambda x, i: x[i, i]), "GatherND"),
        (lambda x, i: jnp.take_along_axis(x[..., 0], i, 1), "GatherElements"),
        (jax.vmap(lambda x, i: lax.dynamic_slice(x, (i[0], i[1]), (2, 3))), "GatherND"),
        (jax.vmap(lambda x, i: x.at[i].add(1.0)), "ScatterElements"),
        (jax.vmap(lambda x, i: x.at[i].set(x[:3])), "ScatterElements"),
        (jax.vmap(lambda x, i: x.at[i, i].min(-1.0)), "ScatterElements"),
        (
            jax.vmap(lambda x, i: lax.dynamic_update_slice(x, -x[:2], (i[0], i[1]))),
            "ScatterElements",
        ),
        (lambda x, i: lax.dynamic_update_slice(x, -x[:, :2, :3], (i[0, 0],) * 3), "ScatterND"),
        (lambda x, i: lax.dynamic_slice_in_dim(x, i[0, 0], 2, 1), "Gather"),
        (lambda x, i: (x[-1], x[::2, 1:], x[::-1], x[1:].sum(0), jnp.roll(x, 1, 0)), "Slice"),
    ],
)
def test_common_forms_with_a_symbolic_batch(function, wanted):
    x, i = normal(3, 5, 4), integers(-7, 7, 3, 3)
    more = [(x[:1], i[:1]), (normal(6, 5, 4), integers(-7, 7, 6, 3))]
    ops = matches_jax(function, x, i, shapes=["b, _, _", "b, _"], more=more)
    assert ops[wanted] and not ops["Loop"]


def test_a_table_of_symbolic_length():
    def function(x, i):
        return x[i], x.at[i].add(1.0), x.at[i].set(2.0), x.at[i].apply(jnp.sin)

    i = integers(-9, 9, 12)
    matches_jax(function, normal(5, 2), i, shapes=["n, _", "k"], more=[(normal(1, 2), i[:4])])


def test_repeated_rows_never_go_to_the_scatter_that_races():
    x, i = normal(4, 3), integers(0, 4, 50)
    ops = matches_jax(
        lambda x, i: (x.at[i].add(1.0), x.at[i].set(x[i] + i[:, None].astype("f4"))), x, i
    )
    assert not ops["ScatterND"]


def test_two_operands_and_an_index_vector_in_front():
    body = """%0, %1 = "stablehlo.scatter"(%a, %b, %c, %d, %e) <{scatter_dimension_numbers =
        #stablehlo.scatter<inserted_window_dims = [0, 1], scatter_dims_to_operand_dims = [1, 0],
        index_vector_dim = 0>}> ({
      ^bb0(%x: tensor<f32>, %i: tensor<i32>, %y: tensor<f32>, %j: tensor<i32>):
        %more = stablehlo.compare GT, %y, %x : (tensor<f32>, tensor<f32>) -> tensor<i1>
        %m = stablehlo.maximum %x, %y : tensor<f32>
        %k = stablehlo.select %more, %j, %i : tensor<i1>, tensor<i32>
        stablehlo.return %m, %k : tensor<f32>, tensor<i32>
    }) : (tensor<2x3xf32>, tensor<2x3xi32>, tensor<2x9xi32>, tensor<9xf32>, tensor<9xi32>)
      -> (tensor<2x3xf32>, tensor<2x3xi32>)"""
    inputs = (
        normal(2, 3),
        integers(0, 9, 2, 3),
        integers(-1, 3, 2, 9),
        normal(9),
        integers(0, 99, 9),
    )
    matches_xla(inputs, ["2x3xf32", "2x3xi32"], body, units=0)


def test_updates_with_empty_index_vectors_all_land_at_the_start():
    """That is the specification. XLA keeps only the last of them."""
    numbers = lax.ScatterDimensionNumbers((), (0,), ())
    inputs = np.zeros(2, "f4"), np.zeros((3, 0), "i4"), np.array([1, 2, 4], "f4")
    exported = jax.export.export(jax.jit(lambda *xs: lax.scatter_add(*xs, numbers)))(*inputs)
    check(exported, [(inputs, [np.array([7, 0], "f4")])])
