import random

import numpy as np
import onnx
import pytest

import shardwright as sw
from models import real, tiny
from shardwright.graph.names import module_path
from shardwright.graph.values import stage_of, stored
from tests.rewriting.support import ops, proto, rewritten, values
from tests.splitting import assert_same_when_split
from tests.support import assert_close, parse, random_feeds, reference, shardwright


def mlp(layers, step="Relu({})", inputs="", **weights):
    nodes = [
        f"m{i} = MatMul(x{i}, w{i}) x{i + 1} = {step.format(f'm{i}', i=i)}" for i in range(layers)
    ]
    text = f"(float[n,8] x0{inputs}) => (float[n,8] x{layers}) {{ {' '.join(nodes)} }}"
    return parse(text, **{f"w{i}": (8, 8) for i in range(layers)}, **weights)


def outlined(model, **options):
    result = sw.rewrite(model, "outline", options=options)
    feeds = random_feeds(model)
    assert_close(reference(proto(result), feeds), reference(model, feeds))
    return result


def computing(model):
    """Each node by name, with its results' names and its module."""
    nodes = [node for node in model.graph if node.op_type != "Constant"]
    return {n.name: (n.op_type, [v.name for v in n.outputs], module_path(n)) for n in nodes}


@pytest.mark.parametrize("options", [{}, {"fused": True}, {"cache": True, "kv_heads": 2}])
def test_layers_become_calls_of_one_function(options):
    model = tiny.transformer(layers=4, **options)
    sizes = {"batch": 2, "seq": 3, "past": 4, "total": 7}
    result = rewritten(model, "outline", sizes, {**sizes, "batch": 1})
    assert len(result.functions) == 1
    assert ops(result).count("Layer") == 4
    assert "Softmax" not in ops(result)


def test_inlining_gives_back_every_name():
    model = sw.load(tiny.transformer(layers=3, cache=True))
    for node in model.graph:
        node.metadata_props["pkg.torch.onnx.name_scopes"] = str(["", f"of.{node.name}", "op"])
    back = sw.rewrite(proto(sw.rewrite(model, "outline")), "inline")
    assert computing(back) == computing(model)
    assert values(back.graph).keys() == values(model.graph).keys()
    assert all(
        len(node.metadata_props) == 1 for node in back.graph if stored(node.outputs[0]) is None
    )


def test_constants_that_differ_are_passed_and_those_that_agree_are_not():
    scales = {f"s{i}": np.float32(i + 1) for i in range(3)}
    (passing,) = outlined(mlp(3, "Mul({}, s{i})", **scales)).functions.values()
    (holding,) = outlined(mlp(3, "Mul({}, s1)", s1=scales["s1"])).functions.values()
    assert (len(passing.inputs), len(holding.inputs)) == (3, 2)


def test_an_operand_that_is_another_only_in_the_first_layer():
    (function,) = outlined(mlp(3, "Sub({}, x0)")).functions.values()
    assert len(function.inputs) == 3


def test_a_value_that_only_one_layer_gives_out():
    model = mlp(3)
    model.graph.output.append(onnx.helper.make_tensor_value_info("m1", 1, ["n", 8]))
    assert ops(outlined(model)) == ["Layer"] * 3


@pytest.mark.parametrize("taken", [False, True])
def test_what_a_branch_reads_is_passed(taken):
    step = """If(c) <then_branch = t() => (float[n,8] a{i}) {{ a{i} = MatMul({0}, v{i}) }},
                     else_branch = e() => (float[n,8] b{i}) {{ b{i} = Add({0}, x0) }}>"""
    model = mlp(3, step, ", bool c", **{f"v{i}": (8, 8) for i in range(3)})
    result, feeds = sw.rewrite(model, "outline"), random_feeds(model) | {"c": np.array(taken)}
    assert ops(result) == ["Layer"] * 3
    assert_close(reference(proto(result), feeds), reference(model, feeds))


def test_calls_whose_shardings_differ_get_different_functions():
    shard = {"x*": "_, _", "w0": "_, tp", "w1": "tp, _", "w2": "_, tp", "w3": "tp, _"}
    result = sw.rewrite(sw.annotate(mlp(4), mesh="tp=2", shard=shard), "outline")
    assert ops(result) == ["Layer", "Layer_from_1"] * 2
    expected = sw.partition(mlp(4), mesh="tp=2", shard=shard)
    assert assert_same_when_split(proto(result)).summary == expected.summary


def test_stages_go_on_the_calls(tmp_path):
    (tmp_path / "plan.toml").write_text("[stages]\nm0 = 0\nx1 = 0\nm1 = 1\nx2 = 1")
    annotated = sw.annotate(mlp(2), plan=tmp_path / "plan.toml")
    result = sw.load(proto(sw.rewrite(annotated, "outline")))
    assert [(node.op_type, stage_of(node)) for node in result.graph] == [("Layer", 0), ("Layer", 1)]
    assert [step.kind for step in assert_same_when_split(proto(result)).collectives] == ["send"]


def test_a_scope_becomes_a_function():
    model = tiny.transformer(layers=3)
    one = sw.rewrite(model, "outline", options={"scope": "layers.1", "name": "Middle"})
    every = sw.rewrite(model, "outline", options={"scope": "layers.*"})
    assert (ops(one).count("Middle"), ops(one).count("Softmax")) == (1, 2)
    assert (ops(every).count("Layer"), len(every.functions)) == (3, 1)
    for result in (one, every):
        feeds = tiny.tokens(2, 5)
        assert_close(reference(proto(result), feeds), reference(model, feeds))


def test_the_region_between_values_becomes_a_function():
    assert ops(outlined(mlp(3), **{"from": "m0", "to": "m2"})) == ["MatMul", "Layer", "Relu"]
    assert ops(outlined(mlp(2), to="x1")) == ["Layer", "MatMul", "Relu"]


def named(model, *names):
    for node, name in zip(model.graph.node, names, strict=True):
        node.name = name
    return model


def test_a_scope_that_is_not_convex_is_refused():
    model = named(mlp(2), "/a/one", "/b/two", "/a/three", "/c/four")
    with pytest.raises(sw.ShardwrightError, match=r"'a' is not convex.*'/b/two'"):
        sw.rewrite(model, "outline", options={"scope": "a"})


def test_scopes_that_need_each_other_are_refused():
    text = (
        "(float[2] x) => (float[2] c, float[2] d) { a = Neg(x) b = Abs(x) c = Exp(b) d = Sin(a) }"
    )
    model = named(parse(text), "/p/a", "/q/b", "/p/c", "/q/d")
    with pytest.raises(sw.ShardwrightError, match="each need a result of the other"):
        sw.rewrite(model, "outline", options={"scope": ["p", "q"]})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scope": "nowhere"}, "matches no scope"),
        ({"to": "x9"}, "matches no value"),
        ({"from": "x2", "to": "m0"}, "no path"),
        ({"from": "x1", "to": "x1"}, "computes nothing"),
        ({"scope": "a", "to": "x1"}, "not both"),
        ({"name": "a b"}, "cannot name"),
    ],
)
def test_wrong_options(options, message):
    with pytest.raises(sw.ShardwrightError, match=message):
        sw.rewrite(mlp(2), "outline", options=options)


def test_outlining_twice_keeps_the_first_functions():
    once = sw.rewrite(mlp(4), "outline", options={"from": "x0", "to": "x1"})
    assert ops(outlined(proto(once))) == ["Layer", *["Layer_1"] * 3]


def test_the_command_validates_and_gives_the_same_bytes(tmp_path):
    onnx.save(tiny.transformer(layers=3), tmp_path / "in.onnx")
    for name in ("a.onnx", "b.onnx"):
        ran = shardwright(
            "rewrite", tmp_path / "in.onnx", "--rule", "outline", "-o", tmp_path / name
        )
        assert ran.code == 0, ran.err
    assert (tmp_path / "a.onnx").read_bytes() == (tmp_path / "b.onnx").read_bytes()


@pytest.mark.real
@pytest.mark.parametrize("name", ["bert", "smollm2"])
def test_real_graphs_shrink_fivefold(name):
    model = sw.load(real.path(name))
    result = sw.rewrite(model, "outline")
    assert len(model.graph) >= 5 * len(result.graph)
    assert computing(sw.rewrite(result, "inline")) == computing(model)


def tangled(seed):
    """Copies of a random block, where some operands and ops stray from the pattern."""
    rng = random.Random(seed)
    ops_of = {1: ["Tanh", "Neg", "Sin", "Softmax"], 2: ["Add", "Sub", "Max"]}
    block = [
        (rng.choice(ops_of[arity]), [1, rng.choice([2, 3, 5, "x", "w", "c"])][:arity])
        for arity in rng.choices([1, 2], k=rng.randint(2, 6))
    ]
    names, nodes, weights = ["x"], [], {"c": np.float32(0.5)}
    for op, operands in block * rng.randint(2, 5):
        weights[own := f"w{len(names)}"] = (4,)
        read = [
            names[-min(o, len(names))] if isinstance(o, int) else own if o == "w" else o
            for o in operands
        ]
        if rng.random() < 0.1:
            read[-1] = rng.choice(names)
        if rng.random() < 0.05:
            op = rng.choice(ops_of[len(read)])
        names.append(f"v{len(names)}")
        nodes.append(f"{names[-1]} = {op}({', '.join(read)})")
    outputs = ", ".join(
        f"float[n,4] {v}" for v in dict.fromkeys([names[-1], rng.choice(names[1:])])
    )
    return parse(f"(float[n,4] x) => ({outputs}) {{ {' '.join(nodes)} }}", **weights)


def test_random_tangles_keep_their_outputs():
    assert sum(bool(outlined(tangled(seed)).functions) for seed in range(100)) > 50
