import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

import shardwright as sw
from models import served, tiny
from shardwright.sharding.mesh import PIPELINE_AXIS
from tests.ranks import mpiexec, python_on_ranks
from tests.support import assert_close, parse, reference

ROOT = Path(__file__).parents[2]
HEADS = {"mesh": {"tp": 2}, "shard": {"past*": "_, tp, _, _"}}


def saved(folder, model, **options):
    sw.partition(model, **options).save(folder / "out")
    return folder / "out"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("decoder"), served.decoder(), **HEADS)


def steps(batch, seed=0):
    rng, total = np.random.default_rng(seed), 0
    for count in (4, 1, 1):
        total += count
        ids = rng.integers(0, 251, (batch, count))
        yield {"input_ids": ids, "attention_mask": np.ones((batch, total), np.int64)}


def unsplit(model, calls):
    """Every output of each call, with the cache passed on by hand."""
    pasts = model.graph.input[2:]
    heads = pasts[0].type.tensor_type.shape.dim[1].dim_value
    cache = [np.zeros((len(calls[0]["input_ids"]), heads, 0, 16), np.float32)] * len(pasts)
    for feeds in calls:
        outputs = reference(model, feeds | {p.name: c for p, c in zip(pasts, cache, strict=True)})
        cache = outputs[1:]
        yield outputs


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize(
    ("model", "options"),
    [
        (served.decoder(), {"devices": 2}),
        (served.decoder(experts=4), {"devices": 2}),
        (served.decoder(), {"mesh": {"tp": 4}, "shard": HEADS["shard"]}),
        (served.decoder(), {"mesh": {"dp": 2, "tp": 2}, "shard": {"past*": "dp, tp, _, _"}}),
        (served.decoder(heads=4, kv_heads=2), {"mesh": {"tp": 4}, "shard": {"*.out.*": "tp, _"}}),
        (tiny.transformer(cache=True, kv_heads=2), {"devices": 2}),
    ],
    ids=["fused", "experts", "an idle device", "two axes", "few KV heads", "standard ops"],
)
def test_a_cache_stays_on_its_devices(model, options, batch, tmp_path):
    calls, names = list(steps(batch)), [output.name for output in model.graph.output]
    *earlier, last = unsplit(model, calls)
    with sw.Session(saved(tmp_path, model, **options), 1) as session, session.request() as request:
        assert request.on_device == names[1:]
        for feeds, expected in zip(calls, earlier, strict=False):
            assert_close(request.run(None, feeds), expected[:1])
        assert_close(request.run(names, calls[-1]), last)


def test_requests_do_not_disturb_each_other(folder):
    def generate(seed):
        calls = list(steps(1 + seed % 2, seed))
        with session.request() as request:
            for feeds, expected in zip(calls, unsplit(model, calls), strict=True):
                assert_close(request.run(None, feeds), expected[:1])

    model = served.decoder()
    with sw.Session(folder, threads=1) as session, ThreadPoolExecutor(3) as pool:
        list(pool.map(generate, range(6)))


def test_a_fed_cache_replaces_the_carried_one(folder):
    model, calls = served.decoder(), list(steps(2))
    first, *later = unsplit(model, calls)
    cache = {port.name: a for port, a in zip(model.graph.input[2:], first[1:], strict=True)}
    with sw.Session(folder, threads=1) as session, session.request() as request:
        request.run(None, next(steps(1, seed=5)))
        assert_close(request.run(None, calls[1] | cache), later[0][:1])
        assert_close(request.run(None, calls[2]), later[1][:1])


def test_a_bad_call_leaves_the_request_as_it_was(folder):
    calls = list(steps(2))
    expected = list(unsplit(served.decoder(), calls))
    with sw.Session(folder, threads=1) as session:
        with session.request() as request:
            request.run(None, calls[0])
            with pytest.raises(sw.ShardwrightError, match=r"'batch' is 3 .* and 2 in 'past"):
                request.run(None, list(steps(3))[1])
            with pytest.raises(sw.ShardwrightError, match="dictionary"):
                request.run(None, [1])
            assert_close(request.run(None, calls[1]), expected[1][:1])
        with pytest.raises(sw.ShardwrightError, match="has ended"):
            request.run(None, calls[2])


@pytest.mark.parametrize(("spec", "staying"), [("tp, _", ["next"]), ("_, tp", [])])
def test_any_state_can_be_carried(spec, staying, tmp_path):
    model = parse("(float[4,2] x, float[4,2] state) => (float[4,2] next) { next = Add(x, state) }")
    path = saved(tmp_path, model, mesh={"tp": 2}, shard={"state": "tp, _", "next": spec})
    x = np.arange(8, dtype=np.float32).reshape(4, 2)
    with sw.Session(path, threads=1) as session:
        with pytest.raises(sw.ShardwrightError, match="Say what to carry"):
            session.request()
        with pytest.raises(sw.ShardwrightError, match="no input 'stat'"):
            session.request({"next": "stat"})
        request = session.request({"next": "state"})
        assert request.on_device == staying
        with pytest.raises(sw.ShardwrightError, match=r"'state' is missing.*first call"):
            request.run(None, {"x": x})
        assert request.run(None, {"x": x, "state": x}) == []
        request.run(["next"], {"x": x})[0][:] = 0  # the caller's copy
        assert_close(request.run(["next"], {"x": x}), [4 * x])


def test_a_whole_state_is_not_the_callers_to_change(tmp_path):
    model = parse("(float[2] x, float[2] state) => (float[2] next) { next = Add(x, state) }")
    x = np.float32([1, 2])
    with sw.Session(saved(tmp_path, model, mesh={"tp": 2}, shard={"x": "_"}), 1) as session:
        request = session.request({"next": "state"})
        request.run(["next"], {"x": x, "state": x})[0][:] = 0
        assert_close(request.run(["next"], {"x": x}), [3 * x])


EVERY_RANK_CALLS = """
import sys, numpy as np, shardwright as sw
def feeds(batch, new, total):
    return {"input_ids": np.ones((batch, new), int), "attention_mask": np.ones((batch, total), int)}
with sw.Session(sys.argv[1], threads=1) as session, session.request() as request:
    request.run(None, feeds(2, 3, 3))
    try:
        request.run(None, feeds(1, 1, 4))
        sys.exit(3)
    except sw.ShardwrightError as error:
        assert "batch" in str(error)
    (logits,) = request.run(None, feeds(2, 1, 4))
    assert logits is None if session.rank else logits.shape == (2, 1, 251)
"""


def test_a_bad_call_fails_on_every_rank(folder):
    pytest.importorskip("mpi4py")
    done = python_on_ranks(2, EVERY_RANK_CALLS, folder)
    assert done.returncode == 0, done.stderr


def test_the_example_generates_on_two_ranks(folder, tmp_path):
    pytest.importorskip("mpi4py")
    onnx.save(served.decoder(), tmp_path / "model.onnx")
    options = ["--ids", 5, 6, 7, "--tokens", 16, "--compare", tmp_path / "model.onnx"]
    done = mpiexec(2, sys.executable, "-m", "models.generate", folder, *options, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    assert "4 of 4 cache tensors stay" in done.stderr and "16 of 16 tokens" in done.stderr


def test_each_stage_of_a_pipeline_keeps_its_own_cache(tmp_path):
    (tmp_path / "plan.toml").write_text(
        f'version = 1\n[mesh]\n{PIPELINE_AXIS} = 2\ntp = 2\n[shard]\n"past*" = "_, tp, _, _"\n'
        '[stages]\n"layers.0.*" = 0\n"layers.1.*" = 1\n'
    )
    model, calls = served.decoder(), list(steps(2))
    path = saved(tmp_path, model, plan=tmp_path / "plan.toml")
    with sw.Session(path, threads=1) as session, session.request() as request:
        assert len(request.on_device) == 4
        for feeds, expected in zip(calls, unsplit(model, calls), strict=True):
            assert_close(request.run(None, feeds), expected[:1])
