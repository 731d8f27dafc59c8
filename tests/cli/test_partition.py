"""`partition`, `run` and `inspect`, as a user calls them."""

import os
import signal
import subprocess
import sys

import numpy as np
import onnx
import pytest

import shardwright as sw
from models import tiny
from tests.ranks import SHARDWRIGHT, limited
from tests.support import assert_close, parse, reference, shardwright

MODEL = tiny.transformer()
BY_HAND = ["--mesh", "tp=2", "--shard", "*.up.weight=_, tp"]


@pytest.fixture
def model(tmp_path):
    onnx.save(MODEL, tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_the_main_job_with_spaces_other_scripts_and_an_upper_case_suffix(tmp_path):
    home = tmp_path / "мои модели [v2]"
    home.mkdir()
    (home / "Modèle.ONNX").write_bytes(MODEL.SerializeToString())
    np.savez(home / "in.npz", **tiny.tokens(2, 3))
    done = shardwright("partition", home / "Modèle.ONNX", "--devices", 2, "-o", home / "出 力")
    assert done.code == 0, done.err
    assert "Validation passed" in done.out
    for source in ("出 力", "Modèle.ONNX"):
        line = ["run", home / source, "--inputs", home / "in.npz", "-o", home / "o.npz", "--force"]
        assert shardwright(*line).code == 0
        assert_close([np.load(home / "o.npz")["logits"]], reference(MODEL, tiny.tokens(2, 3)))


def test_json_gives_weights_and_collectives_at_the_dim_sizes(model, tmp_path):
    dims = ["--dim", "batch=2", "--dim", "seq=3"]
    said = shardwright("partition", model, *BY_HAND, *dims, "-o", tmp_path / "out", "--json").json
    assert said["mesh"] == {"tp": 2}
    assert [(c["kind"], c["axes"], c["bytes"]) for c in said["collectives"]] == [
        ("all_reduce", ["tp"], 2 * 3 * 64 * 4)
    ] * 2
    assert said["validation"]["passed"]
    del said["validation"]
    assert shardwright("inspect", tmp_path / "out", "--json").json == said


def test_the_same_input_gives_the_same_bytes_in_any_process(model, tmp_path):
    for seed in ("1", "2"):
        line = [
            SHARDWRIGHT,
            "partition",
            model,
            "--devices",
            "3",
            "--no-validate",
            "-o",
            tmp_path / seed,
        ]
        subprocess.run(
            line, env={**os.environ, "PYTHONHASHSEED": seed}, check=True, capture_output=True
        )
    assert contents(tmp_path / "1") == contents(tmp_path / "2")


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--mesh", "tp=2", "--shard", "embeding.weight=tp, _"], "Did you mean 'embedding.weight'"),
        (["--mesh", "tp=2", "--shard", "embedding.weight=pt, _"], "no axis 'pt'"),
        (["--mesh", "tp=2", "--shard", "embedding.weight=tp"], "is float32[251, 64]"),
        (["--mesh", "tp=2", "--shard", "tp, _"], "NAME=SPEC"),
        (["--mesh", "2x2"], "is not a mesh"),
        (["--shard", "embedding.weight=tp, _"], "needs a mesh"),
        (["--devices", "0"], "at least 1"),
        (["--devices", "100000"], "4096"),
        (["--devices", "2", "--dim", "bacth=2"], "Did you mean 'batch'"),
        (["--plan", "absent.toml"], "cannot read the plan absent.toml"),
        ([], "Say how to split"),
    ],
)
def test_a_wrong_call_gives_one_error_and_no_output(model, tmp_path, options, said):
    done = shardwright("partition", model, *options, "-o", tmp_path / "out")
    assert (done.code, done.out, done.err.count("error:")) == (2, "", 1)
    assert said in done.err
    assert list(tmp_path.iterdir()) == [model]


def broken(text, functions=""):
    return parse(text, functions=functions).SerializeToString()


def with_versions(opset, ir_version):
    model = parse("(float[4] x) => (float[4] y) { y = Relu(x) }", opset)
    model.ir_version = ir_version
    return model.SerializeToString()


RECURSIVE = '<domain: "local", opset_import: ["local": 1]> F (x) => (y) { y = local.F(x) }'
BAD_FILES = {
    "does not exist": None,
    "is empty": b"",
    "cut short": MODEL.SerializeToString()[:50_000],
    "not an ONNX model": b"hello, world\n",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 9\n",
    "PyTorch checkpoint": b"PK\x03\x04" + bytes(100),
    "safetensors": (2).to_bytes(8, "little") + b'{"a":1}',
    "has a cycle": broken("(float[4] x) => (float[4] y) { a = Add(x, y)  y = Neg(a) }"),
    "'z', which nothing defines": broken("(float[4] x) => (float[4] y) { y = Add(x, z) }"),
    "calls itself": broken("(float[4] x) => (float[4] y) { y = local.F(x) }", RECURSIVE),
    "opset 99": with_versions(99, 10),
    "IR version 99": with_versions(20, 99),
}


@pytest.mark.parametrize("said", BAD_FILES)
def test_a_bad_file_gives_one_error_and_no_output(tmp_path, said):
    path = tmp_path / "model.onnx"
    if BAD_FILES[said] is not None:
        path.write_bytes(BAD_FILES[said])
    for line in (
        ["partition", path, "--mesh", "tp=2", "--shard", "x=tp"],
        ["partition", path, "--mesh", "tp=2", "--shard", "x=tp", "--no-validate"],
        ["run", path],
    ):
        done = shardwright(*line, "-o", tmp_path / "out")
        assert (done.code, done.err.count("error:")) == (2, 1)
        assert said in done.err
        assert "model.onnx" in done.err
        assert not (tmp_path / "out").exists()
    assert shardwright("validate", path).code == 2


def test_inputs_are_never_unpickled(model, tmp_path):
    np.savez(tmp_path / "in.npz", input_ids=np.array([{}], object))
    done = shardwright("run", model, "--inputs", tmp_path / "in.npz")
    assert (done.code, "cannot read" in done.err) == (2, True)


def test_force_replaces_a_partition_and_nothing_else(model, tmp_path):
    line = ["partition", model, *BY_HAND, "--no-validate", "-o"]
    assert shardwright(*line, tmp_path / "out").code == 0
    assert "--force" in shardwright(*line, tmp_path / "out").err
    assert shardwright(*line, tmp_path / "out", "--force").code == 0
    (tmp_path / "link").symlink_to(model)
    for precious in ("notes.txt", "device_0/notes.txt"):
        (tmp_path / "out" / precious).write_text("mine")
        before = contents(tmp_path)
        for target in (tmp_path / "out", tmp_path, model, tmp_path / "link"):
            assert shardwright(*line, target, "--force").code == 2
        assert contents(tmp_path) == before
        (tmp_path / "out" / precious).unlink()


def test_run_never_writes_over_what_it_reads(model, tmp_path):
    np.savez(tmp_path / "in.npz", **tiny.tokens(1, 2))
    sw.partition(model, devices=2).save(tmp_path / "out")
    before = contents(tmp_path)
    for source, target in ((model, model), (model, tmp_path / "in.npz"), (tmp_path / "out",) * 2):
        assert (
            shardwright(
                "run", source, "--inputs", tmp_path / "in.npz", "-o", target, "--force"
            ).code
            == 2
        )
    assert contents(tmp_path) == before


def test_a_full_disk_leaves_the_old_output(model, tmp_path):
    sw.partition(model, devices=3).save(tmp_path / "out")
    before = contents(tmp_path)
    done = limited(
        "-f 50", SHARDWRIGHT, "partition", model, *BY_HAND, "-o", tmp_path / "out", "--force"
    )
    assert (done.returncode, done.stderr.startswith("error: cannot write")) == (2, True)
    assert contents(tmp_path) == before


INTERRUPTED = """
import os, sys
from shardwright import manifest
from shardwright.cli.main import main
number = int(sys.argv.pop(1))
manifest.write_manifest = lambda *_: os.kill(os.getpid(), number)
main()
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_write_leaves_no_output(model, tmp_path, number):
    line = [sys.executable, "-c", INTERRUPTED, str(int(number)), "partition", model, *BY_HAND]
    done = subprocess.run([*line, "-o", tmp_path / "out"], capture_output=True, check=False)
    assert done.returncode != 0
    assert b"Traceback" not in done.stderr
    assert not (tmp_path / "out").exists()
    assert (
        shardwright("partition", model, *BY_HAND, "--no-validate", "-o", tmp_path / "out").code == 0
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.onnx", "out"]


def test_names_stay_text(tmp_path):
    model = parse("(float[4,8] x) => (float[4,512] y) { y = MatMul(x, w) }", w=(8, 512))
    name = "[bold]/a:0[/x]\x1b[31m"
    model.graph.initializer[0].name = model.graph.node[0].input[1] = name
    onnx.save(model, tmp_path / "model.onnx")
    shown = shardwright("inspect", tmp_path / "model.onnx").out
    assert r"[bold]/a:0[/x]\x1b[31m" in shown
    options = ["--mesh", "tp=2", "--shard", f"{name}=_, tp", "-o", tmp_path / "out"]
    assert shardwright("partition", tmp_path / "model.onnx", *options).code == 0


def test_inspect_lists_directions_and_the_names_of_nameless_weights(tmp_path):
    model = parse("(float[n,8] x) => (float[n,64] y) { y = MatMul(x, val_7) }", val_7=(8, 64))
    model.graph.node[0].metadata_props.add(
        key="pkg.torch.onnx.name_scopes", value="['', 'head', 'linear']"
    )
    onnx.save(model, tmp_path / "model.onnx")
    said = shardwright("inspect", tmp_path / "model.onnx", "--json").json
    assert [(w["name"], w["alias"]) for w in said["weights"]] == [("val_7", "head.weight")]
    assert {(d["size"], d["collectives"]) for d in said["directions"]} == {
        ("n", 0),
        (64, 0),
        (8, 1),
    }
    parts = sw.partition(model, mesh={"tp": 2}, shard={"head.*": "_, tp"})
    assert parts.summary.outputs[0].sharding == "_, tp"


def test_the_networkx_view_has_a_vertex_for_each_node_and_an_edge_for_each_use():
    model = parse(
        "(float[n,8] x) => (float[n,4] y) { [dense] h = MatMul(x, w)  [twice] y = Add(h, h) }",
        w=(8, 4),
    )
    graph = sw.to_networkx(model)
    assert dict(graph.nodes(data="kind")) == {
        "x": "input",
        "w": "weight",
        "dense": "op",
        "twice": "op",
        "y": "output",
    }
    assert [edge["shape"] for edge in graph["dense"]["twice"].values()] == [["n", 4]] * 2


def test_functions_leave_their_arguments_unchanged():
    model = sw.load(MODEL)
    before = str(model)
    sw.partition(model, devices=2)
    assert str(model) == before
