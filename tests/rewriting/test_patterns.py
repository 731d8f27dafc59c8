import numpy as np
import pytest

import shardwright as sw
from shardwright.api.rewriting import rewrite_with_record
from tests.rewriting.support import fuse_layer_norm, ops, rewritten, spelled_out
from tests.support import parse


def why_not(model, rule):
    (outcome,) = rewrite_with_record(model, [rule]).outcomes
    assert not outcome.count
    return outcome.explanation


@pytest.mark.parametrize("opset", [11, 17, 20])
@pytest.mark.parametrize("axis", [-1, 2])
@pytest.mark.parametrize("swap", [False, True])
def test_layer_norm_however_it_is_spelled(opset, axis, swap):
    result = rewritten(spelled_out(opset, axis=axis, swap=swap), [fuse_layer_norm])
    assert ops(result) == ["LayerNormalization"]
    assert result.opset_imports[""] == max(opset, 17)


@pytest.mark.parametrize(
    ("spelling", "reason"),
    [
        ({"axis": 1}, "axes=[1], not [-1]"),
        ({"mean": "keepdims=0"}, "keepdims=0"),
        ({"w": (8, 8)}, "scale and bias must span the last axis"),
    ],
)
def test_near_misses_are_left_alone_and_explained(spelling, reason):
    for opset in (11, 20):
        assert reason in why_not(spelled_out(opset, **spelling), fuse_layer_norm)


def test_an_intermediate_that_is_used_elsewhere_stays():
    model = spelled_out(20, extra="z = Neg(d)", outputs=", float[n,8,8] z")
    assert ops(rewritten(model, [fuse_layer_norm])) == [
        *("ReduceMean", "Sub", "LayerNormalization", "Neg")
    ]


def test_a_rule_declines_where_a_shape_is_unknown():
    model = spelled_out(20)
    model.graph.input[0].type.tensor_type.ClearField("shape")
    assert "the shape of 'x' is not known" in why_not(model, fuse_layer_norm)


def test_both_orders_are_offered_to_the_rule():
    @sw.rule(lambda p, x, k: x + k)
    def subtract(m, op):
        return None if sw.constant(m.k) is None else m.x - op.constant(-sw.constant(m.k))

    for operands in ("x, k", "k, x"):
        model = parse(f"(float[3] x) => (float[3] y) {{ y = Add({operands}) }}", k=(3,))
        assert ops(rewritten(model, [subtract])) == ["Sub"]


@sw.rule(lambda p, x: x * p.Sigmoid(x * 2))
def swish(m, op):
    return m.x / (1 + op.Exp(-2 * m.x))


@pytest.mark.parametrize(
    ("other", "k", "fused"),
    [
        ("x", 2, True),
        ("x", [[2]], True),
        ("z", 2, False),
        ("x", 2.001, False),
        ("x", [[[2]]], False),
    ],
)
def test_variables_and_numbers(other, k, fused):
    model = parse(
        f"""(float[2,3] x, float[2,3] z) => (float[{",".join("?" * max(np.ndim(k), 2))}] y) {{
            t = Mul(k, x)  s = Sigmoid(t)  y = Mul(s, {other}) }}""",
        k=np.array(k, np.float32),
    )
    assert ("Exp" in ops(rewritten(model, [swish]))) == fused


@pytest.mark.parametrize("opset", [11, 13])
def test_a_variable_as_a_setting(opset):
    @sw.rule(lambda p, x, axes: p.Squeeze(p.Unsqueeze(x, axes=axes), axes=axes))
    def cancel(m, op):
        assert m.axes == [1]
        return m.x

    given = "<axes=[1]>({})" if opset == 11 else "({}, axes)"
    body = f"a = Unsqueeze{given.format('x')}  b = Squeeze{given.format('a')}  y = Neg(b)"
    model = parse(f"(float[3] x) => (float[3] y) {{ {body} }}", opset, axes=np.array([1]))
    assert ops(rewritten(model, [cancel])) == ["Neg"]


@pytest.mark.parametrize(
    ("pattern", "node", "matches"),
    [
        (lambda p, x: p.Transpose(x, perm=[3, 2, 1, 0]), "Transpose(x)", True),
        (lambda p, x: p.Transpose(x), "Transpose<perm=[0,1,3,2]>(x)", False),
        (lambda p, x: p.Transpose(x, perm=...), "Transpose<perm=[0,1,3,2]>(x)", True),
        (lambda p, x: p.Softmax(x, axis=3), "Softmax(x)", True),
        (lambda p, x: p.Softmax(x), "Softmax<axis=1>(x)", False),
        (lambda p, x: p.LeakyRelu(x, alpha=0.01), "LeakyRelu(x)", True),
        (lambda p, x: p.ReduceSum(x, axes=[0, 1, 2, -1]), "ReduceSum(x)", True),
        (lambda p, x: p.ReduceSum(x, [-1]), "ReduceSum(x, three)", True),
        (lambda p, x: p.ReduceSum(x), "ReduceSum(x, three)", False),
        (lambda p, x: p.Cast(x), "Cast<to=1>(x)", True),
        (lambda p, x, w: p.Conv(x, w), "Conv<kernel_shape=[1,1], strides=[1,1]>(x, w)", True),
        (lambda p, x, w: p.Conv(x, w), "Conv<strides=[2,2]>(x, w)", False),
        (lambda p, x, w: p.Conv(x, w), "Conv(x, w, b)", False),
        (lambda p, x, w: p.Conv(x, w, ...), "Conv<strides=[2,2]>(x, w, b)", True),
        (lambda p, x, w, b: p.Conv(x, w, b), "Conv(x, w)", False),
        (lambda p, x, z: p.Sum(x, z), "Sum(x, x, x)", False),
    ],
)
def test_defaults_are_filled_in_and_nothing_else_is_assumed(pattern, node, matches):
    seen = []
    model = parse(
        f"(float[1,2,4,4] x) => (float[?,?,?,?] y) {{ y = {node} }}",
        w=(2, 2, 1, 1),
        b=(2,),
        three=np.array([3]),
    )
    sw.rewrite(model, [sw.rule(pattern)(lambda m, op: seen.append(m.root.op_type))])
    assert bool(seen) == matches


@pytest.mark.parametrize(("second", "same"), [(6, True), (1, False)])
def test_a_term_that_the_model_computes_twice(second, same):
    @sw.rule(lambda p, x: (t := p.Cast(p.Cast(x), to=1)) - t)
    def found(m, op):
        return sw.decline("found")

    model = parse(
        f"""(float[3] x) => (float[3] y) {{ a = Cast<to=6>(x)  b = Cast<to={second}>(x)
            c = Cast<to=1>(a)  d = Cast<to=1>(b)  y = Sub(c, d) }}"""
    )
    assert why_not(model, found).endswith("found") == same


@sw.rule(lambda p, x, a, b: (x @ a, x @ b))
def one_product(m, op):
    both = op.MatMul(m.x, op.Concat(m.a, m.b, axis=1))
    return op.Split(both, split=[m.a.shape[1], m.b.shape[1]], axis=1, outputs=2)


def test_two_results_with_an_operand_that_is_made_between_them():
    model = parse(
        """(float[2,4] x) => (float[2,3] y, float[2,5] z) {
            p = MatMul(x, u)  y = Relu(p)  late = Neg(v)  z = MatMul(x, late) }""",
        u=(4, 3),
        v=(4, 5),
    )
    assert ops(rewritten(model, [one_product])) == ["Neg", "Concat", "MatMul", "Split", "Relu"]


def test_two_results_are_not_merged_into_a_cycle():
    model = parse(
        "(float[4,4] x) => (float[4,4] y) { p = MatMul(x, u)  r = Relu(p)  y = MatMul(x, r) }",
        u=(4, 4),
    )
    assert "depends on a value that it replaces" in why_not(model, one_product)


def test_a_result_that_lies_inside_the_match():
    def residual(p, x, skip, w):
        total = x + skip
        return p.LayerNormalization(total, w), total

    @sw.rule(residual)
    def fuse(m, op):
        made = op.SkipLayerNormalization(
            m.x, m.skip, m.w, epsilon=1e-5, domain="com.microsoft", outputs=4
        )
        return made[0], made[3]

    model = parse(
        """(float[1,2,4] x, float[1,2,4] s) => (float[1,2,4] y, float[1,2,4] z) {
            t = Add(x, s)  z = Neg(t)  y = LayerNormalization(t, w) }""",
        w=(4,),
    )
    assert ops(rewritten(model, [fuse])) == ["SkipLayerNormalization", "Neg"]


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        (lambda p, x: p.Rellu(x), "Did you mean 'Relu'"),
        (lambda p, x: p.ReduceMean(x, axis=1), "Did you mean 'axes'"),
        (lambda p, x: x, "must return an op's result"),
        (lambda p, x, y: p.Relu(x), "does not use y"),
        (lambda p, x, y: (p.Relu(x), p.Relu(y)), "share an operand"),
        (lambda node, op: node.inputs[0], "is no pattern"),
    ],
)
def test_a_wrong_pattern_is_refused_where_it_is_defined(pattern, message):
    with pytest.raises(sw.ShardwrightError, match=message):
        sw.rule(pattern)
