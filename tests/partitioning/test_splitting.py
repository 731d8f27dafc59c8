"""Hand-written plans on small models: the numbers, and the collectives that they cost."""

import numpy as np
import pytest

import shardwright as sw
from models import tiny
from shardwright.formats.plans import Plan
from shardwright.sharding.mesh import Mesh
from tests.splitting import assert_same_when_split, kinds
from tests.support import parse

TP = {"tp": 2}
PRODUCT = "(float[6,8] x, float[8,4] w) => (float[6,4] y) { y = MatMul(x, w) }"


@pytest.mark.parametrize(
    ("shard", "expected"),
    [
        ({"w": "tp, _"}, ["all_reduce"]),
        ({"w": "_, tp"}, []),
        ({"x": "tp, _"}, []),
        ({"y": "_, tp"}, []),
        ({"w": "_, tp", "y": "_, _"}, ["all_gather"]),
        ({"w": "tp, _", "x": "_, tp", "y": "tp, _"}, ["reduce_scatter"]),
        ({"x": "tp, _", "w": "tp, _"}, ["all_gather"]),
        ({"w": "(8:tp[8,0]), _"}, ["all_reduce"]),
        ({"w": "(8:tp[0:5,3:8]), _"}, ["all_gather"]),
    ],
)
def test_a_product(shard, expected):
    assert kinds(assert_same_when_split(parse(PRODUCT), mesh=TP, shard=shard)) == expected


def test_moving_an_axis_to_another_dimension_is_an_all_to_all():
    model = parse("(float[n,6] x) => (float[n,6] y) { y = Relu(x) }")
    shard = {"x": "tp, _", "y": "_, tp"}
    parts = assert_same_when_split(model, sizes=[{}, {"n": 1}], mesh={"tp": 3}, shard=shard)
    assert kinds(parts) == ["all_to_all"]


def test_a_reshard_involves_only_the_axes_that_it_must():
    model = parse("(float[n,6] x) => (float[n,6] y) { y = Relu(x) }")
    mesh = {"dp": 2, "tp": 2}
    parts = assert_same_when_split(model, mesh=mesh, shard={"x": "dp+tp, _", "y": "dp, _"})
    assert [(step.kind, step.axes) for step in parts.collectives] == [("all_gather", ["tp"])]
    assert not assert_same_when_split(
        model, mesh=mesh, shard={"x": "dp, _", "y": "dp+tp, _"}
    ).collectives


def test_an_annotated_output_splits_the_weights_before_it():
    model = parse("(float[3,8] x) => (float[3,64] y) { h = MatMul(x, w)  y = Relu(h) }", w=(8, 64))
    parts = assert_same_when_split(model, mesh=TP, shard={"y": "_, tp"})
    assert [device.weight_bytes for device in parts.summary.devices] == [1024, 1024]


def test_a_value_is_not_split_for_one_reader_if_another_needs_it_whole():
    model = parse(
        "(float[4,4] x) => (float[4,4] y, float d) { h = Tanh(x)  y = Relu(h)  d = Det(h) }"
    )
    assert not assert_same_when_split(model, mesh=TP, shard={"y": "tp, _"}).collectives


def test_partial_sums_are_added_before_one_reduction_and_a_bias_counts_once():
    model = parse(
        """(float[3,8] x) => (float[3,4] y) {
            p = MatMul(x, u)  q = MatMul(x, v)  biased = Add(p, b)  y = Sub(biased, q)
        }""",
        u=(8, 4),
        v=(8, 4),
        b=(4,),
    )
    parts = assert_same_when_split(model, mesh={"tp": 3}, shard={"u": "tp, _", "v": "tp, _"})
    assert [(step.kind, step.value) for step in parts.collectives] == [("all_reduce", "y")]


def test_a_sum_is_reduced_where_it_is_smallest():
    model = parse(
        "(float[6,8] x) => (float[1,1] y) { p = MatMul(x, w)  y = ReduceSum(p) }", w=(8, 4)
    )
    parts = assert_same_when_split(model, mesh=TP, shard={"w": "tp, _"})
    assert [step.bytes for step in parts.collectives] == [4]


def test_a_bias_is_added_even_if_the_first_device_has_no_share():
    model = parse("(float[3,8] x) => (float[3,4] y) { y = Gemm(x, w, b) }", w=(8, 4), b=(4,))
    assert_same_when_split(model, mesh={"tp": 3}, shard={"w": "(8:tp[0,5,3]), _"})


def test_an_op_without_a_rule_gets_whole_operands_and_the_summary_says_so():
    model = parse("(float[6] x) => (int64[1,k] y) { r = Relu(x)  y = NonZero(r) }")
    parts = assert_same_when_split(model, mesh=TP, shard={"x": "tp"})
    assert [(whole.reason, whole.values) for whole in parts.summary.whole] == [
        ("gathered: NonZero has no rule", ("r",))
    ]


def test_a_size_that_the_data_decides_leaves_the_other_dimensions_free():
    model = parse(
        """(float[9,4] x, bool[9] keep) => (float[k,2,3] y) <int64[3] to = {-1, 2, 3}> {
            rows = Compress<axis=0>(x, keep)  h = MatMul(rows, w)  y = Reshape(h, to)
        }""",
        w=(4, 6),
    )
    assert not assert_same_when_split(model, mesh=TP, shard={"w": "_, tp"}).collectives


def test_two_symbols_that_broadcast_are_not_taken_to_be_equal():
    model = parse("(float[n] a, float[m] b) => (float[k] y) { y = Add(a, b) }")
    sizes = [{"n": 1, "m": 4}, {"n": 4, "m": 1}, {"n": 3, "m": 3}]
    assert_same_when_split(model, sizes=sizes, mesh=TP, shard={"a": "tp", "y": "tp"})


def test_the_shape_of_a_split_value_is_the_whole_shape():
    model = parse(
        "(float[n,6] x) => (int64[2] s, int64 c) { r = Relu(x)  s = Shape(r)  c = Size(r) }"
    )
    assert not assert_same_when_split(model, mesh={"a": 2, "b": 2}, shard={"x": "a, b"}).collectives


def test_an_input_that_is_also_an_output_and_a_weight_that_is_one():
    model = parse("(float[n] x) => (float[] x, float[4] w) { unused = Neg(x) }", w=(4,))
    assert_same_when_split(model, mesh=TP, shard={"x": "tp", "w": "tp"})


def test_every_device_sees_the_same_random_draw(tmp_path):
    model = parse("""(float[4,8] x) => (float[4,8] noise, float[4,8] y) {
        noise = RandomNormalLike(x)  y = Add(x, noise)
    }""")
    sw.partition(model, mesh={"a": 2, "b": 2}, shard={"y": "a, b"}).save(tmp_path / "out")
    outputs = sw.run(tmp_path / "out", {"x": np.zeros((4, 8), np.float32)})
    np.testing.assert_array_equal(outputs["y"], outputs["noise"])
    assert len(np.unique(outputs["y"])) == 32


def test_strings_split_and_sequences_pass_through():
    model = parse("""(string[n] s, float[n] x) => (string[n] t, float[k] y) {
        t = StringConcat(s, s)
        pair = SequenceConstruct(x, x)  y = ConcatFromSequence<axis=0>(pair)
    }""")
    feeds = {"s": np.array(["a", "bc", "déf"], object), "x": np.arange(3, dtype=np.float32)}
    assert_same_when_split(model, feeds, mesh=TP, shard={"s": "tp", "t": "_", "x": "tp"})


def test_local_functions_are_inlined():
    functions = """<domain: "local", opset_import: ["": 20]>
        Dense <slope> (x, w) => (y) { h = MatMul(x, w)  y = LeakyRelu<alpha: float = @slope>(h) }"""
    model = parse(
        "(float[3,8] x) => (float[3,4] y) { y = local.Dense<slope=0.3>(x, w) }",
        functions=functions,
        w=(8, 4),
    )
    assert not assert_same_when_split(model, mesh=TP, shard={"w": "_, tp"}).collectives


def test_a_model_of_an_old_opset():
    model = parse("(float[3,8] x) => (float[3,4] y) { y = Gemm(x, w, b) }", 8, w=(8, 4), b=(4,))
    del model.opset_import[1:]
    assert_same_when_split(model, mesh=TP, shard={"w": "tp, _"})


CALLS = [tiny.tokens(3, 7), tiny.tokens(1, 1), tiny.tokens(4, 2)]


@pytest.mark.parametrize("devices", [2, 3, 4])
@pytest.mark.parametrize(
    "options", [{}, {"fused": True}, {"heads": 8, "kv_heads": 4, "fused": True}]
)
def test_a_transformer_splits_with_two_all_reduces_a_layer(devices, options):
    model = tiny.transformer(**options)
    parts = assert_same_when_split(model, *CALLS, devices=devices)
    assert len(parts.collectives) <= 2 * 2 + 1
    whole = sum(len(weight.raw_data) for weight in model.graph.initializer)
    assert sum(device.weight_bytes for device in parts.summary.devices) < 1.2 * whole


def test_batch_by_heads_on_a_two_by_two_mesh():
    shard = {"input_ids": "dp, _", "*.attention.q.weight": "_, tp", "*.up.weight": "_, tp"}
    parts = assert_same_when_split(tiny.transformer(), *CALLS, mesh={"dp": 2, "tp": 2}, shard=shard)
    assert [(step.kind, step.axes) for step in parts.collectives] == [("all_reduce", ["tp"])] * 4


def test_stages_send_what_crosses_and_combine_with_tensor_parallelism():
    stages = {"layers.0.*": 0, "layers.1.*": 1}
    parts = assert_same_when_split(
        tiny.transformer(), *CALLS, plan=Plan(Mesh.of("pp=2"), {}, stages)
    )
    assert set(kinds(parts)) == {"send"}
    assert [device.segments for device in parts.summary.devices] == [1, 1]
    plan = Plan(Mesh.of("pp=2,tp=2"), {"*.up.weight": "_, tp"}, stages)
    assert (
        kinds(assert_same_when_split(tiny.transformer(), *CALLS, plan=plan)).count("all_reduce")
        == 2
    )


@pytest.mark.parametrize(
    ("stages", "reductions"),
    [({"a": 0, "b": 1, "y": 1}, 2), ({"a": 1, "b": 1, "y": 0}, 2), ({"a": 1, "b": 1, "y": 1}, 1)],
)
def test_a_sum_stays_unreduced_only_within_its_stage(stages, reductions):
    model = parse(
        "(float[3,8] x) => (float[3,4] y) { a = MatMul(x, w)  b = MatMul(x, v)  y = Add(a, b) }",
        w=(8, 4),
        v=(8, 4),
    )
    plan = Plan(Mesh.of("pp=2,tp=2"), {"w": "tp, _", "v": "tp, _"}, stages)
    assert kinds(assert_same_when_split(model, plan=plan)).count("all_reduce") == reductions


def test_the_mean_of_no_rows_is_what_onnxruntime_gives():
    model = parse("(float[n,8] x) => (float[1,1] y) { y = ReduceMean(x) }")
    assert_same_when_split(model, sizes=[{"n": 0}, {"n": 3}], mesh=TP, shard={"x": "tp, _"})


def test_a_nameless_dimension_is_not_taken_for_one_with_a_like_name():
    model = parse(
        "(float[?] x, float[x_0] u) => (float[?] y, float[?] z) { y = Neg(x) z = Neg(u) }"
    )
    feeds = {"x": np.ones(3, np.float32), "u": np.ones(5, np.float32)}
    assert_same_when_split(model, feeds, mesh=TP, shard={"x": "tp"})


@pytest.mark.parametrize("op", ["ReduceSum", "ReduceMean", "ReduceMax", "Softmax"])
@pytest.mark.parametrize("second", ["m", "4"])
def test_a_joined_dimension_whose_parts_run_out_of_rows_on_different_devices(op, second):
    model = parse(f"""(float[n] a, float[{second}] b) => (float[k] y) {{
        both = Concat<axis=0>(a, b)  y = {op}(both)
    }}""")
    sizes = [{"n": 1, "m": 4}, {"n": 4, "m": 1}]
    assert_same_when_split(model, sizes=sizes, mesh={"tp": 3}, shard={"a": "tp", "b": "tp"})
