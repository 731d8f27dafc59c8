"""Weights stay in their files, wherever users keep them, and shares stream out exactly."""

import io
import tracemalloc

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardwright as sw
from models import tiny
from shardwright.formats import weights
from tests.support import assert_close, parse, reference, shardwright


@given(
    st.data(),
    st.sampled_from([np.float32, ml_dtypes.bfloat16, ml_dtypes.int4]),
    st.integers(1, 200),
)
def test_a_streamed_share_is_what_numpy_selects(tmp_path_factory, data, dtype, chunk):
    shape = data.draw(st.lists(st.integers(1, 6), min_size=1, max_size=3))
    array = np.random.default_rng(0).integers(-8, 8, shape).astype(dtype)
    kept = [data.draw(st.none() | st.sets(st.integers(0, size - 1))) for size in shape]
    selection = [None if k is None else np.array(sorted(k), np.int64) for k in kept]
    path = tmp_path_factory.mktemp("weights") / "data"
    path.write_bytes(b"head" + onnx.numpy_helper.from_array(array).raw_data)
    share = weights.TensorShare(
        weights.StoredTensor(weights.DataFile(path), 4, ir.Tensor(array)), selection
    )
    out = io.BytesIO()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(weights, "CHUNK", chunk)
        weights.write_tensor(share, out)
    picked = [np.arange(n) if s is None else s for n, s in zip(shape, selection, strict=True)]
    assert out.getvalue() == onnx.numpy_helper.from_array(array[np.ix_(*picked)]).raw_data


@pytest.mark.parametrize("external", [False, True])
def test_partitioning_never_holds_a_weight(tmp_path, external):
    model = parse("(float[n,2048] x) => (float[n,4096] y) { y = MatMul(x, w) }", w=(2048, 4096))
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=external)
    sw.partition(tiny.transformer(), devices=2).save(tmp_path / "imports")
    tracemalloc.start()
    sw.partition(tmp_path / "model.onnx", mesh={"tp": 2}, shard={"w": "_, tp"}).save(
        tmp_path / "out"
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2048 * 4096 * 4 / 8


def save_with_data(folder):
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(
        tiny.transformer(), folder / "model.onnx", save_as_external_data=True, location="w.bin"
    )
    return folder / "model.onnx"


def test_a_model_in_the_hugging_face_cache_splits_and_then_needs_nothing_of_it(tmp_path):
    save_with_data(tmp_path / "blobs")
    snapshot = tmp_path / "snapshots" / "abc"
    snapshot.mkdir(parents=True)
    for name, blob in (("model.onnx", "1f"), ("w.bin", "2e")):
        (tmp_path / "blobs" / name).rename(tmp_path / "blobs" / blob)
        (snapshot / name).symlink_to(f"../../blobs/{blob}")
    done = shardwright("partition", snapshot / "model.onnx", "--devices", 2, "-o", tmp_path / "out")
    assert done.code == 0, done.err
    for blob in (tmp_path / "blobs").iterdir():
        blob.unlink()
    moved, feeds = (tmp_path / "out").rename(tmp_path / "moved"), tiny.tokens(2, 3)
    assert_close([sw.run(moved, feeds)["logits"]], reference(tiny.transformer(), feeds))


@pytest.mark.parametrize("how", ["parent", "absolute", "link"])
def test_external_data_cannot_lie_outside_the_models_folder(tmp_path, how):
    path = save_with_data(tmp_path / "model")
    secret = (tmp_path / "model" / "w.bin").rename(tmp_path / "secret.bin")
    model = onnx.load(path, load_external_data=False)
    location = {"parent": "../secret.bin", "absolute": str(secret), "link": "link.bin"}[how]
    (tmp_path / "model" / "link.bin").symlink_to(secret)
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        entry.value = location if entry.key == "location" else entry.value
    path.write_bytes(model.SerializeToString())
    np.savez(tmp_path / "in.npz", **tiny.tokens(1, 2))
    for command in (["inspect"], ["validate"], ["run", "--inputs", tmp_path / "in.npz"]):
        done = shardwright(*command, path)
        assert done.code != 0
        assert "outside the model's folder" in done.err + done.out


@pytest.mark.parametrize(("kept", "said"), [(None, "is missing"), (1000, "is cut short")])
def test_without_its_data_a_model_can_be_inspected_but_not_split(tmp_path, kept, said):
    path, data = save_with_data(tmp_path), tmp_path / "w.bin"
    data.unlink() if kept is None else data.write_bytes(data.read_bytes()[:kept])
    assert shardwright("inspect", path).code == 0
    done = shardwright("partition", path, "--devices", 2, "-o", tmp_path / "out")
    assert (done.code, said in done.err, (tmp_path / "out").exists()) == (2, True, False)
