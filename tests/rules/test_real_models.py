import onnx
import pytest

import shardwright as sw
from models import real
from tests.rewriting.support import fuse_layer_norm, ops

pytestmark = pytest.mark.real

# The fewest nodes that onnxscript, onnxslim or onnxsim leave, as benchmarks/simplify.py shows.
BEST_PEER = {"minilm": 454, "smollm2": 2142, "piper": 2641, "kokoro": 2451, "silero": 88}


def assert_valid(source, result, folder):
    sw.save(result, folder / "out.onnx")
    try:
        report = sw.validate(source, folder / "out.onnx")
    finally:
        for file in folder.glob("out.onnx*"):
            file.unlink()
    assert report.passed, report.problems()


@pytest.mark.parametrize("rule", ["simplify", "legalize-broadcast"])
@pytest.mark.parametrize("name", real.RECIPES)
def test_a_real_model_survives(name, rule, tmp_path):
    assert_valid(real.path(name), sw.rewrite(real.path(name), ["inline", rule]), tmp_path)


@pytest.mark.parametrize("name", BEST_PEER)
def test_simplify_leaves_no_more_nodes_than_the_peers(name):
    result = sw.rewrite(real.path(name), ["simplify"])
    assert len(list(result.graph.all_nodes())) <= BEST_PEER[name] * 1.05


@pytest.mark.parametrize("opset", [11, 17, 20])
def test_all_of_minilms_layer_norms_fuse(opset, tmp_path):
    model = onnx.load(real.path("minilm").resolve())
    result = sw.rewrite(onnx.version_converter.convert_version(model, opset), [fuse_layer_norm])
    assert ops(result).count("LayerNormalization") == 13 and "ReduceMean" not in ops(result)
    assert_valid(real.path("minilm"), result, tmp_path)
