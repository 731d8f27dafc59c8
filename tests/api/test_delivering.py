import pytest

import shardwright as sw
from shardwright.api.delivering import save_validated
from tests.support import parse


def model(body="y = MatMul(x, w)"):
    return parse(f"(float[n,32] x) => (float[n,32] y) {{ {body} }}", w=(32, 32))


def test_a_wrong_result_replaces_nothing(tmp_path):
    path = tmp_path / "out.onnx"
    assert save_validated(model(), model(), path, force=False).passed
    before = path.read_bytes()
    with pytest.raises(sw.ShardwrightError, match="first divergence") as caught:
        save_validated(model(), model("y = Relu(x)"), path, force=True, external_data=True)
    assert caught.value.exit_code == 1 and not caught.value.report.passed
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == before


def test_a_partition_and_a_reference_of_the_callers(tmp_path):
    parts = sw.partition(model(), mesh={"tp": 2}, shard={"w": "tp, _"})
    assert save_validated(model(), parts, tmp_path / "parts", force=False).passed
    negated, options = model("y = Neg(x)"), {"expect": lambda feeds: {"y": -feeds["x"]}}
    assert save_validated(model(), negated, tmp_path / "a.onnx", force=False, **options).passed
    assert (
        save_validated(model(), negated, tmp_path / "b.onnx", force=False, validate=False) is None
    )


def test_the_sources_data_file_is_protected(tmp_path):
    sw.save(model(), tmp_path / "a.onnx", external_data=True)
    source = (tmp_path / "a.onnx").rename(tmp_path / "source.onnx")
    with pytest.raises(sw.ShardwrightError, match="holds the weights"):
        save_validated(source, sw.load(source), tmp_path / "a.onnx", force=True)
    with pytest.raises(sw.ShardwrightError, match="would replace the input"):
        save_validated(source, sw.load(source), source, force=True)


def test_a_constant_model_is_written_with_a_warning(tmp_path):
    constant = model("y = Sub(x, x)")
    report = save_validated(constant, constant, tmp_path / "out.onnx", force=False)
    assert "shows nothing" in report.notes[0]
