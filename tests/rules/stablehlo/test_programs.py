"""Whole programs: control flow, random bits, common models, annotations, and what is refused."""

import numpy as np
import onnx
import pytest

import shardwright as sw
from shardwright.api.models import load_as_onnx
from tests.rules.stablehlo.corpus import run_onnx
from tests.rules.stablehlo.lowered import (
    check,
    jax,
    load_text,
    matches_jax,
    matches_xla,
    normal,
    program,
)
from tests.support import shardwright

lax, jnp = jax.lax, jax.numpy


@pytest.mark.parametrize("batch", [2, None])
@pytest.mark.parametrize(
    ("name", "sizes", "wanted", "unwanted"),
    [
        ("transformer", (16, 1, 6, 2), "LayerNormalization Softmax Gelu Gather", "Expand Exp"),
        ("convolutional", (4, 16), "Conv Relu MaxPool ReduceMean", "Expand Gather"),
        ("recurrent", (8, 5), "Loop Sigmoid Gather", "ScatterND ScatterElements Clip Max"),
        ("indexing", (9, 4, 3), "GatherND ScatterElements", "Loop Pad"),
    ],
)
def test_models_lower_to_the_natural_ops(name, sizes, wanted, unwanted, batch):
    from models import jax_twins

    twins = getattr(jax_twins, name)(*sizes)
    inputs = [twins.inputs(size) for size in ([batch] if batch else [1, 3])]
    ops = check(twins.export(batch), [(x, [jax.jit(twins.function)(*x)]) for x in inputs])
    assert set(wanted.split()) <= set(ops)
    assert set(unwanted.split()).isdisjoint(ops)
    if name == "convolutional":  # Of the kernels, and at the two ends.
        assert ops["Transpose"] == ops["Conv"] + 2


def flax_layer_norm(x, g):
    mean = x.mean(-1)
    variance = jnp.maximum(0.0, jnp.square(x).mean(-1) - jnp.square(mean))
    return (x - mean[..., None]) * (lax.rsqrt(variance[..., None] + 1e-6) * g) + g


@pytest.mark.parametrize(
    ("function", "wanted"),
    [
        (flax_layer_norm, {"LayerNormalization"}),
        (lambda x, g: jax.nn.gelu(x, approximate=False), {"Gelu"}),
        (lambda x, g: jax.nn.log_softmax(x, 1), {"LogSoftmax"}),
        (lambda x, g: jax.nn.silu(x), {"Sigmoid", "Mul"}),
    ],
)
def test_spelled_out_functions_become_one_op(function, wanted):
    x = normal(2, 3, 8)
    x[1, 2, 4] = np.nan
    for shapes in (None, ["b, t, _", None]):
        assert set(matches_jax(function, x, normal(8), shapes=shapes)) == wanted


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x - x.mean(-1)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5),
        lambda x: (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1) + 1e-5),
        lambda x: (x - x.mean(1, keepdims=True)) / jnp.sqrt(x.var(1, ddof=1, keepdims=True) + 1e-5),
        lambda x: (e := jnp.exp(x - x.max(0, keepdims=True))) / e.sum(1, keepdims=True),
        lambda x: (e := jnp.exp(x - x.max(1, keepdims=True))) / e.sum(1),
    ],
)
def test_lookalikes_are_left_alone(function):
    assert {"Softmax", "LayerNormalization"}.isdisjoint(matches_jax(function, normal(4, 4)))


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_of_symbolic_length_stacks_its_outputs(reverse):
    def function(xs, h):
        return lax.scan(lambda h, x: (jnp.tanh(h + x), (h, x.sum())), h, xs, reverse=reverse)

    more = [(normal(1, 4), normal(4))]
    ops = matches_jax(function, normal(5, 3), normal(3), shapes=["t, b", "b"], more=more)
    assert ops["Loop"] == 1 and not ops["ScatterND"] + ops["ScatterElements"]


def test_loops_and_branches():
    def function(x, n):
        def halve(state):
            return state[0] / 2, state[1] + 1

        def write(i, rows):
            return rows.at[i].set(rows[i - 1] + i)

        def nested(c, row):
            return lax.fori_loop(
                0, n, lambda i, c: lax.cond(i % 2 == 0, jnp.sin, jnp.cos, c), c + row
            ), c

        return (
            lax.while_loop(lambda state: jnp.abs(state[0]).max() > 0.1 * n + 0.5, halve, (x, 0)),
            lax.fori_loop(1, n, write, x),
            lax.fori_loop(
                0, 4, lambda i, y: lax.dynamic_update_index_in_dim(y, x[i], i // 2, 0), x
            ),
            lax.fori_loop(0, 3, lambda i, pair: pair[::-1], (x, -x)),
            lax.scan(nested, x[0], x),
            lax.switch(n, [lambda: x, lambda: x * 2, lambda: jnp.ones_like(x)]),
        )

    x = normal(4, 3)
    more = [(x[:, :1], np.int32(n)) for n in (-2, 0, 1, 99)]
    matches_jax(function, x, np.int32(3), shapes=["_, b", None], more=more)


def test_a_carried_value_that_grows():
    text = """func.func @main(%x: tensor<?xf32>) -> tensor<?xf32> {
      %0 = stablehlo.while(%y = %x) : tensor<?xf32> cond {
        %n = stablehlo.get_dimension_size %y, dim = 0 : (tensor<?xf32>) -> tensor<i32>
        %most = stablehlo.constant dense<5> : tensor<i32>
        %go = stablehlo.compare LT, %n, %most : (tensor<i32>, tensor<i32>) -> tensor<i1>
        stablehlo.return %go : tensor<i1>
      } do {
        %z = stablehlo.concatenate %y, %y, dim = 0 : (tensor<?xf32>, tensor<?xf32>) -> tensor<?xf32>
        stablehlo.return %z : tensor<?xf32>
      }
      return %0 : tensor<?xf32>
    }"""
    check(load_text(text), [([normal(n)], [np.tile(normal(n), k)]) for n, k in ((2, 4), (6, 1))])


def test_composites_tuples_and_ragged_products(tmp_path):
    from jax._src.lax.lax import composite

    def function(x, w, sizes):
        twice = composite(lambda x, by: x * by, "my.scale")(x, by=2.0)
        return twice, lax.ragged_dot(x, w, sizes), lax.optimization_barrier(x), x

    matches_jax(function, normal(5, 3), normal(2, 3, 4), np.array([2, 3], np.int32))
    kind = "tuple<tensor<2xf32>, tensor<2xf32>>"
    model = load_text(f"""func.func @main(%x: tensor<2xf32>) -> {kind} {{
      %n = stablehlo.negate %x : tensor<2xf32>
      %t = stablehlo.tuple %x, %n : {kind}
      %e = stablehlo.get_tuple_element %t[1] : ({kind}) -> tensor<2xf32>
      %r = stablehlo.tuple %e, %x : {kind}
      return %r : {kind}
    }}""")
    check(model, [([normal(2)], [-normal(2), normal(2)])])
    sw.save(model, tmp_path / "m.onnx")
    assert sw.validate(model, tmp_path / "m.onnx").passed


def test_the_command_line_converts_and_validates_an_export(tmp_path):
    def function(x, key):
        return x.reshape(-1, 8) * jax.random.uniform(key, (8,), x.dtype)

    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("2*n, 4"), jnp.bfloat16)
    exported = jax.export.export(jax.jit(function))(spec, jax.random.key(0))
    (tmp_path / "f.bin").write_bytes(exported.serialize())
    outcome = shardwright("convert", tmp_path / "f.bin", "-o", tmp_path / "f.onnx")
    assert outcome.code == 0 and "Validation passed" in outcome.out + outcome.err


def test_jax_random_numbers_are_the_same():
    def function(seed):
        key = jax.random.key(seed)
        return jax.random.normal(key, (5,), "f4"), jax.random.permutation(key, 9)

    matches_jax(function, np.int32(7))


@pytest.mark.parametrize("algorithm", ["THREE_FRY", "PHILOX", "DEFAULT"])
def test_bit_generators_match_xla(algorithm):
    state = np.array([2**63 + 5, 2**64 - 2], np.uint64)
    results, body = [], ""
    for kind in ("ui32", "3x5xui32", "3x4xui8", "3xui64"):
        body += f"""%{len(results)}, %{len(results) + 1} = stablehlo.rng_bit_generator %a,
            algorithm = {algorithm} : (tensor<2xui64>) -> (tensor<2xui64>, tensor<{kind}>)\n"""
        results += ["2xui64", kind]
    matches_xla([state], results, body)


def test_rng_draws_from_its_range(tmp_path):
    body = """%shape = stablehlo.constant dense<[999]> : tensor<1xi64>
        %0 = stablehlo.rng %a, %b, %shape, distribution = UNIFORM
        : (tensor<i32>, tensor<i32>, tensor<1xi64>) -> tensor<999xi32>"""
    bounds = np.int32(-2), np.int32(2)
    sw.save(program(bounds, ["999xi32"], body), tmp_path / "rng.onnx")
    (drawn,) = run_onnx(tmp_path / "rng.onnx", dict(zip(["arg0", "arg1"], bounds, strict=True)))
    assert set(drawn.tolist()) == {-2, -1, 0, 1}


def test_weights_become_initializers_and_names_stay(tmp_path):
    w = normal(32, 32)
    layer = jax.jit(lambda x: jnp.tanh(x @ w))
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 32"), np.float32)
    exported = jax.export.export(jax.jit(lambda x: {"y": layer(layer(x))}))(spec)
    sw.save(exported, tmp_path / "m.onnx")
    graph = onnx.load(tmp_path / "m.onnx").graph
    assert len(graph.initializer) == 1
    assert [v.name for v in (*graph.input, *graph.output)] == ["x", "result['y']"]
    assert graph.output[0].type.tensor_type.shape.dim[0].dim_param == "batch"


def test_shardings_survive_inlining_and_fusion():
    from shardwright.graph.nodes import all_graphs
    from shardwright.graph.values import SHARDING, sharding_of

    model = sw.load(jax.export.export(jax.jit(jax.jit(jax.nn.softmax)))(normal(4, 4)))
    nodes = [node for graph in all_graphs(model) for node in graph]
    next(n for n in nodes if n.op_type == "exponential").outputs[0].meta[SHARDING] = mark = object()
    marked = [n.op_type for n in load_as_onnx(model).graph if sharding_of(n.outputs[0]) is mark]
    assert marked == ["Exp"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "%0 = stablehlo.custom_call @mine(%a) : (tensor<2xf32>) -> tensor<2xf32>",
            "stablehlo.custom_call .*calls 'mine'",
        ),
        (
            """%z = stablehlo.complex %a, %a : tensor<2xcomplex<f32>>
            %0 = stablehlo.abs %z : (tensor<2xcomplex<f32>>) -> tensor<2xf32>""",
            "stablehlo.complex .*complex numbers",
        ),
        (
            """%0 = "stablehlo.collective_permute"(%a) {source_target_pairs = dense<[[0, 1]]>
            : tensor<1x2xi64>} : (tensor<2xf32>) -> tensor<2xf32>""",
            "stablehlo.collective_permute .*several devices",
        ),
        (
            """%t = stablehlo.create_token : !stablehlo.token
            %0, %u = "stablehlo.infeed"(%t)
                : (!stablehlo.token) -> (tensor<2xf32>, !stablehlo.token)""",
            "stablehlo.create_token .*has the type !stablehlo.token",
        ),
    ],
)
def test_what_onnx_cannot_do_is_refused_by_name(tmp_path, body, message):
    model = program([normal(2)], ["2xf32"], body)
    with pytest.raises(sw.ShardwrightError, match=f"^cannot convert to ONNX: {message}"):
        sw.save(model, tmp_path / "out.onnx")
    assert not list(tmp_path.iterdir())
    sw.save(model, tmp_path / "out.mlir")


def test_recursion_is_refused():
    kind = "(tensor<f32>) -> tensor<f32>"
    body = (
        f"(%a: tensor<f32>) -> tensor<f32> {{ %0 = call @f(%a) : {kind} return %0 : tensor<f32> }}"
    )
    with pytest.raises(sw.ShardwrightError, match="'f' calls itself"):
        load_as_onnx(load_text(f"func.func @main{body} func.func private @f{body}"))


def test_chlo_scan_and_ragged_dot_expand():
    row, rows = "tensor<3xf32>", "tensor<4x3xf32>"
    body = f"""%0, %1 = "chlo.scan"(%a, %b) <{{dimension = 0,
        operandSegmentSizes = array<i32: 1, 1>, resultSegmentSizes = array<i32: 1, 1>}}> ({{
      ^bb0(%x: {row}, %c: {row}):
        %s = stablehlo.add %x, %c : {row}
        stablehlo.return %s, %s : {row}, {row}
    }}) : ({rows}, {row}) -> ({rows}, {row})"""
    x, start = normal(4, 3), normal(3)
    sums = x.cumsum(0) + start
    check(program([x, start], ["4x3xf32", "3xf32"], body), [([x, start], [sums, sums[-1]])])
    inputs = x, normal(2, 3, 4), np.array([1, 3], np.int32)
    exported = jax.export.export(jax.jit(lax.ragged_dot), platforms=["tpu"])(*inputs)
    check(exported, [(inputs, [lax.ragged_dot(*inputs)])])
