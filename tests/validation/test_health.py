"""One model on its own, and the limits that a team can set."""

import onnx
import pytest

import shardwright as sw
from models import tiny
from tests.support import parse

DYNAMIC, SHAPES = "symbolic dimensions are dynamic", "declared shapes are true"


def failed(model, candidate=None, **options):
    return [c.name for c in sw.validate(model, candidate, **options).checks if not c.passed]


@pytest.mark.parametrize("options", [{}, {"cache": True}])
def test_a_sound_model_passes(options):
    assert sw.validate(tiny.transformer(**options)).passed


BROKEN = {
    "frozen batch": (DYNAMIC, "[n,4] y) { s = Constant<value_ints=[2,4]>() y = Reshape(x, s) }"),
    "squeezed batch": (DYNAMIC, "[n,4] y) { s = Squeeze(x) y = Softmax<axis=1>(s) }"),
    "false output": (SHAPES, "[n,4] y) { y = Concat<axis=0>(x, x) }"),
    "stale inside": (SHAPES, "[?,4] y) <float[n,4] h> { h = Concat<axis=0>(x, x) y = Relu(h) }"),
    "not finite": ("outputs are finite", "[n,4] y) { z = Sub(x, x) y = Div(x, z) }"),
    "constant": ("outputs depend on inputs", "[n,4] y) { y = Sub(x, x) }"),
    "unknown op": ("loads and runs", "[n,4] y) { y = local.Unknown(x) }"),
}


@pytest.mark.parametrize(("check", "text"), BROKEN.values(), ids=BROKEN)
def test_a_broken_export_fails_the_right_check(check, text):
    assert failed(parse(f"(float[n,4] x) => (float{text}")) == [check]


def test_a_mask_that_changes_nothing():
    model = parse("(float[n,s] x, int64[n,s] attention_mask) => (float[n,s] y) { y = Softmax(x) }")
    assert "mask" in sw.validate(model).problems()[0]


def test_the_end_of_a_range():
    model = parse(
        """(float[s,4] x) => (float[s,4] y) {
            zero = Constant<value_ints=[0]>()  n = Shape<end=1>(x)
            p = Slice(positions, zero, n)  y = Add(x, p) }""",
        positions=(64, 4),
    )
    assert failed(model, dims={"s": (1, 64)}) == []
    assert failed(model, dims={"s": (1, 65)}) == [DYNAMIC]


def test_data_that_is_cut_short(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(tiny.transformer(), path, save_as_external_data=True, location="data")
    (tmp_path / "data").write_bytes((tmp_path / "data").read_bytes()[:-100])
    assert failed(path) == ["external data is whole"]
    with pytest.raises(sw.ShardwrightError, match="cut short"):
        sw.validate(path, path)


def test_limits():
    model = parse("(float[n,64] x) => (float[n,64] y) { m = MatMul(x, w) y = Relu(m) }", w=(64, 64))
    parts = sw.partition(model, mesh={"tp": 2}, shard={"w": "tp, _"})
    assert not failed(model, max_opset=20, allowed_ops=["MatMul", "Relu"], max_memory="16KiB")
    assert len(failed(model, max_opset=19, allowed_ops=["MatMul"], max_memory=16383)) == 3
    assert not failed(model, parts, dims={"n": 2}, max_memory="9kB", max_traffic=512)
    assert len(failed(model, parts, dims={"n": 2}, max_memory="8kB", max_traffic=511)) == 2
    assert not failed(parts)
