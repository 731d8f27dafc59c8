"""`batch`, against the source called on one example after another."""

import itertools

import numpy as np
import onnx
import pytest

import shardwright as sw
from models import real
from shardwright.api.batching import batch_with_record
from shardwright.graph.values import sharding_of
from shardwright.sharding.mesh import Mesh
from tests.indexing import OPS, ints, random_indexing, typed
from tests.rewriting.support import annotate, ops, proto
from tests.splitting import assert_same_when_split, kinds
from tests.support import assert_close, parse, random_feeds, reference, shardwright


def assert_stacks(model, inputs=(), axis=None, examples=None, **sizes):
    """Batch a model, compare it with stacked calls on 1 and on 3 examples, and give the record."""
    record = batch_with_record(model, inputs, existing_axis=axis)
    batched = proto(record.model)
    examples = examples or [random_feeds(model, seed, **sizes) for seed in range(3)]
    names = inputs or list(examples[0])

    def joined(arrays):
        return np.stack(arrays) if axis is None else np.concatenate(arrays, axis)

    for chosen in (examples[:1], examples):
        calls = [examples[0] | {name: example[name] for name in names} for example in chosen]
        feeds = examples[0] | {name: joined([call[name] for call in calls]) for name in names}
        expected = map(joined, zip(*(reference(model, call) for call in calls), strict=True))
        assert_close(reference(batched, feeds), list(expected))
    assert [v.name for v in batched.graph.output] == [v.name for v in model.graph.output]
    return record


def subsets(names):
    return [c for n in range(len(names)) for c in itertools.combinations(names, n + 1)]


def model_of(inputs, nodes, **weights):
    """A model with the output `y`, whose type onnxruntime is asked for."""
    draft = parse(f"({inputs}) => (y) {{ {nodes} }}", **weights)
    (y,) = reference(draft, random_feeds(draft))
    kind = {"float32": "float"}.get(y.dtype.name, y.dtype.name)
    return parse(f"({inputs}) => ({typed('y', '?' * y.ndim, kind)}) {{ {nodes} }}", **weights)


CONSTANTS = {
    "first": ints(0),
    "second": ints(1),
    "last": ints(-1),
    "two": ints(2),
    "one": np.int64(1),
    "flat": ints(0, -1),
    "pads": ints(1, 0, 0, 0, 2, 1),
    "repeats": ints(2, 1, 3),
    "wider": ints(2, 1, 1, 1),
    "w": (4, 6),
    "b": (4,),
    "scale": np.float32(0.1),
}
ON_THREE_AXES = [
    "y = Relu(x)",
    "y = Clip(x, scale)",
    "y = PRelu(x, b)",
    "y = Softmax<axis=0>(x)",
    "y = LayerNormalization<axis=2>(x, b)",
    "y = ArgMax(x)",
    "v, y = TopK(x, two)",
    "y = CumSum(x, one)",
    "y = Trilu(x)",
    "y = ReduceMax<keepdims=0>(x)",
    "y = ReduceSum(x, second)",
    "s = ReduceSum<keepdims=0>(x) y = ReduceL2(s)",
    "y = Transpose(x)",
    "y = Reshape(x, flat)",
    "y = Flatten<axis=2>(x)",
    "u = Unsqueeze(x, first) y = Squeeze(u, first)",
    "y = Slice(x, second, two, last)",
    "y = Slice(x, first, second)",
    "y = Pad(x, pads)",
    "y = Tile(x, repeats)",
    "y = Expand(x, wider)",
    "p, q = Split<axis=2, num_outputs=2>(x) y = Concat<axis=0>(q, p)",
    "s = Shape(x) e = Expand(b, s) y = Concat<axis=1>(e, x)",
    "s = Shape<start=1>(x) n = Size(x) y = Mul(s, n)",
    "y = MatMul(x, w)",
    'y = Einsum<equation="...k,kn->n...">(x, w)',
    "q = QuantizeLinear(x, scale) y = DequantizeLinear(q, scale)",
    "y = CastLike(one, x)",
]


@pytest.mark.parametrize("shape", ["2,3,4", "1,n,4", "m,n,4"])
@pytest.mark.parametrize("nodes", ON_THREE_AXES)
def test_ops_with_a_batched_form(nodes, shape):
    used = {name: value for name, value in CONSTANTS.items() if name in nodes}
    assert not assert_stacks(model_of(f"float[{shape}] x", nodes, **used), n=3).batched.looped


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.parametrize("op", ["Sub", "MatMul"])
def test_two_operands_of_random_shapes(op, seed):
    rng = np.random.default_rng(seed)
    tails = [[4], [4]] if op == "Sub" else [[2, 4], [4, 3]]
    full = [[n if rng.random() < 0.7 else 1 for n in (2, 3)] + tail for tail in tails]
    a, b = (shape[rng.integers(len(shape) + (op == "Sub")) :] for shape in full)
    b = [4] if op == "MatMul" and len(b) == 1 else b
    model = model_of(f"{typed('a', a)}, {typed('b', b)}", f"y = {op}(a, b)")
    for names in subsets("ab"):
        assert not assert_stacks(model, names).batched.looped


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("op", OPS)
def test_gathers_and_scatters(op, seed):
    model, feeds = random_indexing(op, seed)
    others = [random_feeds(model, s) | {"i": feeds["i"]} for s in (1, 2)]
    if op.startswith("Gather"):
        others[0]["i"] = np.asarray(-1 - feeds["i"])
    for names in subsets(list(feeds)):
        record = assert_stacks(model, names, examples=[feeds, *others])
        assert not record.batched.looped
        assert op == "ScatterND" or "Range" not in ops(record.model)


def test_a_batched_lookup_splits_on_its_batch_without_collectives():
    text = """(float[5,4] x, int64[2,1] i) => (float[5,4] y) {
        rows = GatherND(x, i) twice = Add(rows, rows) y = ScatterND(x, i, twice) }"""
    model = proto(sw.batch(parse(text)))
    feeds = random_feeds(model, batch=3) | {"i": ints(0, 1, 4, -2, 3, 0).reshape(3, 2, 1)}
    shard = dict.fromkeys("xi", "dp, ...")
    assert kinds(assert_same_when_split(model, feeds, mesh={"dp": 2}, shard=shard)) == []


CNN = """(float[1,3,8,8] x) => (float[1,5] y) {
    c = Conv<pads=[1,1,1,1]>(x, k) r = Relu(c) p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r)
    f = Reshape(p, flat) y = Gemm<transB=1>(f, w, b) }"""


def cnn(rows=1):
    text = CNN.replace("[1,3", f"[{rows},3").replace("[1,5", f"[{rows},5")
    return parse(text, k=(4, 3, 3, 3), flat=ints(rows, 64), w=(5, 64), b=(5,))


def test_freeing_an_axis_keeps_the_graph_and_its_names():
    result = assert_stacks(cnn(), axis=0).model
    assert [(n.op_type, n.outputs[0].name) for n in result.graph if n.op_type != "Constant"] == [
        (node.op_type, node.output[0]) for node in cnn().graph.node
    ]
    assert proto(result).graph.input[0].type.tensor_type.shape.dim[0].dim_param == "batch"
    assert not assert_stacks(cnn()).batched.looped


@pytest.mark.parametrize(
    "nodes", [n for n in ON_THREE_AXES if "y = Re" not in n and "Shape<" not in n]
)
def test_freeing_an_axis_never_mixes_examples(nodes):
    used = {name: value for name, value in CONSTANTS.items() if name in nodes}
    summed = f"{nodes.replace('y =', 'z =')} y = Unsqueeze(z, first)"
    assert_stacks(model_of("float[1,3,4] x", summed, **used | {"first": ints(0)}), axis=0)


def test_a_class_token_and_a_sequence_first_axis():
    text = """(float[3,1,4] x) => (float[4,1,4] y) {
        c = Concat<axis=0>(token, x) y = Softmax<axis=0>(c) }"""
    assert not assert_stacks(parse(text, token=(1, 1, 4)), axis=1).batched.looped


@pytest.mark.parametrize("count", [1, 2, 5])
def test_a_model_frozen_at_two_takes_any_number(count):
    batched = proto(sw.batch(cnn(2), existing_axis=0))
    x = random_feeds(batched, batch=count)["x"]
    expected = np.concatenate([reference(cnn(), {"x": row[None]})[0] for row in x])
    assert_close(reference(batched, {"x": x}), [expected])


def test_examples_that_a_frozen_model_mixes_fail_validation(tmp_path):
    model = parse("(float[2,3] x) => (float[2,3] y) { y = Softmax<axis=0>(x) }")
    onnx.save(model, tmp_path / "in.onnx")
    outcome = shardwright(
        "batch", tmp_path / "in.onnx", "--existing-axis", 0, "-o", tmp_path / "o.onnx"
    )
    assert outcome.code == 1 and not (tmp_path / "o.onnx").exists()


def test_resize_to_given_sizes():
    model = model_of("float[1,2,3,3] x", 'y = Resize<mode="linear">(x, , , s)', s=ints(1, 2, 6, 5))
    assert not assert_stacks(model, axis=0).batched.looped


LOOPED = {
    "DynamicQuantizeLinear": "q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)",
    "NonZero": """r = Relu(x) n = NonZero(r) f = Cast<to=1>(n) t = ReduceSum<keepdims=0>(f)
        s = Shape(x) e = Expand(t, s) y = Add(x, e)""",
    "If": """t = ReduceSum<keepdims=0>(x) c = Greater(t, scale) y = If(c) <
        then_branch = a () => (float[3,4] p) { p = Add(x, b) },
        else_branch = b () => (float[3,4] q) { q = Neg(x) }>""",
    "SequenceAt": "s = SplitToSequence(x) n = Shape(x) e = SequenceAt(s, one) y = Expand(e, n)",
}


@pytest.mark.parametrize("op", LOOPED)
def test_an_op_without_a_batched_form_loops(op):
    used = {name: value for name, value in CONSTANTS.items() if f" {name})" in LOOPED[op]}
    record = assert_stacks(model_of("float[3,4] x", LOOPED[op], **used))
    assert op in record.batched.looped and "Add" not in record.batched.looped


STEERED = {
    "if": """y = If(c) <then_branch = a () => (float[3,4] p) { p = Softmax<axis=0>(x) },
        else_branch = b () => (float[3,4] q) { q = Neg(z) }>""",
    "loop": """s, each = Loop(trips, c, z) <body = g (int64 i, bool on, float[3,4] h) =>
            (bool still, float[3,4] next, float[4] row) {
            still = Identity(on) t = Tanh(h) next = Add(t, x) row = Gather(next, i) }>
        y = Mul(s, each)""",
    "scan": """zero = ReduceSum<keepdims=0>(z) s, y = Scan(zero, x) <num_scan_inputs=1,
        body = g (float h, float[4] row) => (float next, float[4] out) {
            t = ReduceMax<keepdims=0>(row) next = Add(h, t) out = Mul(row, next) }>""",
}


@pytest.mark.parametrize("kind", STEERED)
def test_control_flow_loops_only_if_the_examples_steer_it(kind):
    text = f"(float[3,4] x, float[3,4] z, bool c) => (float[3,4] y) {{ {STEERED[kind]} }}"
    model = parse(text, trips=np.int64(3))
    examples = [random_feeds(model, seed) | {"c": np.array(True)} for seed in range(3)]
    for names in subsets("xzc"):
        looped = assert_stacks(model, names, examples=examples).batched.looped
        assert bool(looped) == ("c" in names and kind != "scan")


def test_a_loop_that_each_example_ends_for_itself():
    text = """(float[2] x) => (float[2] y) { y = Loop(trips, on, x) <
        body = g (int64 i, bool c, float[2] h) => (bool more, float[2] next) {
            next = Add(h, h) t = ReduceL1<keepdims=0>(next) more = Less(t, limit) }> }"""
    model = parse(text, trips=np.int64(9), on=np.array(True), limit=np.float32(9))
    assert assert_stacks(model).batched.looped == {"Loop": 1}


def test_strings_in_a_loop():
    text = """(string[2] x) => (string[2,?] y, int64[2] n) { y, n = StringSplit(x) }"""
    examples = [{"x": np.array([f"a {n}", f"{n} b"], object)} for n in range(3)]
    assert assert_stacks(parse(text), examples=examples).batched.looped


def test_each_example_draws_its_own_numbers():
    text = "(float[4] x) => (float[4] y) { r = RandomNormal<shape=[4]>() y = Add(x, r) }"
    (y,) = reference(proto(sw.batch(parse(text))), {"x": np.zeros((2, 4), np.float32)})
    assert (y[0] != y[1]).all()


def test_outputs_that_are_inputs_constants_or_shared():
    text = """(float[2] x, float[2] z) => (float[2] x, float[2] w, float[2] n, float[2] y) {
        n = Neg(z) y = Add(x, n) }"""
    assert_stacks(
        parse(text.replace("n = Neg", "w = Constant<value=float[2] {1, 2}>() n = Neg")), ["x"]
    )


def test_an_old_opset_a_function_and_a_taken_name():
    functions = '<domain: "local", opset_import: ["": 11]> f (a) => (b) { b = Softmax(a) }'
    model = parse(
        "(float[batch,3,2] x) => (float[batch,3,2] y) { y = local.f(x) }", 11, functions=functions
    )
    assert assert_stacks(model).dimension == "batch_1"


def test_shardings_move_with_their_dimensions():
    model = sw.load(parse("(float[4,6] x) => (float[4,6] y) { y = Relu(x) }"))
    split = annotate(model, Mesh.of({"tp": 2}), model.graph.inputs[0], "_, tp")
    assert sharding_of(sw.batch(model).graph.inputs[0]).dims[1:] == split.dims


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": ["q"]}, "matches no input"),
        ({"existing_axis": 2}, "no axis 2"),
        ({"existing_axis": 1}, "not frozen"),
        ({"existing_axis": 0}, "has 1 on axis 0"),
        ({"name": "n"}, "unused name"),
    ],
)
def test_mistakes(options, message):
    model = parse("(float[1,n] x, float[2,n] z) => (float[2,n] y) { y = Add(x, z) }")
    with pytest.raises(sw.ShardwrightError, match=message):
        sw.batch(model, **options)


def test_the_command_says_what_loops(tmp_path):
    model = model_of("float[3,4] x", LOOPED["NonZero"])
    onnx.save(model, source := tmp_path / "in.onnx")
    call = ("batch", source, "--input", "x", "-o", tmp_path / "out.onnx", "--force")
    assert "fall back to a loop" in shardwright(*call).out
    result = shardwright(*call, "--name", "N", "--json").json
    assert result["validation"]["passed"] and result["looped"]["NonZero"] == 1
    assert result["inputs"] == [{"name": "x", "type": "float32[N, 3, 4]"}]


@pytest.mark.real
@pytest.mark.parametrize("axis", [None, 0])
@pytest.mark.parametrize("name", ["resnet-frozen", "bert-frozen"])
def test_real_models_equal_stacking(tmp_path, name, axis):
    source, rng = real.path(name), np.random.default_rng(0)
    if name == "resnet-frozen":
        feeds = {"pixel_values": rng.normal(size=(3, 1, 3, 224, 224)).astype(np.float32)}
    else:
        mask = (np.arange(16) < ints(16, 9, 3)[:, None, None]).astype(np.int64)
        feeds = {"input_ids": rng.integers(0, 30000, (3, 1, 16)), "attention_mask": mask}
    calls = np.stack([reference(source, {k: v[i] for k, v in feeds.items()})[0] for i in range(3)])
    record = batch_with_record(source, existing_axis=axis)
    sw.save(record.model, tmp_path / "out.onnx")
    if axis == 0:
        feeds, calls = {k: v[:, 0] for k, v in feeds.items()}, calls[:, 0]
    assert_close(reference(tmp_path / "out.onnx", feeds), [calls])
    assert not record.batched.looped


@pytest.mark.real
def test_the_standard_node_tests():
    from tests.rules.batching_sweep import sweep

    failures = [(name, result) for name, result in sweep() if result.startswith("failed")]
    # onnxruntime spells some ops out, and only at fixed sizes.
    assert not [failure for failure in failures if "NOT_IMPLEMENTED" not in failure[1]]


@pytest.mark.real
@pytest.mark.parametrize("name", ["minilm", "minilm-int8", "smollm2-cache", "smollm2-int4"])
def test_real_models_with_symbolic_sizes(tmp_path, name):
    assert shardwright("batch", real.path(name), "-o", tmp_path / "out.onnx").code == 0
