"""Nodes that do not fit their op are refused when the file is read."""

import onnx
import pytest

import shardwright as sw
from tests.support import parse, shardwright

MISFITS = {
    "y = MatMul(x)": "lacks the input 'B'",
    "y = Relu(x, x)": "has 2 inputs, and takes 1",
    "y = Concat(x, x)": "lacks the attribute 'axis'",
    'y = Softmax<axis = "last">(x)': "has STRING for 'axis', which must be INT",
    "y = Relu(x) = Neg(x)": "has no outputs",
}


@pytest.mark.parametrize("nodes", MISFITS)
@pytest.mark.parametrize(
    "call", [["partition", "--devices", 2], ["batch", "--input", "x"], ["report"]]
)
def test_a_misfit_gets_one_error(tmp_path, nodes, call):
    source = tmp_path / "model.onnx"
    onnx.save(parse(f"(float[n,4] x) => (float[n,4] y) {{ {nodes} }}"), source)
    output = tmp_path / ("out.html" if call == ["report"] else "out.onnx")
    outcome = shardwright(*call, source, "-o", output)
    assert outcome.code == 2 and MISFITS[nodes] in outcome.err
    assert list(tmp_path.iterdir()) == [source]


def test_omitted_inputs_and_ops_outside_the_standard_are_accepted():
    nodes = "t = Clip(x, , top) y = SimplifiedLayerNormalization(t, scale)"
    model = parse(f"(float[n,4] x) => (float[n,4] y) {{ {nodes} }}", top=(), scale=(4,))
    assert len(sw.load(model).graph) == 2
