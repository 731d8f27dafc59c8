import numpy as np
import onnx
import pytest

import shardwright as sw
from tests.rewriting.support import ops, proto, rewritten
from tests.support import parse, random_feeds, reference

RULES = ["legalize-broadcast"]
OPS = {
    **dict.fromkeys(["Add", "Sub", "Mul", "Div", "Pow", "Mod<fmod=1>"], ("float float", "float")),
    **dict.fromkeys(["Max", "Min", "Sum", "Mean"], ("float float float", "float")),
    **dict.fromkeys(["Equal", "Less", "LessOrEqual"], ("int64 int64", "bool")),
    **dict.fromkeys(["Greater", "GreaterOrEqual"], ("float float", "bool")),
    **dict.fromkeys(["And", "Or", "Xor"], ("bool bool", "bool")),
    **dict.fromkeys(["BitwiseAnd", "BitwiseOr", "BitwiseXor"], ("int32 int32", "int32")),
    'BitShift<direction="LEFT">': ("uint8 uint8", "uint8"),
    "Where": ("bool float float", "float"),
}


def declared(kind, shape, name):
    return f"{kind}[{','.join(map(str, shape))}] {name}" if shape else f"{kind} {name}"


def one_op(op, kinds, shapes, result, rank, opset=20):
    names = "abc"[: len(shapes)]
    inputs = ", ".join(map(declared, kinds, shapes, names))
    output = declared(result, ["?"] * rank, "y")
    return parse(f"({inputs}) => ({output}) {{ y = {op}({', '.join(names)}) }}", opset)


def narrowed(rng, full):
    """A shape that broadcasts to `full`."""
    return [1 if rng.random() < 0.4 else size for size in full[rng.integers(len(full) + 1) :]]


def operand_shapes(model, op_type, feeds):
    """The shapes that onnxruntime really gives an op."""
    probed = proto(model)
    (node,) = (node for node in probed.graph.node if node.op_type == op_type)
    del probed.graph.output[:]
    probed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(node.input))
    return [array.shape for array in reference(probed, feeds)]


def assert_settled(result):
    assert ops(sw.rewrite(sw.load(proto(result)), RULES)) == ops(result)


@pytest.mark.parametrize("op", OPS)
def test_elementwise_ops_on_random_shapes_in_both_orders(op):
    kinds, result_type = OPS[op]
    rng = np.random.default_rng(list(op.encode()))
    for symbolic in (False, True, True):
        full = [rng.choice(list("nmk")) if symbolic else rng.integers(2, 5) for _ in range(3)]
        shapes = [narrowed(rng, full) for _ in kinds.split()]
        for order in (shapes, shapes[::-1]):
            model = one_op(op, kinds.split(), order, result_type, max(map(len, order)))
            result = rewritten(model, RULES, {"n": 2, "m": 3, "k": 4}, {"n": 1, "m": 0})
            seen = operand_shapes(result, op.split("<")[0], random_feeds(model, n=2, m=3))
            assert len(set(seen)) == 1
            assert_settled(result)


@pytest.mark.parametrize("shapes", [([4, 1], [4, 6]), ([4, 6], [4, 1]), ([4, 1], [1, 6])])
def test_either_side_of_a_division_is_expanded(shapes):
    model = one_op("Div", ["float"] * 2, shapes, "float", 2)
    result = rewritten(model, RULES)
    assert operand_shapes(result, "Div", random_feeds(model)) == [(4, 6)] * 2
    assert ops(result).count("Expand") == sum(shape != [4, 6] for shape in shapes)


def test_other_users_still_see_the_original():
    model = parse(
        """(float[4,1] a, float[4,6] b) => (float[4,6] y, float[4,1] z) {
            y = Add(a, b)
            z = Neg(a) }"""
    )
    (neg,) = (node for node in rewritten(model, RULES).graph if node.op_type == "Neg")
    assert neg.inputs[0].name == "a"


def test_either_of_two_symbolic_sizes_may_be_one():
    model = one_op("Sub", ["float"] * 2, [["n"], ["m"]], "float", 1)
    result = rewritten(model, RULES, {"n": 1, "m": 4}, {"n": 4, "m": 1}, {"n": 3, "m": 3})
    assert ops(result).count("Expand") == 2
    assert [value.shape[0].value for value in result.graph.inputs] == ["n", "m"]


def test_a_stored_weight_keeps_its_size():
    model = parse("(float[64,64,8] x) => (float[64,64,8] y) { y = Add(w, x) }", w=(8,))
    assert proto(rewritten(model, RULES)).ByteSize() < 1000


def test_operands_of_unknown_rank():
    model = parse(
        """(float[n,1] a, float[m] b) => (float[?,?] y) {
            s = Squeeze(b)
            y = Mul(s, a) }"""
    )
    result = rewritten(model, RULES, {"n": 2, "m": 3}, {"n": 2, "m": 1})
    assert operand_shapes(result, "Mul", random_feeds(model, n=2, m=3)) == [(2, 3)] * 2
    assert_settled(result)


@pytest.mark.parametrize("slope", [[], [1], [3, 1], ["w"], ["n", 1, 1]])
def test_prelu(slope):
    model = one_op("PRelu", ["float"] * 2, [["n", 3, "w"], slope], "float", 3)
    result = rewritten(model, RULES, {"n": 2, "w": 4})
    assert len(set(operand_shapes(result, "PRelu", random_feeds(model)))) == 1
    assert_settled(result)


@pytest.mark.parametrize("seed", range(12))
def test_batch_dims_of_a_product(seed):
    rng = np.random.default_rng(seed)
    full = ["n", "m"] if seed % 2 else [2, 3]
    left, right = narrowed(rng, full), narrowed(rng, full)
    rows = "r" if seed % 3 else 2
    shapes = [[4] if seed > 9 else [*left, rows, 4], [4] if seed in (8, 9) else [*right, 4, 3]]
    rank = np.matmul(*(np.ones([1] * len(shape)) for shape in shapes)).ndim
    model = one_op("MatMul", ["float"] * 2, shapes, "float", rank, opset=11 if seed % 4 else 20)
    result = rewritten(model, RULES, {"n": 2, "m": 3}, {"n": 1, "m": 2, "r": 1})
    a, b = operand_shapes(result, "MatMul", random_feeds(model))
    assert a[:-2] == b[:-2]
    assert_settled(result)


def test_integer_product():
    model = one_op("MatMulInteger", ["uint8"] * 2, [["n", 2, 4], [4, 3]], "int32", 3)
    assert "Expand" in ops(rewritten(model, RULES))


def test_a_model_older_than_expand_gets_a_later_opset():
    model = one_op("Add", ["float"] * 2, [[4, 1], [6]], "float", 2, opset=7)
    assert rewritten(model, RULES).opset_imports[""] >= 8


def test_subgraphs_and_functions_are_reached():
    model = parse(
        """(float[n,3] x, float[3] b, float[n,1] s, bool c) => (float[n,3] y) {
            t = local.scale(x, b)
            u = local.scale(s, t)
            y = If(c) <then_branch = t () => (float[n,3] p) { p = Add(u, b) },
                       else_branch = e () => (float[n,3] q) { q = Sub(b, u) }> }""",
        functions='<domain: "local", opset_import: ["": 20]> scale (a, b) => (c) { c = Mul(a, b) }',
    )
    for condition in (True, False):
        result = rewritten(model, RULES, feeds={"c": np.array(condition)})
    (function,) = result.functions.values()
    assert ops(result).count("Expand") == ops(function).count("Expand") == 2
