"""Devices that share one program get the files that each would have got by itself."""

import numpy as np
import onnx
import pytest

import shardwright as sw
from models import tiny
from shardwright.formats.plans import Plan
from shardwright.ops.viewpoint import Viewpoint
from shardwright.partitioning import folder
from shardwright.sharding.mesh import Mesh
from tests.partitioning.random_graphs import RandomGraph
from tests.splitting import assert_same_when_split
from tests.support import parse


def contents(parts, path):
    parts.save(path)
    return {f.relative_to(path): f.read_bytes() for f in path.rglob("*") if f.is_file()}


@pytest.mark.parametrize("seed", range(40))
def test_sharing_changes_no_byte(seed, tmp_path, monkeypatch):
    graph = RandomGraph(seed)
    model, (mesh, shard, stages) = graph.model(), graph.plan()
    plan = Plan(Mesh.of(mesh), shard, stages)
    shared = contents(sw.partition(model, plan=plan), tmp_path / "shared")
    monkeypatch.setattr(Viewpoint, "agrees", lambda self, place: dict(self) == place)
    assert contents(sw.partition(model, plan=plan), tmp_path / "apart") == shared


@pytest.mark.parametrize(("vocabulary", "programs"), [(256, 1), (251, 2)])
def test_a_decoder_has_a_program_for_each_size_of_share(vocabulary, programs, monkeypatch):
    model, made, localize = tiny.transformer(2, 64, 8, vocabulary=vocabulary), [], folder.localize
    monkeypatch.setattr(folder, "localize", lambda *given: made.append(given) or localize(*given))
    shard = {f"*.{name}.weight": "_, tp" for name in ("q", "k", "v", "up")}
    shard["embedding.weight"] = "tp, _"
    assert_same_when_split(model, tiny.tokens(3, 40), mesh={"tp": 8}, shard=shard)
    assert len(made) == programs


def test_each_device_gets_its_own_strings(tmp_path):
    words = np.array(["a", "bé", "", "dd"], object)
    model = parse(
        "(string[4] x) => (bool[4] same, string[4] y) { same = Equal(x, w) y = Identity(w) }"
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(words, "w"))
    sw.partition(model, mesh={"tp": 2}, shard={"w": "tp"}).save(tmp_path / "out")
    with sw.Session(tmp_path / "out") as session:
        same, y = session.run(None, {"x": np.array(["a", "b", "", "d"], object)})
    assert same.tolist() == [True, False, True, False] and y.tolist() == words.tolist()
