"""A Session checks its calls and its files, and survives what goes wrong."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as ort
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardwright as sw
from models import tiny
from shardwright.formats.plans import Plan
from shardwright.manifest import read_manifest
from shardwright.runtime.shares import join_shares
from shardwright.sharding.layout import even
from shardwright.sharding.mesh import Axis, Mesh
from tests.support import assert_close, parse, reference

MODEL = tiny.transformer()
FEEDS = tiny.tokens(2, 5)
PLAN = {"mesh": {"tp": 2}, "shard": {"embedding.weight": "tp, _", "*.up.weight": "_, tp"}}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("session") / "out"
    sw.partition(MODEL, **PLAN).save(folder)
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "copy")


def test_it_describes_itself_as_onnxruntime_does(saved):
    stock = ort.InferenceSession(MODEL.SerializeToString())
    with sw.Session(saved) as session:
        for ours, theirs in zip(
            session.get_inputs() + session.get_outputs(),
            stock.get_inputs() + stock.get_outputs(),
            strict=True,
        ):
            assert (ours.name, ours.type, ours.shape) == (theirs.name, theirs.type, theirs.shape)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input_id": FEEDS["input_ids"]}, "no input 'input_id'. Did you mean 'input_ids'"),
        ({"input_ids": FEEDS["input_ids"].astype(np.int32)}, "is int32, but the model takes int64"),
        (
            {"input_ids": FEEDS["input_ids"][0]},
            r"has shape \[5\], but the model takes \[batch, seq\]",
        ),
        ({"input_ids": FEEDS["input_ids"][:1]}, "'batch' is 1 in the input 'input_ids' and 2"),
        (
            {"input_ids": FEEDS["input_ids"] + 251},
            r"device \d failed in segment_0.onnx.*out of data bounds",
        ),
    ],
)
def test_it_survives_a_bad_call(saved, change, message):
    with sw.Session(saved, threads=1) as session:
        with pytest.raises(sw.ShardwrightError, match=message):
            session.run(None, {**FEEDS, **change})
        assert_close(session.run(["logits"], FEEDS), reference(MODEL, FEEDS))


def test_one_device_failing_ends_the_call_for_all(saved):
    def intercept(device, segment, path, opened):
        return (
            (lambda inputs: 1 / 0) if (device, segment.file) == (1, "segment_1.onnx") else opened()
        )

    with sw.Session(saved, intercept=intercept) as session, pytest.raises(ZeroDivisionError):
        session.run(None, FEEDS)


def test_calls_from_several_threads_and_in_a_stream_keep_their_own_answers(saved):
    calls = [tiny.tokens(1 + seed % 3, 2 + seed % 5, seed=seed) for seed in range(24)]
    with sw.Session(saved, threads=1) as session, ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda feeds: session.run(None, feeds), calls))
        for feeds, first, second in zip(
            calls, together, session.run_many(None, calls), strict=True
        ):
            assert_close(first, reference(MODEL, feeds))
            np.testing.assert_array_equal(first[0], second[0])
    with pytest.raises(sw.ShardwrightError, match="closed"):
        session.run(None, FEEDS)


def test_a_stream_may_refill_one_array_for_each_call(tmp_path):
    model = parse("(float[4] x) => (float[4] y, float[4] x) { a = Neg(x)  y = Mul(a, x) }")
    sw.partition(model, plan=Plan(Mesh.of("pp=2"), {}, {"y": 1})).save(tmp_path)

    def calls():
        array = np.empty(4, np.float32)
        for number in range(6):
            array[:] = number
            yield {"x": array}

    with sw.Session(tmp_path, threads=1) as session:
        results = [(y[0], x[0]) for y, x in session.run_many(None, calls())]
    assert results == [(-number * number, number) for number in range(6)]


def test_symbolic_shares_that_miss_a_row_on_some_call_are_refused(tmp_path):
    model = parse("(float[n] x) => (float[n] y) { y = Neg(x) }")
    halves = "(n:tp[div(n, 2), div(n, 2)])"
    sw.partition(model, mesh={"tp": 2}, shard={"x": halves}).save(tmp_path)
    with sw.Session(tmp_path, threads=1) as session:
        assert session.run(None, {"x": [1, 2]})[0].tolist() == [-1, -2]
        with pytest.raises(sw.ShardwrightError, match=r"n=3.*on no device"):
            session.run(None, {"x": [1, 2, 3]})


def test_a_share_of_an_unforeseen_shape_is_refused_and_not_broadcast():
    dims = (even(4, Axis("tp", 2)),)
    with pytest.raises(sw.ShardwrightError, match=r"device 1 .* \[1\].* \[2\]"):
        join_shares({0: np.zeros(2), 1: np.zeros(1)}, dims, Mesh.of("tp=2"))


STEADY = """
import resource, sys, numpy as np, shardwright as sw
with sw.Session(sys.argv[1], threads=1) as session:
    for call in range(10_000):
        session.run(None, {"x": np.ones((1 + call % 50, 64), np.float32)})
        if call in (999, 9999):
            print(int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize())
print(*sorted({"onnx", "onnx_ir", "networkx", "sympy"} & set(sys.modules)))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_is_steady_over_ten_thousand_calls_and_the_compiler_is_never_loaded(tmp_path):
    model = parse(
        "(float[n,64] x) => (float[n,64] y) { h = MatMul(x, w)  y = Relu(h) }", w=(64, 64)
    )
    sw.partition(model, mesh={"tp": 2}, shard={"w": "tp, _"}).save(tmp_path / "out")
    line = [sys.executable, "-c", STEADY, tmp_path / "out"]
    early, late, *loaded = subprocess.run(line, capture_output=True, check=True).stdout.split()
    assert int(late) - int(early) < 4e6
    assert not loaded


def test_types_that_numpy_lacks_pass_bit_for_bit(tmp_path):
    model = parse("(bfloat16[4,6] x) => (bfloat16[6,4] y) { y = Transpose(x) }")
    sw.partition(model, mesh={"tp": 2}, shard={"x": "tp, _", "y": "_, _"}).save(tmp_path / "out")
    x = np.random.default_rng(0).normal(size=(4, 6)).astype(ml_dtypes.bfloat16)
    assert sw.run(tmp_path / "out", {"x": x})["y"].tobytes() == x.T.tobytes()


def swap(first, second):
    aside = first.rename(first.with_name("aside"))
    second.rename(first)
    aside.rename(second)


@pytest.mark.parametrize("name", ["", "weights.bin", "segment_1.onnx"])
def test_swapped_shards_are_noticed(folder, name):
    swap(folder / "device_0" / name, folder / "device_1" / name)
    with pytest.raises(sw.ShardwrightError, match="is this partition's device_1"):
        sw.Session(folder)


def test_a_shard_of_the_same_model_with_other_weights_is_noticed(folder, tmp_path):
    sw.partition(tiny.transformer(seed=1), **PLAN).save(tmp_path / "other")
    swap(folder / "device_1", tmp_path / "other" / "device_1")
    with pytest.raises(sw.ShardwrightError, match="from another partition"):
        sw.Session(folder)


@pytest.mark.parametrize("name", ["weights.bin", "segment_1.onnx"])
@pytest.mark.parametrize("kept", [0, 0.5, 0.999, None])
def test_a_truncated_or_missing_file_is_noticed(folder, name, kept):
    file = folder / "device_1" / name
    if kept is None:
        file.unlink()
    else:
        file.write_bytes(file.read_bytes()[: int(file.stat().st_size * kept)])
    with pytest.raises(sw.ShardwrightError, match="device_1"):
        sw.Session(folder)


def edit_manifest(folder, change):
    manifest = json.loads((folder / "manifest.json").read_text())
    change(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))


def test_a_newer_manifest_is_refused_by_name(folder):
    edit_manifest(folder, lambda manifest: manifest.update(version=2, novelty=True))
    with pytest.raises(sw.ShardwrightError, match="format version 2"):
        sw.Session(folder)


@pytest.mark.parametrize("path", ["../device_1/segment_0.onnx", "/model.onnx"])
def test_a_manifest_cannot_lead_outside_its_folder(folder, path):
    edit_manifest(folder, lambda manifest: manifest["devices"][0]["steps"][0].update(file=path))
    with pytest.raises(sw.ShardwrightError, match="outside its device's folder"):
        sw.Session(folder)


@given(st.data())
def test_a_damaged_manifest_reads_or_gives_a_clear_error(saved, tmp_path_factory, data):
    manifest = node = json.loads((saved / "manifest.json").read_text())
    while True:
        key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
        if (
            not isinstance(node[key], dict | list)
            or not node[key]
            or data.draw(st.integers(0, 5)) == 5
        ):
            break
        node = node[key]
    node[key] = data.draw(
        st.sampled_from([None, -1, 10**30, "", "tp", "n*", "tensor(x)", [], {}, [9]])
    )
    broken = tmp_path_factory.mktemp("broken")
    (broken / "manifest.json").write_text(json.dumps(manifest))
    for device in ("device_0", "device_1"):
        (broken / device).symlink_to(saved / device)
    try:
        assert sw.inspect(broken).mesh == read_manifest(broken).mesh
        sw.run(broken, FEEDS, threads=1)
    except sw.ShardwrightError as error:
        assert str(error)


def test_every_segment_is_an_ordinary_model(saved):
    for segment in saved.glob("device_*/*.onnx"):
        onnx.checker.check_model(segment)
        assert ort.InferenceSession(segment).get_outputs()
