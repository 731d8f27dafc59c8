import numpy as np
import onnx
import pytest

import shardwright as sw
from models import large
from shardwright.api import vouching
from shardwright.formats.onnx_writer import to_proto
from tests.support import assert_close, parse, random_feeds, reference, shardwright


def layer(i):
    return f"""
        ["/layer.{i}/mlp/MatMul"] m{i} = MatMul(h{i}, w{i})
        split{i} = Reshape(m{i}, heads)
        ["/layer.{i}/Softmax"] p{i} = Softmax(split{i})
        ["/layer.{i}/Reshape"] r{i} = Reshape(p{i}, whole)
        ["/layer.{i}/Mul"] g{i} = Mul(r{i}, gate)
        ["/layer.{i}/Add"] h{i + 1} = Add(h{i}, g{i})"""


def stack():
    """As exporters leave it: sizes and a mask computed once, and a node without a module."""
    text = f"""(float[batch,seq,8] x, float[batch,seq,1] mask) => (float[batch,seq,8] h3) {{
        whole = Shape(x)  b = Shape<end=1>(x)  s = Shape<start=1, end=2>(x)  rows = Mul(b, s)
        heads = Concat<axis=0>(rows, tail)
        gate = Sigmoid(mask)
        h0 = Tanh(x) {layer(0)} {layer(1)} {layer(2)} }}"""
    return parse(text, w0=(8, 8), w1=(8, 8), w2=(8, 8), tail=np.int64([2, 4]))


def names(values):
    return [value.name for value in values]


def assert_is_part(part, whole):
    onnx.checker.check_model(part, full_check=True)
    probed = onnx.ModelProto.FromString(whole.SerializeToString())
    probed.graph.output.extend([*part.graph.input, *part.graph.output])
    for sizes in {"batch": 2, "seq": 3}, {"batch": 1, "seq": 6}:
        results = reference(probed, random_feeds(whole, **sizes))
        values = dict(zip(names(probed.graph.output), results, strict=True))
        got = reference(part, {name: values[name] for name in names(part.graph.input)})
        assert_close(got, [values[name] for name in names(part.graph.output)])


@pytest.mark.parametrize(
    ("call", "inputs", "outputs", "weights"),
    [
        ({"inputs": "h1", "outputs": "h2"}, ["h1", "gate"], ["h2"], ["w1"]),
        ({"module": "layer.1"}, ["h1", "gate"], ["h2"], ["w1"]),
        ({"module": "/layer.1/mlp/"}, ["h1"], ["m1"], ["w1"]),
        ({"module": "1.mlp"}, ["h1"], ["m1"], ["w1"]),
        ({"module": "*.1.mlp"}, ["h1"], ["m1"], ["w1"]),
        ({"inputs": "layer.1", "outputs": "layer.2"}, ["h1", "gate"], ["h3"], ["w1", "w2"]),
        ({"inputs": ["h2", "mask"]}, ["h2", "mask"], ["h3"], ["w2"]),
        ({"outputs": "m0"}, ["x"], ["m0"], ["w0"]),
        ({"inputs": "h1", "outputs": "g[12]"}, ["h1", "gate"], ["g1", "g2"], ["w1", "w2"]),
        ({"inputs": "g1", "outputs": "h2"}, ["g1", "h1"], ["h2"], []),
    ],
)
def test_a_part_has_what_it_needs_and_no_more(call, inputs, outputs, weights):
    whole = stack()
    part = to_proto(sw.extract(whole, **call))
    assert (names(part.graph.input), names(part.graph.output)) == (inputs, outputs)
    assert names(part.graph.initializer) == weights
    assert part.graph.output[0].type.tensor_type.shape.dim[1].dim_param == "seq"
    assert_is_part(part, whole)


def test_a_weight_can_become_an_input():
    part = to_proto(sw.extract(stack(), ["h1", "w1"], "m1"))
    assert (names(part.graph.input), names(part.graph.initializer)) == (["h1", "w1"], [])


def test_the_command_says_what_it_added_and_repeats_itself(tmp_path):
    onnx.save(stack(), source := tmp_path / "model.onnx")
    for name in "a.onnx", "b.onnx":
        outcome = shardwright(
            "extract", source, "--from", "h1", "--to", "h2", "-o", tmp_path / name, "--json"
        )
        assert outcome.code == 0, outcome.err
    assert outcome.json["added_inputs"] == ["gate"] and "'gate'" in outcome.err
    assert outcome.json["validation"]["passed"]
    assert (tmp_path / "a.onnx").read_bytes() == (tmp_path / "b.onnx").read_bytes()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "nothing says what to extract"),
        (["--to", "gait"], "Did you mean 'gate'"),
        (["--module", "layer.7"], "Did you mean 'layer."),
        (["--from", "h2", "--to", "h1"], "not swapped"),
        (["--from", "h1", "--to", "h1"], "no node lies between"),
    ],
)
def test_a_wrong_call_writes_nothing(tmp_path, options, message):
    onnx.save(stack(), source := tmp_path / "model.onnx")
    outcome = shardwright("extract", source, "-o", tmp_path / "out.onnx", *options)
    assert outcome.code == 2 and message in outcome.err
    assert list(tmp_path.iterdir()) == [source]


def test_a_value_inside_a_branch_is_refused():
    text = """(float[2] x, bool c) => (float[2] y) {
        y = If(c) <then_branch = yes () => (float[2] p) { p = Neg(x) },
                   else_branch = no () => (float[2] q) { q = Abs(x) }> }"""
    with pytest.raises(sw.ShardwrightError, match="inside a branch"):
        sw.extract(parse(text), outputs="p")


@pytest.mark.parametrize("limit", [0, 1 << 31])
def test_one_layer_takes_only_its_own_weights(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(vouching, "_LARGE", limit)
    source = large.build(tmp_path / "model.onnx", 4 * 32 * 16**2, width=16)
    outcome = shardwright("extract", source, "--module", "layers.2", "-o", tmp_path / "part.onnx")
    assert outcome.code == 0, outcome.err
    assert ("generated inputs" in outcome.out) == (limit == 0)
    assert (tmp_path / "part.onnx.data").stat().st_size == 32 * 16**2
    assert_is_part(onnx.load(tmp_path / "part.onnx"), onnx.load(source))


def test_a_rank_that_cannot_be_inferred_is_taken_from_the_source():
    text = """(float[n,6] x, int64[k] s) => (float[a,b] y) <float[a,b] h> {
        h = Reshape(x, s)  y = Neg(h) }"""
    part = to_proto(sw.extract(parse(text), "h"))
    onnx.checker.check_model(part, full_check=True)
    assert reference(part, {"h": np.float32([[1, -2]])})[0].tolist() == [[-1, 2]]
