import numpy as np
import onnx
import pytest

import shardwright as sw
from shardwright.graph.values import sharding_of
from shardwright.rewriting.scopes import infer_everywhere
from shardwright.sharding.mesh import Mesh
from tests.rewriting.support import annotate, ops, proto, rewritten, values
from tests.support import assert_close, parse, reference

RULES = ["simplify"]
INTS = {
    "zero": np.array([0]),
    "one": np.array([1]),
    "four": np.array([4]),
    "back": np.array([-1]),
    "end": np.array([2**62]),
    "front": np.array([-(2**62)]),
}
SIZES = {"n": 3, "m": 5}, {"n": 1, "m": 1}, {"n": 0, "m": 2}


def weight_bytes(model):
    saved = model if isinstance(model, onnx.ModelProto) else proto(model)
    tensors = [*saved.graph.initializer, *(a.t for n in saved.graph.node for a in n.attribute)]
    return sum(len(tensor.raw_data) for tensor in tensors)


@pytest.mark.parametrize(
    ("body", "rank", "left"),
    [
        ("a = Transpose<perm=[1,2,0]>(x)  t = Transpose<perm=[2,0,1]>(a)", 3, ""),
        ("a = Transpose<perm=[1,2,0]>(x)  t = Transpose(a)", 3, "Transpose"),
        ("a = Unsqueeze(x, one)  t = Squeeze(a, one)", 3, ""),
        ("a = Unsqueeze(x, one)  t = Unsqueeze(a, back)", 5, "Unsqueeze"),
        ("s = Shape(x)  t = Reshape<allowzero=1>(x, s)", 3, ""),
        ("s = Shape(x)  t = Expand(x, s)", 3, ""),
        ("t = Slice(x, zero, end)", 3, ""),
        ("t = Slice(x, back, front, one, back)", 3, "Slice"),
        ("a = Slice(x, one, end)  t = Slice(a, one, four, back)", 3, "Slice"),
        ("a = Slice(x, one, end)  t = Slice(a, one, four)", 3, "Slice Slice"),
        ("a = Concat<axis=1>(x, x)  t = Concat<axis=-2>(a, x)", 3, "Concat"),
        ("a = Concat<axis=0>(x, x)  t = Concat<axis=1>(a, a)", 3, "Concat Concat"),
        ("a = Slice(x, zero, zero, back)  t = Concat<axis=2>(a, x)", 3, ""),
        ("p = Constant<value_ints=[0,0,0,0,0,0]>()  t = Pad(x, p)", 3, ""),
        ("p = Constant<value_ints=[0,0,1,0,0,-1]>()  t = Pad(x, p)", 3, "Pad"),
        ("a = Cast<to=11>(x)  t = Cast<to=1>(a)", 3, ""),
        ("a = Cast<to=6>(x)  t = Cast<to=1>(a)", 3, "Cast Cast"),
        ("a = Exp(x)  b = Exp(x)  dead = Sin(a)  t = Add(a, b)", 3, "Exp Add"),
        ("a = Elu<alpha=1.0>(x)  b = Elu<alpha=2.0>(x)  t = Add(a, b)", 3, "Elu Elu Add"),
        ("a = Dropout(x)  b = Neg(a)  t = Neg(b)", 3, ""),
        ("s = Shape<start=2>(x)  c = Cast<to=1>(s)  r = Sqrt(c)  t = Div(x, r)", 3, "Div"),
    ],
)
def test_what_goes_and_what_stays(body, rank, left):
    shape = ",".join("?" * rank)
    model = parse(f"(float[n,m,4] x) => (float[{shape}] y) {{ {body}  y = Tanh(t) }}", **INTS)
    assert ops(rewritten(model, RULES, *SIZES)) == [*left.split(), "Tanh"]


def random_graph(rng):
    """A chain of layout ops and shape arithmetic. NumPy follows it at one size to keep it valid."""
    lines, weights, array = [], {}, np.zeros((3, 1, 5, 4))

    def ints(numbers):
        weights[name := f"c{len(weights)}"] = np.array(numbers, np.int64)
        return name

    for i in range(rng.integers(2, 9)):
        x, y, rank = f"v{i}", f"v{i + 1}", array.ndim
        axis = int(rng.integers(-rank, rank))
        kind = rng.choice(["move", "add", "add", "squeeze", "merge", "merge", "slice", "twice"])
        if kind == "move":
            array = array.transpose(order := rng.permutation(rank).tolist())
            lines.append(f"{y} = Transpose<perm={order}>({x})")
        elif kind == "add":
            array = np.expand_dims(array, axis)
            lines.append(f"{y} = Unsqueeze({x}, {ints([axis])})")
        elif kind == "squeeze" and rank > 1:
            array = array.sum(axis)
            lines.append(f"r{i} = ReduceSum({x}, {ints([axis])})")
            lines.append(f"{y} = Squeeze(r{i}, {ints([axis])})")
        elif kind == "merge" and rank > 1:
            at = int(rng.integers(rank - 1))
            array = array.reshape(*array.shape[:at], -1, *array.shape[at + 2 :])
            lines.append(f"a{i} = Shape<end={at}>({x})  b{i} = Shape<start={at + 2}>({x})")
            lines.append(f"p{i} = Shape<start={at}, end={at + 2}>({x})  q{i} = ReduceProd(p{i})")
            lines.append(f"s{i} = Concat<axis=0>(a{i}, q{i}, b{i})")
            lines.append(f"{y} = Reshape<allowzero=1>({x}, s{i})")
        elif kind == "slice":
            start, stop, step = rng.choice([0, -2]), rng.choice([4, 2**62]), rng.integers(1, 3)
            bounds = ", ".join(ints([k]) for k in (start, stop, axis, step))
            lines.append(f"{y} = Slice({x}, {bounds})")
        else:
            array = np.concatenate([array, array], axis)
            lines.append(f"{y} = Concat<axis={axis}>({x}, {x})")
    outputs = f"float[{','.join('?' * array.ndim)}] {y}, int64[?] size"
    text = f"(float[n,1,m,4] v0) => ({outputs}) {{ {' '.join(lines)} size = Shape({y}) }}"
    return parse(text, **weights)


@pytest.mark.parametrize("seed", range(60))
def test_random_chains_of_layout_ops(seed):
    model = random_graph(np.random.default_rng(seed))
    result = rewritten(model, RULES, *SIZES, {"n": 6, "m": 2})
    assert len(ops(result)) <= len(model.graph.node)
    assert ops(sw.rewrite(sw.load(proto(result)), RULES)) == ops(result)


def test_a_symbolic_batch_stays_symbolic():
    model = parse(
        """(float[n,m,4] x) => (float[n,m,2,2] y, int64[3] s) {
            s = Shape(x)
            lead = Shape<end=2>(x)
            tail = Constant<value_ints=[2,2]>()
            target = Concat<axis=0>(lead, tail)
            y = Reshape<allowzero=1>(x, target) }"""
    )
    result = rewritten(model, RULES, *SIZES)
    assert ops(result) == ["Shape", "Reshape"]
    assert [str(size) for size in result.graph.outputs[0].shape] == ["n", "m", "2", "2"]


@pytest.mark.parametrize("order", ["a, b", "b, a"])
def test_the_sum_of_two_symbolic_sizes_has_neither(order):
    model = parse(
        f"""(float[n] a, float[m] b) => (int64[1] s, float[?] y) {{
            c = Add({order})  s = Shape(c)  own = Shape(a)  r = Reshape(a, own)
            y = Expand(r, s) }}"""
    )
    rewritten(model, RULES, {"n": 1, "m": 3}, {"n": 3, "m": 1})


def test_the_first_four_rows_of_two():
    text = "(float[n,3] x) => (int64[2] s) { rows = Slice(x, zero, four)  s = Shape(rows) }"
    rewritten(parse(text, **INTS), RULES, {"n": 2}, {"n": 4}, {"n": 7})


def test_a_stale_declared_shape_is_not_folded():
    text = "(float[n,3] x) => (int64[2] s) { t = Relu(x)  s = Shape(t) }"
    stale = parse(text)
    stale.graph.value_info.append(onnx.helper.make_tensor_value_info("t", 1, [1, 3]))
    (size,) = reference(proto(sw.rewrite(stale, RULES)), {"x": np.ones((6, 3), np.float32)})
    assert size.tolist() == [6, 3]


@pytest.mark.parametrize(
    ("body", "left"),
    [
        ("t = Mul(x, k0)", ["Mul"]),
        ("t = Add(k0, x)", ["Add"]),
        ("t = Sub(x, x)", ["Sub"]),
        ("t = Div(x, x)", ["Div"]),
        ("t = Div(k1, x)", ["Div"]),
        ("t = Mul(k1, x)", []),
        ("t = Sub(x, k0)", []),
        ("a = Div(k1, k0)  b = Div(k0, k0)  c = Max(x, a)  t = Add(c, b)", ["Max", "Add"]),
        ("a = Mul(x, k0)  b = Mul(x, minus0)  t = Div(a, b)", ["Mul", "Mul", "Div"]),
    ],
)
def test_nan_infinity_and_the_sign_of_zero(body, left):
    numbers = {"k0": np.float32(0), "minus0": np.float32(-0.0), "k1": np.float32(1)}
    model = parse(f"(float[6] x) => (float[6] y) {{ {body}  y = Reciprocal(t) }}", **numbers)
    x = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0, 2], np.float32)
    assert ops(rewritten(model, RULES, feeds={"x": x})) == [*left, "Reciprocal"]


def test_a_neutral_operand_that_broadcasts_stays():
    model = parse("(float[n] x) => (float[3] y) { y = Mul(x, k) }", k=np.ones(3, np.float32))
    assert ops(rewritten(model, RULES, {"n": 1})) == ["Mul"]


@pytest.mark.parametrize(
    ("body", "left"),
    [
        ("t = Transpose(w)", ""),
        ("a = Mul(w, w)  t = Add(a, row)", ""),
        ("t = Expand(row, size)", "Expand"),
        ("t = ConstantOfShape(size)", "ConstantOfShape"),
        ("t = Cast<to=1>(half)", "Cast"),
        ("a = Transpose(w)  b = MatMul(x, w)  t = Add(a, b)", "Transpose MatMul Add"),
        ("t = DequantizeLinear(bytes, scale)", "DequantizeLinear"),
    ],
)
def test_weights_never_grow(body, left):
    model = parse(
        f"(float[200,200] x) => (float[200,200] y) {{ {body}  y = Add(x, t) }}",
        w=(200, 200),
        row=(200,),
        size=np.array([200, 200]),
        half=np.ones((200, 200), np.float16),
        bytes=np.ones((200, 200), np.int8),
        scale=np.float32(0.5),
    )
    result = rewritten(model, RULES)
    assert ops(result) == [*left.split(), "Add"]
    assert weight_bytes(result) <= 200 * 200 * 4


def test_one_int4_weight_read_by_two_nodes():
    model = parse(
        """(float[2,6] x) => (float[2,6] y) {
            a = DequantizeLinear(q, scale)  turned = Transpose(q)
            b = DequantizeLinear(turned, scale)
            h = MatMul(x, a)  y = MatMul(h, b) }""",
        opset=21,
        scale=np.float32(0.5),
    )
    numbers = np.random.default_rng(0).integers(-8, 8, 30).tolist()
    model.graph.initializer.append(
        onnx.helper.make_tensor("q", onnx.TensorProto.INT4, [6, 5], numbers)
    )
    before = model.SerializeToString()
    for rules in (RULES, ["legalize-broadcast", "simplify"]):
        rewritten(model, rules)
    assert model.SerializeToString() == before


def test_random_ops_are_neither_merged_nor_folded():
    model = parse(
        """(float[3] x) => (float[3] y) {
            a = RandomUniformLike(k)  b = RandomUniformLike(k)  y = Sum(a, b, x) }""",
        k=(3,),
    )
    assert ops(sw.rewrite(model, RULES)).count("RandomUniformLike") == 2


def test_an_input_with_a_default_is_no_constant():
    model = parse("(float[3] x, float[3] k) => (float[3] y) { t = Neg(k)  y = Add(x, t) }", k=(3,))
    assert ops(rewritten(model, RULES)) == ["Neg", "Add"]


def test_outputs_that_are_constants_inputs_or_each_other():
    model = parse(
        """(float[3] x) => (int64[1] a, int64[1] b, float[3] c, float[3] d, float[3] e) {
            a = Shape(x)  b = Shape(x)  c = Identity(x)  t = Exp(x)  d = Identity(t)
            e = Exp(x) }"""
    )
    assert sorted(ops(rewritten(model, RULES))) == ["Exp", "Identity", "Identity"]


def test_branches():
    model = parse(
        """(float[3] x, bool c) => (float[3] y) {
            s = Shape(x)  long = Greater(s, one)  only_inside = Exp(x)
            t = If(long) <then_branch = a () => (float[3] p) { p = Add(x, w) },
                          else_branch = b () => (float[3] q) {
                              never = Neg(v)  q = Mul(never, x) }>
            y = If(c) <then_branch = f () => (float[3] r) { k = Neg(v)  r = Mul(only_inside, k) },
                       else_branch = g () => (float[3] u) { u = Identity(t) }> }""",
        w=(3,),
        v=(3,),
        **INTS,
    )
    for condition in (True, False):
        result = rewritten(model, RULES, feeds={"c": np.array(condition)})
    assert sorted(ops(result)) == ["Add", "Exp", "Identity", "If", "Mul"]


def test_nodes_that_bend_the_standard():
    model = parse(
        "(float[3] x) => (float[1,1,3] y) { a = Unsqueeze(x, axis)  y = Unsqueeze(a, axis) }",
        axis=np.array(0),
    )
    rewritten(model, RULES)
    invalid = "(float[2,2] x) => (float[2,2] y) { a = Transpose(x)  y = Transpose<perm=[0,5]>(a) }"
    assert ops(sw.rewrite(parse(invalid), RULES)) == ["Transpose"] * 2


def test_a_size_that_grows_in_a_loop_is_not_folded():
    model = parse(
        """(float[2] x) => (float[?] y, int64[?,1] sizes) {
            y, sizes = Loop(trips, go, x) <body = b (int64 i, bool c, float[?] v)
                    => (bool again, float[?] longer, int64[1] size) {
                again = Identity(c)  longer = Concat<axis=0>(v, x)  size = Shape(v) }> }""",
        trips=np.array(3),
        go=np.array(True),
    )
    assert "Shape" in ops(rewritten(model, RULES))


def test_a_function_is_simplified_for_all_of_its_calls():
    header = '<domain: "local", opset_import: ["": 20]>'
    model = parse(
        """(float[2,3] a, float[4,3] b) => (int64[2] y, int64[2] z) {
            y = local.size(a)  z = local.size(b) }""",
        functions=f"""{header} size (x) => (s) {{ t = Identity(x)  s = Shape(t) }}
                      {header} uncalled (x) => (y) {{ y = Neg(x) }}""",
    )
    (function,) = rewritten(model, RULES).functions.values()
    assert ops(function) == ["Shape"]


def test_annotations_are_kept():
    model = sw.load(
        parse(
            """(float[4,4] x) => (float[4,4] y) {
                a = Transpose(x)  b = Transpose(a)  c = Exp(b)  d = Exp(b)  e = Identity(d)
                t = Transpose(w)  y = Sum(c, e, t) }""",
            w=(4, 4),
        )
    )
    infer_everywhere(model)
    mesh, named = Mesh.of({"tp": 2}), values(model.graph)
    specs = {"a": "tp, _", "c": "tp, _", "d": "_, tp", "e": "_, _", "w": "tp, _"}
    wanted = {name: annotate(model, mesh, named[name], spec) for name, spec in specs.items()}
    after = values(sw.rewrite(model, RULES).graph)
    assert {name: sharding_of(after[name]) for name in specs} == wanted


def test_a_folded_weight_goes_to_the_data_file(tmp_path):
    model = parse(
        "(float[2,300] x) => (float[2,200] y) { t = Transpose(w)  y = MatMul(x, t) }", w=(200, 300)
    )
    sw.save(model, tmp_path / "a.onnx", external_data=True)
    sw.save(sw.rewrite(tmp_path / "a.onnx", RULES), tmp_path / "b.onnx")
    feeds = {"x": np.ones((2, 300), np.float32)}
    assert_close(reference(tmp_path / "b.onnx", feeds), reference(model, feeds))
    assert (tmp_path / "b.onnx.data").stat().st_size == 200 * 300 * 4


@pytest.mark.parametrize(("top", "bottom"), [(1, 0), (-(2**63), -1)])
def test_an_integer_division_that_would_trap_is_not_tried(top, bottom):
    weights = {"a": np.full(200, top), "b": np.full(200, bottom)}
    model = parse("(int64[200] x) => (int64[200] y) { t = Div(a, b)  y = Add(x, t) }", **weights)
    assert ops(sw.rewrite(model, RULES)) == ["Div", "Add"]
