"""The tables that `partition` prints."""

import onnx

from tests.support import parse, shardwright


def test_sizes_too_small_for_the_model_are_pointed_out(tmp_path):
    """Speech models need hundreds of samples for one frame."""
    text = "(float[1,4,samples] x) => (float[1,2,frames] y) { y = Conv<strides=[16]>(x, w) }"
    onnx.save(parse(text, w=(2, 4, 40)), source := tmp_path / "model.onnx")
    call = ["partition", source, "--mesh", "tp=2", "--shard", "w=_,tp,_", "--no-validate"]
    small = shardwright(*call, "-o", tmp_path / "small").out
    real = shardwright(*call, "-o", tmp_path / "real", "--dim", "samples=400").out
    assert "empty at these sizes" in small and "empty" not in real
    assert not [line for line in real.splitlines() if line.endswith(" ")]
