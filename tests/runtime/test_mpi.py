"""One rank a device, on the loopback interface."""

import shutil

import numpy as np
import pytest

import shardwright as sw
from models import tiny
from shardwright.formats.plans import Plan
from shardwright.sharding.mesh import Mesh
from tests.ranks import SHARDWRIGHT, mpiexec, python_on_ranks
from tests.support import assert_close, parse, reference

MODEL = tiny.transformer()
FEEDS = tiny.tokens(3, 5)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("mpi")
    shard = {"embedding.weight": "tp, _", "*.up.weight": "_, tp"}
    sw.partition(MODEL, mesh={"tp": 2}, shard=shard).save(home / "out")
    np.savez(home / "in.npz", **FEEDS)
    np.savez(home / "want.npz", *reference(MODEL, FEEDS))
    return home


def run(ranks, folder, inputs, output):
    return mpiexec(ranks, SHARDWRIGHT, "run", folder, "--inputs", inputs, "-o", output, "--json")


def test_ranks_give_bit_for_bit_what_threads_give(home, tmp_path):
    done = run(2, home / "out", home / "in.npz", tmp_path / "out.npz")
    assert (done.returncode, done.stdout.count('"outputs"')) == (0, 1), done.stderr
    logits = np.load(tmp_path / "out.npz")["logits"]
    assert_close([logits], reference(MODEL, FEEDS))
    np.testing.assert_array_equal(logits, sw.run(home / "out", FEEDS, threads=1)["logits"])


def test_all_five_collectives_with_strings_and_a_sequence(tmp_path):
    model = parse(
        """(float[n,90] x, string[n] s) => (float[k,90] y, string[n] t) {
            a = Relu(x)  b = MatMul(a, u)  c = MatMul(b, v)  d = Tanh(c)  e = Softmax<axis=0>(d)
            pair = SequenceConstruct(e, d)  y = ConcatFromSequence<axis=0>(pair)
            t = StringConcat(s, s)
        }""",
        u=(90, 90),
        v=(90, 90),
    )
    shard = {"x": "tp, _", "a": "_, tp", "u": "tp, _", "b": "_, tp", "v": "tp, _", "c": "_, _"}
    plan = Plan(Mesh.of("pp=2,tp=3"), {**shard, "s": "tp", "t": "_"}, {"y": 1})
    parts = sw.partition(model, plan=plan)
    assert len({step.kind for step in parts.collectives}) == 5
    parts.save(tmp_path / "out")
    x = np.random.default_rng(0).normal(size=(200, 90)).astype(np.float32) / 90
    s = np.arange(200).astype(str)
    np.savez(tmp_path / "in.npz", x=x, s=s)
    done = run(6, tmp_path / "out", tmp_path / "in.npz", tmp_path / "out.npz")
    assert done.returncode == 0, done.stderr
    y, t = reference(model, {"x": x, "s": s.astype(object)})
    assert_close([np.load(tmp_path / "out.npz")["y"]], [y], 1e-4)
    assert list(np.load(tmp_path / "out.npz")["t"]) == list(t)


ALL_CALL = """
import sys, numpy as np, shardwright as sw
feeds, want = dict(np.load(sys.argv[2])), np.load(sys.argv[3])["arr_0"]
with sw.Session(sys.argv[1].format(rank=__import__("os").environ["PMI_RANK"])) as session:
    try:
        session.run(None, {})
    except sw.ShardwrightError:
        for (logits,) in (session.run(None, feeds), *session.run_many(None, [feeds] * 3)):
            print(logits is None if session.rank else np.allclose(logits, want, atol=1e-5))
"""


def test_every_rank_calls_after_a_bad_call_and_sees_only_its_own_folder(home, tmp_path):
    for rank in (0, 1):
        shutil.copytree(
            home / "out" / f"device_{rank}", tmp_path / f"host{rank}" / f"device_{rank}"
        )
        shutil.copy(home / "out" / "manifest.json", tmp_path / f"host{rank}")
    done = python_on_ranks(2, ALL_CALL, tmp_path / "host{rank}", home / "in.npz", home / "want.npz")
    assert (done.returncode, done.stdout.count("True")) == (0, 8), done.stderr


SERVE = """
import sys, time, numpy as np, shardwright as sw
session = sw.Session(sys.argv[1])
if session.rank:
    before = time.process_time()
    session.serve()
    print(time.process_time() - before)
else:
    time.sleep(2)
    session.run(None, dict(np.load(sys.argv[2])))
"""


def test_a_serving_rank_does_not_spin_and_ends_when_rank_0_does(home):
    done = python_on_ranks(2, SERVE, home / "out", home / "in.npz")
    assert done.returncode == 0, done.stderr
    assert float(done.stdout) < 1


FAIL = """
import os, sys, numpy as np, shardwright as sw
def intercept(device, segment, path, opened):
    if (device, segment.file) == (1, "segment_1.onnx"):
        return lambda inputs: os.kill(os.getpid(), 9) if sys.argv[3] == "dies" else 1 / 0
    return opened()
with sw.Session(sys.argv[1], intercept=intercept) as session:
    session.run(None, dict(np.load(sys.argv[2])))
"""


@pytest.mark.parametrize(
    ("how", "said"), [("raises", "error: rank 1:"), ("dies", "BAD TERMINATION")]
)
def test_a_rank_that_fails_in_mid_run_ends_the_job(home, how, said):
    done = python_on_ranks(2, FAIL, home / "out", home / "in.npz", how)
    assert done.returncode != 0
    assert said in done.stdout + done.stderr


@pytest.mark.parametrize(
    ("ranks", "inputs", "said"),
    [(3, "in.npz", "Start it with mpiexec -n 2"), (2, "want.npz", "has no input 'arr_0'")],
)
def test_a_wrong_call_gives_one_error_and_no_output(home, tmp_path, ranks, inputs, said):
    done = run(ranks, home / "out", home / inputs, tmp_path / "out.npz")
    assert (done.returncode, done.stderr.count(said)) == (2, 1)
    assert "Traceback" not in done.stderr
    assert not list(tmp_path.iterdir())


def test_a_damaged_shard_on_one_rank_stops_them_all(home, tmp_path):
    shutil.copytree(home / "out", tmp_path / "out")
    (tmp_path / "out" / "device_1" / "segment_0.onnx").unlink()
    done = run(2, tmp_path / "out", home / "in.npz", tmp_path / "out.npz")
    assert (done.returncode, done.stderr.count("segment_0.onnx is missing")) == (2, 1)
