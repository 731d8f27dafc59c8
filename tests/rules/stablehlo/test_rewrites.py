"""The built-in rules, from StableHLO to StableHLO, against JAX and NumPy."""

from collections import Counter

import numpy as np
import pytest

import shardwright as sw
from tests.support import assert_close

jax = pytest.importorskip("jax")
jnp = jax.numpy

RNG = np.random.default_rng(0)
TABLE = RNG.normal(size=(4, 6, 3)).astype("f")
PICKS = RNG.integers(-6, 6, size=4).astype("i")
ROWS = RNG.normal(size=(4, 3)).astype("f")


def rewritten(source, rules, tmp_path, inputs, expected):
    """The rewritten program's text, once XLA has got the expected results from the file."""
    from shardwright.formats.stablehlo.xla import XlaProgram

    if isinstance(source, str):
        (tmp_path / "in.mlir").write_text(source)
        source = tmp_path / "in.mlir"
    sw.save(sw.rewrite(source, rules), tmp_path / "out.mlir")
    model = sw.load(tmp_path / "out.mlir")
    feeds = dict(zip((value.name for value in model.graph.inputs), inputs, strict=True))
    assert_close(list(XlaProgram(model).run(feeds).values()), [np.asarray(expected)])
    return (tmp_path / "out.mlir").read_text()


def traced(function, rules, tmp_path, *inputs, shapes=None):
    exported = jax.export.export(jax.jit(function))(*(shapes or inputs))
    return rewritten(exported, rules, tmp_path, inputs, function(*map(jnp.asarray, inputs)))


WITH_RANGES = {
    "gather": lambda x, i, u: x[jnp.arange(4), i] + u,
    "second": lambda x, i, u: x.transpose(1, 0, 2)[i, jnp.arange(4)] + u,
    "stored": lambda x, i, u: x[np.arange(4), i] + u,
    "grid": lambda x, i, u: x[jnp.arange(4)[:, None], i[:, None], jnp.arange(3)] + u,
    "scatter": lambda x, i, u: x.at[jnp.arange(4), i].add(u),
}


@pytest.mark.parametrize("name", WITH_RANGES)
def test_ranges_become_batching_dims(name, tmp_path):
    text = traced(WITH_RANGES[name], ["infer-batching-dims"], tmp_path, TABLE, PICKS, ROWS)
    assert "indices_batching_dims" in text and "concatenate" not in text


@pytest.mark.parametrize(
    "first", [lambda: jnp.arange(4)[::-1], lambda: jnp.arange(4) + 1, lambda: jnp.arange(4) // 2]
)
def test_other_counts_do_not(first, tmp_path):
    text = traced(lambda x, i: x[first(), i], ["infer-batching-dims"], tmp_path, TABLE, PICKS)
    assert "batching_dims" not in text


MAPPED = {
    "gather": jax.vmap(lambda x, i, u: x[i] + u),
    "scatter": jax.vmap(lambda x, i, u: x.at[i].max(u)),
}


@pytest.mark.parametrize("name", MAPPED)
def test_batching_dims_are_spelled_out_and_found_again(name, tmp_path):
    inputs = TABLE, PICKS, ROWS
    text = traced(MAPPED[name], ["expand-batching-dims"], tmp_path, *inputs)
    assert "batching_dims" not in text and "iota" in text
    both = ["expand-batching-dims", "infer-batching-dims"]
    text = traced(MAPPED[name], both, tmp_path, *inputs)
    assert "batching_dims" in text and "iota" not in text


@pytest.mark.parametrize("name", MAPPED)
def test_a_symbolic_batch_is_spelled_out(name, tmp_path):
    inputs = TABLE, PICKS, ROWS
    shapes = jax.export.symbolic_args_specs(inputs, "b, ...")
    text = traced(MAPPED[name], ["expand-batching-dims"], tmp_path, *inputs, shapes=shapes)
    assert "batching_dims" not in text and "dynamic_iota" in text


def test_narrow_indices_without_a_vector_dim(tmp_path):
    program = """
    func.func @main(%x: tensor<300x2xf32>, %i: tensor<300xi8>) -> tensor<300xf32> {
      %0 = "stablehlo.gather"(%x, %i) {slice_sizes = array<i64: 1, 1>, dimension_numbers =
        #stablehlo.gather<collapsed_slice_dims = [1], operand_batching_dims = [0],
        start_indices_batching_dims = [0], start_index_map = [1], index_vector_dim = 1>}
        : (tensor<300x2xf32>, tensor<300xi8>) -> tensor<300xf32>
      return %0 : tensor<300xf32>
    }"""
    x, i = RNG.normal(size=(300, 2)).astype("f"), RNG.integers(0, 2, 300).astype("b")
    text = rewritten(program, ["expand-batching-dims"], tmp_path, (x, i), x[np.arange(300), i])
    assert "batching_dims" not in text


@pytest.mark.parametrize("n", ["4", "?"])
def test_broadcasts_become_explicit(n, tmp_path):
    full, mask = f"tensor<{n}x3xf32>", f"tensor<{n}x3xi1>"
    program = f"""
    func.func @main(%x: {full}, %row: tensor<3xf32>, %column: tensor<{n}x1xf32>, %s: tensor<f32>)
        -> {full} {{
      %0 = chlo.broadcast_add %x, %row : ({full}, tensor<3xf32>) -> {full}
      %1 = chlo.broadcast_compare %0, %column {{comparison_direction =
        #chlo<comparison_direction GT>}} : ({full}, tensor<{n}x1xf32>) -> {mask}
      %2 = chlo.broadcast_select %1, %0, %s : ({mask}, {full}, tensor<f32>) -> {full}
      %3 = stablehlo.clamp %s, %2, %x : (tensor<f32>, {full}, {full}) -> {full}
      return %3 : {full}
    }}"""
    x, row, column, s = ROWS, TABLE[0, 0], TABLE[:, 1, :1], np.array(-0.5, "f")
    expected = np.minimum(np.maximum(np.where(x + row > column, x + row, s), s), x)
    text = rewritten(program, ["legalize-broadcast"], tmp_path, (x, row, column, s), expected)
    assert "chlo" not in text and "broadcast_in_dim" in text
    (clamp,) = (n for n in sw.load(tmp_path / "out.mlir").graph if n.op_type == "clamp")
    assert [len(value.shape) for value in clamp.inputs] == [2, 2, 2]


@pytest.mark.parametrize("as_arguments", [True, False])
def test_layers_become_one_function(as_arguments, tmp_path):
    weights = [RNG.normal(size=(32, 32)).astype("f") / 6 for _ in range(4)]

    def stack(x, *given):
        for w in given or weights:
            h = jax.nn.relu(x @ w)
            x = x + 0.5 * h / (1 + jnp.sum(h, -1, keepdims=True))
        return x

    inputs = RNG.normal(size=(2, 32)).astype("f"), *(weights if as_arguments else ())
    text = traced(stack, ["outline"], tmp_path, *inputs)
    calls = Counter(node.op_type for node in sw.load(tmp_path / "out.mlir").graph)
    assert calls["Layer"] == 4 and text.count("dot_general %") == 1
    assert sw.validate(tmp_path / "out.mlir").passed
