"""A device's segments keep the fused kernels that onnxruntime finds in the whole model."""

from collections import Counter

import onnx
import onnxruntime as ort
import pytest

import shardwright as sw
from models import tiny


def fused_kernels(path, scratch):
    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.optimized_model_filepath = str(scratch / "optimized.onnx")
    ort.InferenceSession(path, options)
    nodes = onnx.load(options.optimized_model_filepath, load_external_data=False).graph.node
    return Counter(node.op_type for node in nodes if node.domain)


@pytest.mark.parametrize("options", [{}, {"fused": True}, {"kv_heads": 2, "cache": True}])
def test_cutting_loses_no_fusion(options, tmp_path):
    onnx.save(tiny.transformer(**options), source := tmp_path / "model.onnx")
    sw.partition(source, devices=2, strategy="tensor").save(tmp_path / "out")
    whole = fused_kernels(source, tmp_path)
    assert whole.keys() >= {"BiasGelu", "FusedMatMul"}
    for device in (tmp_path / "out").glob("device_*"):
        segments = (fused_kernels(path, tmp_path) for path in device.glob("*.onnx"))
        assert sum(segments, Counter()) >= whole
