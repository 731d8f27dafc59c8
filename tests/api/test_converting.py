import numpy as np
import onnx
import pytest

import shardwright as sw
from models import real
from shardwright.formats.onnx_writer import to_proto
from tests.support import assert_close, parse, random_feeds, reference, shardwright

HEADS = """(float[batch,seq,8] x) => (float[batch,seq,2,4] y, float["batch*seq",8] rows) {
    front = Shape<end=2>(x)
    target = Concat<axis=0>(front, heads)
    y = Reshape(x, target)
    rows = Flatten<axis=2>(x)
}"""


def heads():
    return parse(HEADS, heads=np.int64([2, 4]))


def shapes(model):
    values = [*model.graph.input, *model.graph.output]
    return [[d.dim_param or d.dim_value for d in v.type.tensor_type.shape.dim] for v in values]


def test_fixing_every_size_folds_the_shape_arithmetic():
    model = heads()
    fixed = to_proto(sw.convert(model, fix_dim={"batch": 2, "seq": 3}))
    assert shapes(fixed) == [[2, 3, 8], [2, 3, 2, 4], [6, 8]]
    assert {node.op_type for node in fixed.graph.node} <= {"Constant", "Reshape", "Flatten"}
    feeds = random_feeds(model, batch=2, seq=3)
    assert_close(reference(fixed, feeds), reference(model, feeds))
    assert model == heads()


def test_the_other_sizes_stay_symbolic():
    model = heads()
    fixed = to_proto(sw.convert(model, fix_dim={"batch": 2}, rename_dim={"seq": "length"}))
    assert shapes(fixed) == [[2, "length", 8], [2, "length", 2, 4], ["2*length", 8]]
    for seq in 1, 7:
        feeds = random_feeds(model, batch=2, seq=seq)
        assert_close(reference(fixed, feeds), reference(model, feeds))


def test_an_output_that_cannot_be_inferred_is_fixed_by_its_name():
    text = "(float[n,3] x, int64[2] s) => (float[n,3] y) { y = Reshape(x, s) }"
    assert shapes(to_proto(sw.convert(parse(text), fix_dim={"n": 2})))[-1] == [2, 3]


def test_names_can_be_swapped():
    swapped = to_proto(sw.convert(heads(), rename_dim={"batch": "seq", "seq": "batch"}))
    assert shapes(swapped)[:2] == [["seq", "batch", 8], ["seq", "batch", 2, 4]]


def test_a_nameless_dimension_answers_to_its_input_and_axis():
    model = parse("(float[?,?] x) => (float[?,?] y) { y = Neg(x) }")
    result = to_proto(sw.convert(model, fix_dim={"x_0": 3}, rename_dim={"x_1": "width"}))
    assert shapes(result)[0] == [3, "width"] and shapes(result)[1][0] == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--fix-dim", "bacth=2", "--rename-dim", "sq=n"], "mean 'batch'?"),
        (["--fix-dim", "bacth=2", "--rename-dim", "sq=n"], "mean 'seq'?"),
        (["--fix-dim", "batch"], "needs two sides"),
        (["--fix-dim", "batch=-1"], "size of 0 or more"),
        (["--fix-dim", "batch=1", "--fix-dim", "batch=2"], "twice"),
        (["--fix-dim", "batch=1", "--dim", "batch=2"], "disagree"),
        (["--fix-dim", "batch*seq=4"], "only an output"),
        (["--rename-dim", "batch=3"], "use --fix-dim"),
        (["--keep-float32", "*"], "without --float16"),
        (["--external-data", "--single-file"], "contradict"),
        (["--ir-version", "99"], "no IR version 99"),
    ],
)
def test_a_wrong_call_writes_nothing(tmp_path, options, message):
    onnx.save(heads(), source := tmp_path / "model.onnx")
    outcome = shardwright("convert", source, "-o", tmp_path / "out.onnx", *options)
    assert (outcome.code, outcome.out) == (2, "") and message in outcome.err
    assert list(tmp_path.iterdir()) == [source]


def test_the_command_combines_options_and_validates(tmp_path):
    onnx.save(heads(), source := tmp_path / "model.onnx")
    options = ["--opset", 13, "--ir-version", 7, "--fix-dim", "batch=4", "--rename-dim", "seq=n"]
    outcome = shardwright("convert", source, "-o", tmp_path / "out.onnx", "--json", *options)
    assert outcome.code == 0, outcome.err
    assert (outcome.json["opset"], outcome.json["ir_version"]) == (13, 7)
    assert outcome.json["inputs"] == [{"name": "x", "type": "float32[4, n, 8]"}]
    assert outcome.json["validation"]["passed"]
    assert shardwright("convert", source, "-o", tmp_path / "out.onnx").code == 2
    assert shardwright("convert", source, "-o", tmp_path / "out.onnx", "--force").code == 0


def test_a_source_that_onnxruntime_refuses_is_compared_with_onnx_reference(tmp_path):
    model = parse("(float[2,3] x) => (float[2,3] y) { y = Add<broadcast=1>(x, w) }", 6, w=(3,))
    onnx.save(model, source := tmp_path / "model.onnx")
    outcome = shardwright("convert", source, "-o", tmp_path / "out.onnx", "--opset", 13)
    assert outcome.code == 0 and "onnx.reference" in outcome.out, outcome.err
    feeds, w = random_feeds(model), onnx.numpy_helper.to_array(model.graph.initializer[0])
    assert_close(reference(tmp_path / "out.onnx", feeds), [feeds["x"] + w])


def test_text_and_back_keeps_the_versions_and_the_numbers(tmp_path):
    model = parse("(float[n,30] x) => (float[n,20] y) { y = MatMul(x, w) }", 14, w=(30, 20))
    model.ir_version = 7
    onnx.save(model, tmp_path / "a.onnx")
    assert shardwright("convert", tmp_path / "a.onnx", "-o", tmp_path / "b.onnxtxt").code == 0
    assert shardwright("convert", tmp_path / "b.onnxtxt", "-o", tmp_path / "c.onnx").code == 0
    back, feeds = onnx.load(tmp_path / "c.onnx"), random_feeds(model)
    assert (back.ir_version, back.opset_import[0].version) == (7, 14)
    assert_close(reference(back, feeds), reference(model, feeds), 0)


@pytest.mark.parametrize("version", [3, 7, 8])
def test_an_older_ir_version_inlines_functions_if_it_must(version):
    function = '<domain: "local", opset_import: ["": 13]> Twice (a) => (b) { b = Add(a, a) }'
    text = "(float[2] x) => (float[2] y) { t = local.Twice(x)  y = Mul(t, w) }"
    model = parse(text, 13, functions=function, w=(2,))
    result, feeds = to_proto(sw.convert(model, ir_version=version)), random_feeds(model)
    onnx.checker.check_model(result, full_check=True)
    assert (result.ir_version, bool(result.functions)) == (version, version >= 8)
    assert_close(reference(result, feeds), reference(model, feeds))


def test_an_impossible_ir_version_lists_every_type():
    text = """(float[2] x) => (float8e4m3fn[2] a, int4[2] b, bfloat16[2] c) {
        a = Cast<to=17>(x)  b = Cast<to=22>(x)  c = Cast<to=16>(x) }"""
    with pytest.raises(sw.ShardwrightError) as refusal:
        sw.convert(parse(text, 21), ir_version=8)
    assert str(refusal.value).splitlines()[1:-1] == [
        "  float8e4m3fn needs IR version 9 ('a')",
        "  int4 needs IR version 10 ('b')",
    ]


ALWAYS = ["minilm", "bert", "gpt2", "resnet"]
OTHERS = ["smollm2", "smollm2-cache", "vit", "whisper", "piper", "kokoro", "silero"]


@pytest.mark.real
@pytest.mark.parametrize("opset", [13, 17, 21, 23])
@pytest.mark.parametrize("name", ALWAYS + OTHERS)
def test_real_models_convert_or_list_their_blockers(tmp_path, name, opset):
    outcome = shardwright("convert", real.path(name), "-o", tmp_path / "m.onnx", "--opset", opset)
    if name in ALWAYS:
        assert outcome.code == 0, outcome.err
        onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
    else:
        assert outcome.code == 0 or f"cannot convert to opset {opset}. At that" in outcome.err
    for file in tmp_path.iterdir():
        file.unlink()


@pytest.mark.real
@pytest.mark.parametrize("name", ["minilm", "bert", "gpt2"])
def test_real_models_in_float16(tmp_path, name):
    source, output = real.path(name), tmp_path / "model.onnx"
    outcome = shardwright("convert", source, "-o", output, "--float16")
    assert outcome.code == 0, outcome.err
    after, before = (sum(f.stat().st_size for f in p.parent.iterdir()) for p in (output, source))
    assert after <= 0.51 * before
    ids = np.random.default_rng(0).integers(1000, 20000, (4, 12))
    mask = np.int64([[1] * 12, [1] * 4 + [0] * 8, [0] * 8 + [1] * 4, [0] * 12])
    feeds = {"input_ids": ids, "attention_mask": mask}
    feeds |= {"token_type_ids": 0 * ids} if name == "minilm" else {}
    (got,), (want,) = reference(output, feeds), reference(source, feeds)
    assert np.isfinite(got).all()
    assert_close([got[mask == 1]], [want[mask == 1]], 2e-2)
