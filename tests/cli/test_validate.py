import shlex
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest

from tests.support import parse, reference, shardwright

TEXT = "(float[n,4] x) => (float[n,4] y) {{ m = MatMul(x, w) h = {}(m) y = Neg(h) }}"
X = np.random.default_rng(0).normal(size=(3, 4)).astype(np.float32)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    for name, op in (("right.onnx", "Relu"), ("wrong.onnx", "Abs")):
        model = parse(TEXT.format(op), w=(4, 4))
        model.graph.node[1].name = "/block/act/<Op & \x1b>"
        onnx.save(model, name)


def test_a_pass_leaves_nothing_behind(tmp_path):
    assert shardwright("validate", "right.onnx").code == 0
    outcome = shardwright("validate", "right.onnx", "right.onnx", "--json", "--dim", "n=1..9")
    assert outcome.code == 0
    assert outcome.json["passed"] and outcome.json["first_divergence"] is None
    assert outcome.json["outputs"][0]["max_abs_error"] == 0
    assert len(list(tmp_path.iterdir())) == 2


def test_a_mismatch_is_located_and_can_be_rerun(tmp_path):
    outcome = shardwright("validate", "right.onnx", "wrong.onnx", "--json", "--reproducer", "a b")
    assert outcome.code == 1
    found = outcome.json["first_divergence"]
    assert (found["value"], found["module"]) == ("h", "block.act")
    assert [n.op_type for n in onnx.load("a b/subgraph.onnx").graph.node] == ["Abs"]
    commands = (tmp_path / "a b/rerun.sh").read_text().splitlines()
    assert commands[0] == outcome.json["reproducer"]
    assert [shardwright(*shlex.split(line)[1:]).code for line in commands] == [1, 1]
    assert shardwright("validate", "right.onnx", "wrong.onnx", "--atol", 1000).code == 0


def test_names_stay_text_in_the_table_and_in_junit():
    for _ in range(2):
        outcome = shardwright("validate", "right.onnx", "wrong.onnx", "--junit", "out.xml")
        assert outcome.code == 1
    assert "first divergence: 'h'" in outcome.out and "\x1b" not in outcome.out
    (failure,) = ElementTree.parse("out.xml").findall(".//failure")
    assert "<Op & " in failure.text
    assert shardwright("validate", "right.onnx", "--junit", "wrong.onnx").code == 2
    onnx.load("wrong.onnx")


def test_recorded_outputs(tmp_path):
    for name in ("in", "out"):
        (tmp_path / name).mkdir()
    for index, x in enumerate((X, X[:1])):
        np.savez(f"in/{index}.npz", x=x)
        np.savez(f"out/{index}.npz", *reference("right.onnx", {"x": x}))
    for inputs, expect in (("in", "out"), ("in/0.npz", "out/0.npz")):
        options = "--inputs", inputs, "--expect", expect
        assert shardwright("validate", "right.onnx", *options).code == 0
        assert shardwright("validate", "wrong.onnx", *options).code == 1
    assert shardwright("validate", "right.onnx", "--expect", "out").code == 2
    assert (
        shardwright("validate", "right.onnx", "--inputs", "in/0.npz", "--expect", "out").code == 2
    )


def test_onnx_test_data(tmp_path):
    folder = tmp_path / "data" / "test_data_set_0"
    folder.mkdir(parents=True)
    (y,) = reference("right.onnx", {"x": X})
    for name, array in (("input_0.pb", X), ("output_0.pb", y)):
        onnx.save_tensor(onnx.numpy_helper.from_array(array), folder / name)
    for path in (folder, folder.parent):
        assert shardwright("validate", "right.onnx", "--expect", path).code == 0
        assert shardwright("validate", "wrong.onnx", "--expect", path).code == 1


@pytest.mark.parametrize(
    "arguments",
    [
        ["absent.onnx"],
        ["."],
        ["right.onnx", "absent.onnx"],
        ["right.onnx", "--inputs", "wrong.onnx"],
        ["right.onnx", "--dim", "m=2"],
        ["right.onnx", "--rtol", "nan"],
        ["right.onnx", "--seed", "-1"],
        ["right.onnx", "--max-memory", "much"],
        ["right.onnx", "wrong.onnx", "--reproducer", "."],
    ],
)
def test_bad_calls(arguments):
    outcome = shardwright("validate", *arguments, "--json")
    assert (outcome.code, outcome.out) == (2, "")
    assert outcome.err.startswith("error: ")
