"""What other tools have lost or spoiled on the way through a file."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import shardwright as sw
from models import large
from shardwright.formats import onnx_writer
from tests.support import assert_close, parse, random_feeds, reference, shardwright

STORAGE = [[], ["--external-data"], ["--single-file"]]
CHANGES = [[], ["--external-data"], ["--opset", 21], ["--opset", 13], ["--fix-dim", "n=5"]]


def convert(source, output, *options):
    outcome = shardwright("convert", source, "-o", output, "--force", *options)
    assert outcome.code == 0, outcome.err
    return output


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def with_external_data(folder):
    model = parse("(float[n,40] x) => (float[n,40] y) { y = MatMul(x, w) }", w=(40, 40))
    feeds = random_feeds(model)
    expected = reference(model, feeds)
    path = folder / "model.onnx"
    onnx.save(model, path, save_as_external_data=True, location="model.onnx.data")
    return path, feeds, expected


@pytest.mark.parametrize("options", CHANGES)
def test_weights_read_only_in_bodies_are_kept(tmp_path, options):
    text = """(float[n,40] x, bool c) => (float[n,40] y) {
        outer = Tanh(x)
        y = Loop(two, yes, x) <body = turn (int64 i, bool go, float[n,40] v)
                => (bool on, float[n,40] next) {
            on = Identity(go)
            next = If(c) <then_branch = a () => (float[n,40] p) { p = MatMul(v, w) },
                          else_branch = b () => (float[n,40] q) { q = MatMul(outer, inner) }>
        }>
    }"""
    model = parse(text, 17, two=np.int64(2), yes=np.array(True), w=(40, 40), inner=(40, 40))
    branch = model.graph.node[1].attribute[0].g.node[1].attribute[1].g
    branch.initializer.append(model.graph.initializer.pop())
    onnx.save(model, tmp_path / "model.onnx")
    output = convert(tmp_path / "model.onnx", tmp_path / "out.onnx", *options)
    onnx.checker.check_model(output, full_check=True)
    for c in True, False:
        feeds = random_feeds(model) | {"c": np.array(c)}
        assert_close(reference(output, feeds), reference(model, feeds))


@pytest.mark.parametrize("options", [*CHANGES, ["--ir-version", 7], ["--float16"]])
@pytest.mark.parametrize("suffix", [".onnx", ".onnxtxt"])
def test_nested_functions_with_references_are_kept_or_inlined(tmp_path, options, suffix):
    header = '<domain: "local", opset_import: ["": 17, "local": 1]>'
    functions = f"""
        {header} Inner <slope: float = 0.5, along> (a) => (b) {{
            r = LeakyRelu<alpha: float = @slope>(a)
            b = ReduceMean<axes: ints = @along>(r) }}
        {header} Outer <leak> (a) => (b) {{
            first = local.Inner<slope: float = @leak, along = [1]>(a)
            second = local.Inner<along = [0]>(a)
            b = Add(first, second) }}"""
    text = "(float[n,4] x) => (float[n,4] y) { y = local.Outer<leak = 0.1>(x) }"
    model = parse(text, 17, functions=functions)
    onnx.save(model, tmp_path / "model.onnx")
    between = convert(tmp_path / "model.onnx", tmp_path / f"between{suffix}")
    output, feeds = convert(between, tmp_path / "out.onnx", *options), random_feeds(model)
    onnx.checker.check_model(output, full_check=True)
    tolerance = 1e-2 if "--float16" in options else 1e-5
    assert_close(reference(output, feeds), reference(model, feeds), tolerance)


@pytest.mark.parametrize("external_data", [True, False])
def test_saving_twice_gives_the_same_bytes(tmp_path, external_data):
    model = sw.load(with_external_data(tmp_path)[0])
    output = tmp_path / "out" / "model.onnx"
    sw.save(model, output, external_data=external_data)
    first = contents(output.parent)
    sw.save(model, output, external_data=external_data)
    assert contents(output.parent) == first
    sw.save(sw.load(output), output)
    assert contents(output.parent) == first


@pytest.mark.parametrize("external_data", [None, True, False])
def test_saving_over_the_source_keeps_the_weights(tmp_path, external_data):
    path, feeds, expected = with_external_data(tmp_path)
    loaded = sw.load(path)
    for _ in range(2):
        sw.save(sw.convert(path, opset=13), path, external_data=external_data)
        assert_close(reference(path, feeds), expected, 0)
    assert (tmp_path / "model.onnx.data").stat().st_size == 40 * 40 * 4
    sw.save(loaded, tmp_path / "earlier.onnx")
    assert_close(reference(tmp_path / "earlier.onnx", feeds), expected, 0)


def test_a_renamed_source_does_not_lose_its_data_file(tmp_path):
    path, feeds, expected = with_external_data(tmp_path)
    renamed = path.rename(tmp_path / "original.onnx")
    assert shardwright("convert", renamed, "-o", path, "--float16", "--force").code == 2
    assert shardwright("extract", renamed, "--to", "y", "-o", path, "--force").code == 2
    assert_close(reference(renamed, feeds), expected, 0)


@pytest.mark.parametrize("call", [["convert", "--float16"], ["extract", "--to", "y"]])
def test_a_command_does_not_replace_its_source(tmp_path, call):
    path, _, _ = with_external_data(tmp_path)
    before = contents(tmp_path)
    outcome = shardwright(*call, path, "-o", path, "--force")
    assert outcome.code == 2 and contents(tmp_path) == before


def test_weights_too_large_for_one_file_go_outside_unasked(tmp_path, monkeypatch):
    model = parse("(float[n,40] x) => (float[n,40] y) { y = MatMul(x, w) }", w=(40, 40))
    onnx.save(model, source := tmp_path / "model.onnx")
    monkeypatch.setattr(onnx_writer, "LARGEST_FILE", 4000)
    convert(source, tmp_path / "out.onnx")
    assert (tmp_path / "out.onnx.data").stat().st_size == 6400
    refused = shardwright("convert", source, "-o", tmp_path / "one.onnx", "--single-file")
    assert refused.code == 2 and "2 GB" in refused.err


@pytest.mark.real
def test_a_model_over_2_gb(tmp_path):
    source = large.build(tmp_path / "model.onnx", 2.2e9)
    output = convert(source, tmp_path / "out.onnx", "--opset", 13)
    feeds = {"x": np.random.default_rng(0).standard_normal((2, 2048), np.float32)}
    assert_close(reference(output, feeds), reference(source, feeds), 0)
    assert shardwright("convert", source, "-o", tmp_path / "one.onnx", "--single-file").code == 2
    for file in tmp_path.iterdir():
        file.unlink()


NARROW = ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "int4", "uint4"]


@pytest.mark.parametrize("options", [*STORAGE, ["--opset", 23], ["--float16"]])
@pytest.mark.parametrize("count", [7, 4099])
def test_narrow_types_keep_every_bit(tmp_path, options, count):
    rng, weights = np.random.default_rng(0), {}
    for name in NARROW:
        dtype = np.dtype(getattr(ml_dtypes, name))
        bits = rng.integers(0, 16 if "int4" in name else 256, count * dtype.itemsize, np.uint8)
        weights[f"w_{name}"] = bits.view(dtype)
    outputs = ", ".join(f"float[{count}] y_{name}" for name in NARROW)
    nodes = " ".join(f"y_{name} = Cast<to=1>(w_{name})" for name in NARROW)
    model = parse(f"() => ({outputs}) {{ {nodes} }}", 21, **weights)
    onnx.save(model, tmp_path / "model.onnx")
    output = convert(tmp_path / "model.onnx", tmp_path / "out.onnx", "--no-validate", *options)
    before, after = (
        {w.name: (w.data_type, list(w.dims), w.raw_data) for w in m.graph.initializer}
        for m in (model, onnx.load(output))
    )
    assert after == before
