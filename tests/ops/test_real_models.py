"""The real models that are not language models. tests/partitioning has those."""

import pytest

import shardwright as sw
from models import real
from shardwright.graph.nodes import all_graphs, all_values
from shardwright.graph.values import stored

pytestmark = pytest.mark.real


def weight_bytes(model):
    tensors = [stored(value) for graph in all_graphs(model) for value in all_values(graph)]
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)


@pytest.mark.parametrize("name", ["vit", "resnet", "whisper", "piper", "kokoro", "silero"])
def test_splits_in_two_and_validates(name, tmp_path):
    path = real.path(name)
    parts = sw.partition(path, devices=2)
    parts.save(tmp_path / "parts")
    report = sw.validate(path, tmp_path / "parts")
    assert report.passed, report
    largest = max(device.weight_bytes for device in parts.summary.devices)
    share = largest / weight_bytes(sw.load(path))
    print(f"{name}: {parts.mesh}, {share:.1%}, {len(parts.collectives)} collectives, {report}")
    assert share <= (0.6 if name in ("vit", "resnet", "whisper") else 0.75)
