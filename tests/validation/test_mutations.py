"""Planted faults are caught with default settings, and traced to where they were planted.

Whether a fault changes an output is decided by onnxruntime on inputs written here.
"""

from collections import Counter

import numpy as np
import pytest

import shardwright as sw
from models import real, tiny
from tests.support import assert_close, reference
from tests.validation.faults import broken_partitions, mutants


def own_feeds(model):
    """Two calls of a text or image model: a padded prompt, and one step after it."""
    rng = np.random.default_rng(99)
    cached = any("past" in value.name for value in model.graph.inputs)
    for rows, seq, past in ((4, 9, 0), (2, 1, 8) if cached else (1, 16, 0)):
        feeds = {}
        for value in model.graph.inputs:
            if "mask" in value.name:
                feeds[value.name] = np.ones((rows, past + seq), np.int64)
                feeds[value.name][-1, -3:] = 0
            elif "past" in value.name:
                heads, width = value.shape[1], value.shape[3]
                shape = rows, heads, past, width if isinstance(width, int) else 64
                feeds[value.name] = rng.standard_normal(shape, np.float32)
            elif "pixel" in value.name:
                feeds[value.name] = rng.standard_normal((1, 3, 224, 224), np.float32)
            else:
                feeds[value.name] = rng.integers(0, 2 if "type" in value.name else 250, (rows, seq))
        yield feeds


def differs(run, calls):
    try:
        for feeds, expected in calls:
            assert_close(run(feeds), expected, 1e-4)
    except Exception:
        return True
    return False


def plant(path, each, folder, tally):
    model, rng = sw.load(path), np.random.default_rng(0)
    calls = [(feeds, reference(path, feeds)) for feeds in own_feeds(model)]

    def score(kind, planted, candidate, run):
        tally["planted"] += 1
        if differs(run, calls):
            report = sw.validate(path, candidate)
            found = report.first_divergence
            traced = found is not None and found.value in planted
            tally.update(effective=1, caught=not report.passed, traced=traced)
            if not traced:
                print(f"{path}: {kind} at {planted}: {found}")

    file, parts = folder / "mutant.onnx", folder / "parts"
    for kind, mutant, planted in mutants(model, each, rng):
        sw.save(mutant, file)
        score(kind, planted, file, lambda feeds: reference(file, feeds))

    def run_parts(feeds):
        with sw.Session(parts, threads=1, optimize=False) as session:
            return session.run(None, feeds)

    sw.partition(path, devices=2).save(parts)
    for kind, planted in broken_partitions(model, parts, each, rng):
        score(kind, planted, parts, run_parts)


def plant_in_small_models(each, folder, tally):
    for options in ({}, {"fused": True}, {"cache": True, "kv_heads": 2}):
        sw.save(tiny.transformer(**options), folder / "tiny.onnx")
        plant(folder / "tiny.onnx", each, folder, tally)


def assert_rates(tally, least):
    print(dict(tally))
    assert tally["effective"] >= least
    assert tally["caught"] >= 0.99 * tally["effective"]
    assert tally["traced"] >= 0.95 * tally["effective"]


def test_faults_in_small_models(tmp_path):
    tally = Counter()
    plant_in_small_models(3, tmp_path, tally)
    assert_rates(tally, 70)


@pytest.mark.real
def test_faults_in_small_and_real_models(tmp_path):
    tally = Counter()
    plant_in_small_models(5, tmp_path, tally)
    print("small", dict(tally))
    for name, each in (("smollm2-int4", 3), ("minilm-int8", 2), ("minilm", 4), ("resnet", 1)):
        plant(real.path(name), each, tmp_path, tally)
        print(name, dict(tally))
    assert_rates(tally, 200)
