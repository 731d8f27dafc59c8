"""Real exports split with no annotation, within the bounds on bytes and collectives."""

import shutil
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest

import shardwright as sw
from models import real, tiny
from tests.ranks import SHARDWRIGHT, mpiexec
from tests.support import assert_close, reference, shardwright

pytestmark = pytest.mark.real

LAYERS = {"minilm": 6, "bert": 12, "gpt2": 12, "smollm2": 30}
LARGEST_SHARE = {2: 0.56, 3: 0.40, 4: 0.33}


def inputs(name, batch, seq):
    feeds = tiny.tokens(batch, seq, vocabulary=30_000)
    return {**feeds, "token_type_ids": feeds["input_ids"] % 2} if name == "minilm" else feeds


def size(files):
    return sum(file.stat().st_size for file in files)


def error(got, want):
    return float(np.abs(got - want).max() / np.abs(want).max())


@pytest.mark.parametrize("devices", LARGEST_SHARE)
@pytest.mark.parametrize("name", LAYERS)
def test_it_splits_unaided(name, devices, tmp_path):
    source, out = real.path(name), tmp_path / "moved"
    done = shardwright("partition", source, "--devices", devices, "-o", tmp_path / "out", "--json")
    assert done.code == 0, done.err
    (tmp_path / "out").rename(out)
    share = max(size(f.iterdir()) for f in out.glob("device_*")) / size(
        source.parent.glob("model.onnx*")
    )
    assert share <= LARGEST_SHARE[devices]
    count = len(done.json["collectives"])
    assert count <= 2 * LAYERS[name] + 3
    assert all(ort.InferenceSession(segment).get_outputs() for segment in out.glob("*/*.onnx"))
    errors = []
    with sw.Session(out, threads=1) as session:
        for feeds in (inputs(name, 1, 1), inputs(name, 1, 40), inputs(name, 3, 17)):
            want = reference(source, feeds)
            errors.append(error(session.run(None, feeds)[0], want[0]))
    np.savez(tmp_path / "in.npz", **feeds)
    line = ["run", out, "--inputs", tmp_path / "in.npz", "-o", tmp_path / "out.npz"]
    assert mpiexec(devices, SHARDWRIGHT, *line).returncode == 0
    errors.append(error(next(iter(np.load(tmp_path / "out.npz").values())), want[0]))
    print(f"{name} on {devices}: {share:.1%}, {count} collectives, {max(errors):.1e}")
    assert max(errors) < 1e-4
    shutil.rmtree(out)


def test_bert_splits_batch_by_heads_with_no_gather_inside_a_layer(tmp_path):
    plan = Path(real.__file__).with_name("plans") / "bert-2x2.toml"
    parts = sw.partition(real.path("bert"), plan=plan)
    assert [(step.kind, step.axes) for step in parts.collectives] == [("all_reduce", ["tp"])] * 25
    parts.save(tmp_path / "out")
    with sw.Session(tmp_path / "out") as session:
        for feeds in (inputs("bert", batch, 9) for batch in (1, 3, 4)):
            assert_close(session.run(None, feeds), reference(real.path("bert"), feeds), 1e-4)
    shutil.rmtree(tmp_path / "out")
