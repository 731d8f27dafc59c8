import numpy as np
import onnx
import pytest

import shardwright as sw
from shardwright.api.rewriting import rewrite_with_record
from shardwright.formats.onnx_writer import to_proto
from shardwright.graph.values import STAGE, sharding_of
from shardwright.rewriting.passes import model_rule
from shardwright.rewriting.scopes import infer_everywhere
from shardwright.sharding.mesh import Mesh
from tests.rewriting.support import annotate, ops, proto, rewritten, values
from tests.support import assert_close, parse, random_feeds, reference

SQUARE = "(float[4,2] x) => (float[4,2] y) { h = Mul(x, x)  y = Relu(h) }"


@sw.rule("Mul")
def square_as_pow(node, op):
    x, y = node.inputs
    return op.Pow(x, op.constant(2, like=x)) if x is y else None


@sw.rule("Pow")
def pow_as_square(node, op):
    return op.Mul(node.inputs[0], node.inputs[0])


def test_names_metadata_shardings_and_stages_carry_over():
    model = sw.load(parse(SQUARE))
    infer_everywhere(model)
    old = model.graph[0]
    old.name, old.metadata_props["origin"], old.meta[STAGE] = "square", "line 3", 1
    old.outputs[0].metadata_props["unit"] = "m2"
    sharding = annotate(model, Mesh.of({"tp": 2}), old.outputs[0], "tp, _")
    value = values(sw.rewrite(model, [square_as_pow]).graph)["h"]
    new = value.producer()
    assert (new.op_type, new.name, new.meta[STAGE]) == ("Pow", "square", 1)
    assert new.metadata_props == {"origin": "line 3"} and value.metadata_props == {"unit": "m2"}
    assert sharding_of(value) == sharding
    assert ops(model) == ["Mul", "Relu"]


def test_an_input_and_an_output_both_keep_their_names():
    drop = sw.rule("Identity", "Dropout")(lambda node, op: node.inputs[0])
    model = parse("(float[3] x) => (float[3] y) { y = Dropout(x) }")
    assert ops(rewritten(model, [drop])) == ["Identity"]


def test_subgraphs_and_functions_of_several_types():
    model = parse(
        """(float[3] x, double[2] d, bool c) => (float[3] y, double[2] e) {
            t = local.f(x)  e = local.f(d)
            y = If(c) <then_branch = a () => (float[3] p) { p = Mul(t, t) },
                       else_branch = b () => (float[3] q) { q = Mul(t, x) }> }""",
        opset=13,
        functions='<domain: "local", opset_import: ["": 13]> f (a) => (b) { b = Mul(a, a) }',
    )
    result = rewritten(model, [square_as_pow], feeds={"c": np.array(True)})
    (function,) = result.functions.values()
    assert ops(function) == ["CastLike", "Pow"]
    assert sorted(ops(result)) == ["If", "Mul", "Pow", "f", "f"]


def test_a_new_node_may_take_over_the_old_ones_subgraphs():
    @sw.rule("If")
    def swap_branches(node, op):
        if (negation := sw.producer(node.inputs[0], "Not")) is None:
            return None
        yes, no = (node.attributes[name].value for name in ("then_branch", "else_branch"))
        return op.If(negation.inputs[0], then_branch=no, else_branch=yes)

    model = parse(
        """(float[3] x, bool c) => (float[3] y) {
            t = Exp(x)  d = Not(c)
            y = If(d) <then_branch = a () => (float[3] p) { p = Neg(t) },
                       else_branch = b () => (float[3] q) { q = Abs(t) }> }"""
    )
    assert "Not" not in ops(rewritten(model, [swap_branches]))


def test_several_results_and_one_of_several():
    @sw.rule("Split")
    def as_slices(node, op):
        return [op.Slice(node.inputs[0], [i * 2], [i * 2 + 2]) for i in range(2)]

    @sw.rule("Split")
    def only_the_first(node, op):
        return op.Slice(node.inputs[0], [0], [2])

    model = parse("(float[4] x) => (float[2] a, float[2] b) { a, b = Split<num_outputs=2>(x) }")
    assert ops(rewritten(model, [as_slices])) == ["Slice", "Slice"]
    assert ops(rewritten(model, [only_the_first])) == ["Slice", "Split"]


def test_raising_the_opset_converts_the_rest_of_the_model():
    @sw.rule("Mul")
    def as_hard_swish(node, op):
        return op.HardSwish(node.inputs[0])

    model = parse(
        """(float[2,3,4] x) => (float[1,2,3,4] y) {
            g = HardSigmoid<alpha=0.16666667>(x)  h = Mul(x, g)
            s = Softmax<axis=1>(h)  y = Unsqueeze<axes=[0]>(s) }""",
        opset=11,
    )
    assert rewritten(model, [as_hard_swish]).opset_imports[""] == 14


def test_types_downstream_follow_a_replacement_of_another_shape():
    drop = sw.rule("Expand")(lambda node, op: node.inputs[0])
    model = parse(
        """(float[1,3] x, float[n,3] z) => (float[n,3] y) {
            s = Shape(z)  wide = Expand(x, s)  t = Neg(wide)  y = Add(t, z) }"""
    )
    assert values(rewritten(model, [drop]).graph)["t"].shape == [1, 3]


def test_a_function_in_a_file_that_is_too_old_for_its_types():
    model = parse(
        "(float[3] x) => (float[3] y) { y = local.f(x) }",
        opset=15,
        functions='<domain: "local", opset_import: ["": 15]> f (a) => (b) { b = Mul(a, a) }',
    )
    model.ir_version = 8
    assert rewritten(model, [square_as_pow, "legalize-broadcast", "simplify"]).ir_version == 8


def test_an_op_that_only_onnxruntime_has_in_the_standard_domain():
    @sw.rule(lambda p, x, w: x / p.Sqrt(p.ReduceMean(x * x, axes=[-1])) * w)
    def fuse(m, op):
        return op.SimplifiedLayerNormalization(m.x, m.w, epsilon=0.0)

    model = parse(
        """(float[2,3] x) => (float[2,3] y) { s = Mul(x, x)  m = ReduceMean<axes=[1]>(s)
            r = Sqrt(m)  u = Div(x, r)  y = Mul(u, w) }""",
        opset=17,
        w=(3,),
    )
    feeds, result = random_feeds(model), to_proto(sw.rewrite(model, [fuse]))
    assert len(result.graph.node) == 1
    assert_close(reference(result, feeds), reference(model, feeds))


@pytest.mark.parametrize(
    ("rule", "why"),
    [
        (sw.rule("Relu"), "it returned None at every Relu node (1)"),
        (sw.rule("Gelu"), "the model has no Gelu node"),
        (sw.rule("Relu", domain="ai.x"), "the model's Relu needs domain=''"),
    ],
)
def test_why_a_node_rule_matched_nothing(rule, why):
    (outcome,) = rewrite_with_record(parse(SQUARE), [rule(lambda node, op: None)]).outcomes
    assert outcome.explanation == why


def test_a_rule_that_declines_leaves_no_trace():
    @sw.rule("Mul")
    def changes_its_mind(node, op):
        op.LayerNormalization(*node.inputs)
        return sw.decline("no")

    result = rewritten(parse(SQUARE, opset=11), [changes_its_mind])
    assert result.opset_imports[""] == 11
    assert len(result.graph.inputs[0].uses()) == 2


def test_rules_go_in_order_and_a_list_goes_together():
    assert ops(rewritten(parse(SQUARE), [square_as_pow, pow_as_square])) == ["Mul", "Relu"]
    with pytest.raises(sw.ShardwrightError, match=r"loop.*pow_as_square, square_as_pow"):
        sw.rewrite(parse(SQUARE), [[square_as_pow, pow_as_square]])


@pytest.mark.parametrize(
    "function",
    [
        lambda node, op: op.Relu(node.inputs[0]),
        lambda node, op: op.Relu(op.Relu(node.inputs[0])),
        lambda node, op: op.Max(op.Relu(node.inputs[0]), op.Relu(node.inputs[0] * 1)),
    ],
)
def test_a_rule_that_feeds_itself_is_stopped_unless_it_applies_once(function):
    with pytest.raises(sw.ShardwrightError, match="once=True"):
        sw.rewrite(parse(SQUARE), [sw.rule("Relu")(function)])
    assert "Relu" in ops(rewritten(parse(SQUARE), [sw.rule("Relu", once=True)(function)]))


def test_a_long_run_of_progress_is_no_loop():
    @sw.rule(lambda p, x: p.Transpose(p.Relu(x)))
    def hoist(m, op):
        return op.Relu(op.Transpose(m.x))

    chain = " ".join(f"v{i + 1} = Relu(v{i})" for i in range(500))
    model = parse(f"(float[2,3] v0) => (float[3,2] y) {{ {chain} y = Transpose(v500) }}")
    assert ops(rewritten(model, [hoist])) == ["Transpose", *["Relu"] * 500]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda node, op: 1 / 0, r"ZeroDivisionError.*test_driver.py, line \d+"),
        (lambda node, op: 3, "returned a int"),
        (lambda node, op: "y", "returned a str"),
        (lambda node, op: [node.inputs[0]] * 2, "2 values to replace 1"),
        (lambda node, op: op.Neg(node.outputs[0]), r"op.copy\(node\)"),
        (lambda node, op: op.Sofmax(node.inputs[0]), "Did you mean 'Softmax'"),
        (lambda node, op: op.Softmax(node.inputs[0], axes=1), "Did you mean 'axis'"),
    ],
)
def test_a_faulty_rule_is_named(function, message):
    function.__name__ = "faulty"
    with pytest.raises(sw.ShardwrightError, match=f"faulty failed at the Relu node.*{message}"):
        sw.rewrite(parse(SQUARE), [sw.rule("Relu")(function)])


def test_options_of_a_whole_model_rule():
    seen = []

    @model_rule("probe")
    def probe(model, *, least_size: int = 1, scope: str | None = None, from_: tuple[str, ...] = ()):
        seen.append((least_size, scope, from_))
        return 0

    sw.rewrite(parse(SQUARE), [probe], options={"least-size": ["3"], "from": ["a"], "scope": ["s"]})
    sw.rewrite(parse(SQUARE), [probe], options={"least_size": 2, "from_": "a"})
    assert seen == [(3, "s", ("a",)), (2, None, ("a",))]
    for options, message in [({"scop": "s"}, "'scope'"), ({"least-size": "x"}, "cannot be 'x'")]:
        with pytest.raises(sw.ShardwrightError, match=message):
            sw.rewrite(parse(SQUARE), [probe], options=options)


def test_the_same_input_gives_the_same_bytes():
    model = parse("(float[n,1] x, float[m] z) => (float[n,m] y) { h = Mul(x, x)  y = Add(h, z) }")
    rules = [square_as_pow, "legalize-broadcast", "simplify"]
    first, second = (proto(sw.rewrite(model, rules)) for _ in range(2))
    onnx.checker.check_model(first, full_check=True)
    assert first.SerializeToString() == second.SerializeToString()
