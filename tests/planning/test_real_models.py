"""The planner on real exports."""

from pathlib import Path

import pytest

import shardwright as sw
from models import real
from shardwright.formats.plans import Plan, read_plan
from shardwright.planning import pipeline
from shardwright.planning.profiling import profile
from shardwright.sharding.mesh import Mesh
from tests.planning.test_planner import workload

pytestmark = pytest.mark.real

MODELS = ["minilm", "bert", "gpt2", "smollm2", "smollm2-cache", "vit", "resnet", "whisper"]


@pytest.mark.parametrize("devices", [2, 4])
@pytest.mark.parametrize("name", MODELS)
def test_a_pipeline_validates_and_is_near_the_best_of_all_cuts(name, devices, monkeypatch):
    parts = sw.partition(real.path(name), devices=devices, strategy="pipeline")
    assert [device.segments for device in parts.summary.devices] == [1] * devices
    assert sw.validate(real.path(name), parts).passed
    work = workload(real.path(name), **parts.plan.sizes)
    monkeypatch.setattr(pipeline, "_MOST_CUTS", 10**6)
    every = pipeline.Stager(work, profile(work, Plan(Mesh.of("tp=1")), "tp"), cutting=True)
    excess = 1 / parts.plan.forecasts[0].calls_per_second / every.least(every.seconds, devices) - 1
    print(f"{name} on {devices}: the slowest stage is {excess:.1%} over the best cut's")
    assert excess < 0.1


def test_data_parallel_bert_needs_no_collective():
    assert not sw.partition(real.path("bert"), devices=2, strategy="data").collectives


def test_it_is_no_costlier_than_the_hand_written_plan():
    by_hand = read_plan(Path(real.__file__).with_name("plans") / "bert-2x2.toml")
    sizes = {"batch": 4, "seq": 128}
    planned = sw.plan(real.path("bert"), mesh=by_hand.mesh.sizes, dims=sizes)
    work = workload(real.path("bert"), **sizes)
    ours, theirs = (profile(work, plan, "tp").seconds.sum() for plan in (planned, by_hand))
    print(f"planned {ours * 1e3:.2f} ms, by hand {theirs * 1e3:.2f} ms")
    assert ours <= theirs * (1 + 1e-9)
