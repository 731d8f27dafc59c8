import numpy as np
import onnx
import pytest

import shardwright as sw
from shardwright.api.models import load_with_shapes
from shardwright.formats.onnx_writer import to_proto
from shardwright.graph.values import SHARDING
from shardwright.rules.opsets import convert_opset
from tests.rules.opsets import standard_cases
from tests.support import assert_close, parse, random_feeds, reference

TARGETS = (9, 10, 11, 12, 13, 17, 18, 21, 23)


def converted(model, opset):
    result = to_proto(sw.convert(model, opset=opset))
    assert {entry.domain: entry.version for entry in result.opset_import}[""] == opset
    onnx.checker.check_model(result, full_check=True)
    return result


def ints(*numbers):
    return np.array(numbers, np.int64)


def case(opset, nodes, rank, oldest=9, **weights):
    shape = ",".join(f"d{axis}" for axis in range(rank))
    text = f"(float[n,4,6,6] x) => (float[{shape}] y) {{ {nodes} }}".replace("float[]", "float")
    return pytest.param(parse(text, opset, **weights), oldest, id=f"{opset} {nodes[:48]}")


CASES = [
    case(11, "y = Softmax(x)", 4),
    case(11, "y = LogSoftmax<axis=-2>(x)", 4),
    case(11, "y = Hardmax<axis=2>(x)", 4),
    case(13, "y = Softmax<axis=1>(x)", 4),
    case(13, "y = Softmax(x)", 4),
    case(11, "y = ReduceSum<axes=[-1, 1], keepdims=0>(x)", 2),
    case(18, "y = ReduceMean(x, a)", 4, a=ints(-1)),
    case(18, "y = ReduceMax<keepdims=0>(x, a)", 0, a=ints()),
    case(18, "y = ReduceL1<noop_with_empty_axes=1>(x)", 4),
    case(11, "u = Unsqueeze<axes=[-1, 0]>(x)  y = Squeeze<axes=[0]>(u)", 5),
    case(13, "u = Unsqueeze(x, a)  y = Squeeze(u, a)", 4, a=ints(-2)),
    case(11, "a, b = Split<axis=1>(x)  y = Sub(a, b)", 4),
    case(11, "a, y = Split<axis=1, split=[1, 3]>(x)", 4),
    case(18, "a, y = Split<num_outputs=2>(x)", 4, 13),
    case(18, "a, b, c, y = Split<num_outputs=4, axis=0>(w)", 1, w=(7,)),
    case(9, "y = Slice<starts=[1], ends=[-1], axes=[2]>(x)", 4),
    case(13, "y = Slice(x, s, e, a, t)", 4, s=ints(1), e=ints(3), a=ints(-1), t=ints(1)),
    case(9, "y = Pad<pads=[0,0,1,0,0,0,0,2], value=1.5>(x)", 4),
    case(18, "y = Pad(x, p, v, a)", 4, p=ints(1, 0, 2, 3), v=np.float32(2), a=ints(-1, 1)),
    case(19, 'y = Pad<mode="wrap">(x, p)', 4, 11, p=ints(0, 0, 1, 2, 1, 0, 2, 3)),
    case(9, "y = Clip<min=-0.5>(x)", 4),
    case(13, "m = ReduceMean<keepdims=0>(x)  y = Clip(x, m)", 4),
    case(13, "y = Clip(x, a, b)", 4, a=np.float32(-1), b=np.float32(0.25)),
    case(9, "y, i = TopK<k=2>(x)", 4),
    case(11, "y, i = TopK(x, k)", 4, k=ints(2)),
    case(9, "y = Upsample(x, s)", 4, s=np.float32([1, 1, 1.5, 2])),
    case(9, 'y = Upsample<mode="linear">(x, s)', 4, s=np.float32([1, 1, 2, 2])),
    case(10, "y = Resize(x, s)", 4, 10, s=np.float32([1, 1, 0.7, 1.7])),
    case(18, 'y = Resize<axes=[3, 2], mode="linear">(x, , , s)', 4, 11, s=ints(9, 4)),
    case(18, "y = Resize<axes=[-1]>(x, , s)", 4, 11, s=np.float32([1.5])),
    case(9, "f = Flatten(x)  y = Scatter<axis=1>(f, i, u)", 2, i=ints([5, 0]), u=(1, 2)),
    case(10, "y = Dropout<ratio=0.3>(x)", 4),
    case(13, "y = Dropout(x, r)", 4, r=np.float32(0.3)),
    case(13, "f = Flatten<axis=3>(x)  y = Gemm(f, w)", 2, w=(6, 2)),
    case(15, "s = Shape<start=-3, end=-1>(x)  y = CastLike(s, x)", 1, 9),
    case(14, "y = Trilu<upper=0>(x, k)", 4, 11, k=np.int64(-1)),
    case(14, "y = HardSwish(x)", 4),
    case(16, 'y = GridSample<mode="bicubic">(w, g)', 4, 16, w=(1, 2, 4, 4), g=(1, 3, 3, 2)),
    case(20, 'y = GridSample<mode="linear">(w, g)', 4, 16, w=(1, 2, 4, 4), g=(1, 3, 3, 2)),
    case(17, "u = Unsqueeze(x, a)  y = DFT(u)", 5, 17, a=ints(-1)),
    case(20, "u = Unsqueeze(x, a)  y = DFT(u)", 5, 17, a=ints(-1)),
    case(17, "y = LayerNormalization<axis=2>(x, w, b)", 4, w=(6, 6), b=(6,)),
    case(20, 'y = Gelu<approximate="tanh">(x)', 4),
    case(20, "y = Gelu(x)", 4),
    case(21, "y = GroupNormalization<num_groups=2>(x, w, b)", 4, w=(4,), b=(4,)),
    case(23, "y = RMSNormalization(x, w)", 4, 11, w=(6,)),
    case(23, "y = Attention<is_causal=1>(x, x, x)", 4, 13),
    case(23, "y = RotaryEmbedding(q, c, s)", 4, 11, q=(2, 2, 3, 4), c=(2, 3, 2), s=(2, 3, 2)),
]


@pytest.mark.parametrize(("model", "oldest"), CASES)
def test_every_target_computes_the_same(model, oldest):
    feeds = random_feeds(model)
    expected = reference(model, feeds)
    for target in (target for target in TARGETS if target >= oldest):
        assert_close(reference(converted(model, target), feeds), expected)


@pytest.mark.parametrize("rows", [0, 2])
def test_a_zero_in_a_reshape_stays_a_size(rows):
    model = parse(
        """(float[n,3,4] x) => (float[4,3,n] y) {
            n = Shape<end=1>(x)
            shape = Concat<axis=0>(front, n)
            y = Reshape<allowzero=1>(x, shape)
        }""",
        front=ints(4, 3),
    )
    feeds = random_feeds(model, n=rows)
    assert_close(reference(converted(model, 13), feeds), reference(model, feeds))


def test_the_batched_scan_of_opset_8_goes_row_by_row():
    text = """(float[2,3] s, float[2,4,3] x) => (float[2,3] z, float[2,4,3] y) {
        z, y = Scan<num_scan_inputs=1, directions=[1], body=step (float[3] a, float[3] e)
            => (float[3] c, float[3] d) { c = Sub(e, a)  d = Tanh(c) }>("", s, x) }"""
    model = parse(text, 8)
    feeds = random_feeds(model)
    assert_close(reference(converted(model, 13), feeds), reference(model, feeds))


def test_layer_norm_survives_a_large_mean():
    model = parse("(float[2,8] x) => (float[2,8] y) { y = LayerNormalization(x, w) }", w=(8,))
    x = random_feeds(model)["x"] + np.float32(3000)
    exact = (x - x.mean(1, np.float64, keepdims=True)) / x.std(1, np.float64, keepdims=True)
    exact *= onnx.numpy_helper.to_array(model.graph.initializer[0])
    assert_close(reference(converted(model, 13), {"x": x}), [np.float32(exact)], 1e-3)


def test_narrow_integers_wrap_as_before():
    model = parse("(int8[3] x) => (int8[3] y) { y = Mul(x, x) }", 14)
    x = np.int8([100, -128, 7])
    assert_close(reference(converted(model, 13), {"x": x}), [x * x])


def test_bodies_are_converted_and_what_they_capture_is_kept():
    model = parse(
        """(float[n,4] x, bool c) => (float[n,4] y) {
            y = If(c) <then_branch = yes () => (float[n,4] p) { p = LayerNormalization(x, w) },
                       else_branch = no () => (float[n,4] q) { q = Gelu(x) }>
        }""",
        w=(4,),
    )
    for c in True, False:
        feeds = random_feeds(model) | {"c": np.array(c)}
        assert_close(reference(converted(model, 13), feeds), reference(model, feeds))


@pytest.mark.parametrize(
    ("body", "stays"),
    [("b = ReduceMean<axes=[1]>(a)", True), ("b = ReduceMean<axes: ints = @along>(a)", False)],
)
def test_functions_stay_unless_the_call_matters(body, stays):
    function = f'<domain: "local", opset_import: ["": 13]> Mean <along> (a) => (b) {{ {body} }}'
    text = "(float[2,3] x) => (float[2,1] y) { y = local.Mean<along=[1]>(x) }"
    model = parse(text, 13, functions=function)
    result, feeds = converted(model, 21), random_feeds(model)
    assert bool(result.functions) == stays
    assert_close(reference(result, feeds), reference(model, feeds))


def test_names_metadata_and_annotations_are_kept():
    proto = parse(
        "(float[2,3] x) => (float[2,1] y) { [mean] m = ReduceMean<axes=[1]>(x)  y = Neg(m) }", 11
    )
    proto.graph.node[0].metadata_props.add(key="origin", value="pool")
    model = load_with_shapes(proto)
    model.graph[0].outputs[0].meta[SHARDING] = "mark"
    convert_opset(model, 18)
    mean = model.graph[-2]
    assert (mean.name, mean.metadata_props["origin"]) == ("mean", "pool")
    assert (mean.outputs[0].name, mean.outputs[0].meta[SHARDING]) == ("m", "mark")
    assert {node.version for node in model.graph} == {18}


def test_an_impossible_target_lists_every_op():
    model = parse(
        """(float[1,1,4,4] x, float[1,2,2,2] g, int32[2] i, int64[1] a) => (float[1,1,2,2] y, int32[2] j, float[?,?,?,?] m) {
            [sample] y = GridSample(x, g)
            [first] k = BitwiseNot(i)
            [second] j = BitwiseNot(k)
            [mean] m = ReduceMean(x, a)
        }"""  # noqa: E501
    )
    with pytest.raises(sw.ShardwrightError) as refusal:
        sw.convert(model, opset=13)
    assert str(refusal.value).splitlines()[1:-1] == [
        "  GridSample: the op does not exist ('sample')",
        "  BitwiseNot: the op does not exist ('first' and 1 more)",
        "  ReduceMean: its 'axes' is computed at run time, and must be a constant ('mean')",
    ]


def test_an_opset_at_which_onnxruntime_lacks_the_op_is_refused():
    model = parse("(float[2] x) => (float[2] y) { y = RandomNormalLike<seed=1.0>(x) }", 15)
    feeds = random_feeds(model)
    for target in 21, 22:
        try:
            result = converted(model, target)
        except sw.ShardwrightError as refusal:
            assert target == 22 and "RandomNormalLike: onnxruntime has no kernel" in str(refusal)
        else:
            assert_close(reference(result, feeds), reference(model, feeds))


@pytest.mark.parametrize("opset", [-1, 0, 8, 1000])
def test_a_target_out_of_range_is_refused(opset):
    with pytest.raises(sw.ShardwrightError, match="Choose one from 9 to"):
        sw.convert(parse("(float[2] x) => (float[2] y) { y = Neg(x) }"), opset=opset)


def test_the_ir_version_rises_only_as_the_opset_needs():
    model = parse("(float[2] x) => (float[2] y) { y = Neg(x) }", 11)
    model.ir_version = 6
    assert [converted(model, opset).ir_version for opset in (9, 11, 13, 21)] == [6, 6, 7, 10]


@pytest.mark.real
@pytest.mark.parametrize("target", [13, 17])
def test_the_standards_cases_are_right_or_refused(target):
    ours, theirs = (
        {case.name: standard_cases.judge(case, target, convert) for case in standard_cases.cases()}
        for convert in (standard_cases.ours, standard_cases.theirs)
    )
    assert [name for name, outcome in ours.items() if outcome in ("wrong", "unloadable")] == []
    assert [*ours.values()].count("right") > [*theirs.values()].count("right")
