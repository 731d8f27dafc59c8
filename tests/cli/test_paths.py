"""Paths that name the wrong thing, or that the system refuses."""

import gzip

import onnx
import pytest

from tests.support import parse, shardwright

LONG = "x" * 300


@pytest.mark.parametrize(
    "call",
    [
        ["partition", "model.onnx", "--devices", 2, "-o", LONG],
        ["convert", "model.onnx", "-o", f"{LONG}.onnx"],
        ["inspect", f"{LONG}.onnx"],
        ["validate", "model.onnx", LONG],
    ],
)
def test_a_name_that_is_too_long_gets_one_error(tmp_path, monkeypatch, call):
    monkeypatch.chdir(tmp_path)
    model = parse("(float[n,8] x) => (float[n,8] y) { y = MatMul(x, w) }", w=(8, 8))
    onnx.save(model, "model.onnx")
    outcome = shardwright(*call)
    assert outcome.code == 2 and outcome.err.startswith("error: ") and LONG in outcome.err
    assert [file.name for file in tmp_path.iterdir()] == ["model.onnx"]


@pytest.mark.parametrize(
    ("content", "kind"),
    [(b'{\n "version": 1}', "JSON"), (gzip.compress(b"model"), "gzip"), (b"\x89HDF\r\n", "Keras")],
    ids=["json", "gzip", "hdf5"],
)
def test_a_file_of_another_kind_is_named(tmp_path, content, kind):
    (path := tmp_path / "model.onnx").write_bytes(content)
    outcome = shardwright("inspect", path)
    assert outcome.code == 2 and kind in outcome.err
