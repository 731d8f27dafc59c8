"""Whole language models, as they are served: split, validated, and run with a cache."""

import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import shardwright as sw
from models import real, served
from tests.ops.each_dimension import largest_share
from tests.ranks import mpiexec
from tests.splitting import kinds


def corrupt_scales(device, pattern, factor):
    """Multiply the second-to-last scales of that name in one device's files."""
    segments = sorted(device.glob("*.onnx"), key=lambda path: (len(path.name), path.name))
    models = {path: onnx.load(path, load_external_data=False) for path in segments}
    found = [(p, t) for p, m in models.items() for t in m.graph.initializer if pattern in t.name]
    path, tensor = found[-2]
    if not (place := {entry.key: entry.value for entry in tensor.external_data}):
        tensor.raw_data = (onnx.numpy_helper.to_array(tensor) * np.float32(factor)).tobytes()
        onnx.save(models[path], path)
        return
    data = np.memmap(
        device / place["location"], np.float32, "r+", int(place["offset"]), (*tensor.dims,)
    )
    data *= factor
    data.flush()


def assert_passes_until_corrupted(model, parts, folder, pattern):
    parts.save(folder)
    assert sw.validate(model, folder).passed
    corrupt_scales(folder / "device_1", pattern, 1.05)
    assert not sw.validate(model, folder).passed


def test_a_small_int4_decoder(tmp_path):
    model = served.decoder(int4=True)
    parts = sw.partition(model, devices=2)
    assert set(kinds(parts)) == {"all_reduce"}
    assert_passes_until_corrupted(model, parts, tmp_path / "out", "down.scales")


@pytest.mark.parametrize("options", [{}, {"experts": 4}, {"heads": 4, "kv_heads": 1}], ids=str)
def test_a_small_decoder_validates(options, tmp_path):
    model = served.decoder(**options)
    parts = sw.partition(model, devices=2)
    assert set(kinds(parts)) == {"all_reduce"}
    parts.save(tmp_path / "out")
    assert sw.validate(model, tmp_path / "out").passed


def split_in_two(name):
    source = real.path(name)
    parts = sw.partition(source, devices=2)
    whole = sw.partition(source, mesh={"tp": 1}).summary.devices[0].weight_bytes
    assert max(device.weight_bytes for device in parts.summary.devices) <= 0.58 * whole
    assert set(kinds(parts)) == {"all_reduce"}
    return source, parts


@pytest.mark.real
def test_smollm2_generates_the_same_tokens_on_two_ranks(tmp_path):
    source, parts = split_in_two("smollm2-cache")
    assert not any("past" in step.value or "present" in step.value for step in parts.collectives)
    parts.save(tmp_path / "out")
    command = [sys.executable, "-m", "models.generate", tmp_path / "out", "--compare", source]
    done = mpiexec(2, *command, cwd=Path(__file__).parents[1], timeout=900)
    assert done.returncode == 0, done.stderr
    assert "60 of 60 cache tensors stay" in done.stderr and "64 of 64 tokens" in done.stderr


@pytest.mark.real
@pytest.mark.parametrize(
    ("name", "scales"), [("smollm2-int4", "_scales"), ("minilm-int8", "_scale")]
)
def test_quantized_models_pass_until_their_scales_are_corrupted(name, scales, tmp_path):
    assert_passes_until_corrupted(*split_in_two(name), tmp_path / "out", scales)


@pytest.mark.parametrize(("heads", "kv_heads", "devices"), [(8, 2, 4), (9, 3, 4), (6, 1, 3)])
def test_devices_copies_kv_heads_when_they_are_too_few(heads, kv_heads, devices, tmp_path):
    model = served.decoder(heads=heads, kv_heads=kv_heads)
    parts = sw.partition(model, devices=devices)
    assert set(kinds(parts)) == {"all_reduce"}
    assert largest_share(parts, model) < 1 / devices + 0.1
    parts.save(tmp_path / "out")
    assert sw.validate(model, tmp_path / "out").passed
    with sw.Session(tmp_path / "out", threads=1) as session, session.request() as request:
        assert request.on_device == list(request.carry)
