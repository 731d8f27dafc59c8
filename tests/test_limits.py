"""Input past a stated limit is refused quickly, in little memory."""

import onnx
import pytest
from onnx import TensorProto, helper

from tests.ranks import SHARDWRIGHT, limited
from tests.support import parse

RELU = "(float[n,4] x) => (float[n,4] y) { y = Relu(x) }"
SPLIT = ["partition", "--mesh", "tp=2", "--shard", "x=tp, _", "-o", "out"]


def calls(levels, each):
    """Functions of which each calls the next, that many times."""
    header = '<domain: "local", opset_import: ["": 20, "local": 1]>'
    body = "t = local.F{0}(x)  y = local.F{0}(t)" if each == 2 else "y = local.F{0}(x)"
    functions = [f"{header} F{i} (x) => (y) {{ {body.format(i + 1)} }}" for i in range(levels)]
    functions.append(f"{header} F{levels} (x) => (y) {{ y = Relu(x) }}")
    return parse(RELU.replace("Relu", "local.F0"), functions="\n".join(functions))


def nested_branches(levels):
    model = parse("(float[n,4] x, bool c) => (float[n,4] y) { y = Relu(x) }")
    graph = model.graph
    for level in range(levels):
        del graph.node[:]
        node = graph.node.add(op_type="If", input=["c"], output=[graph.output[0].name])
        for name in ("then_branch", "else_branch"):
            graph = node.attribute.add(name=name, type=onnx.AttributeProto.GRAPH).g
            graph.node.add(op_type="Relu", input=["x"], output=[f"{name}{level}"])
            graph.output.append(helper.make_tensor_value_info(f"{name}{level}", 1, None))
    return model


def many_nodes():
    one = onnx.ModelProto(graph=onnx.GraphProto(node=[onnx.NodeProto(op_type="Relu")] * 1000))
    return parse(RELU).SerializeToString() + one.SerializeToString() * 2001


def hollow_weight():
    model = parse("(float[n,4] x) => (float[n,m] y) { y = MatMul(x, w) }")
    model.graph.initializer.add(name="w", data_type=TensorProto.FLOAT, dims=[4, 10**12])
    return model


CASES = {
    "devices": (lambda: parse(RELU), ["plan", "--devices", 10**9], "The limit is 4096"),
    "nodes": (many_nodes, SPLIT, "the limit is 2,000,000"),
    "inlined nodes": (lambda: calls(25, 2), SPLIT, "the limit is 2,000,000"),
    "nested calls": (lambda: calls(2000, 1), SPLIT, "more than 30 deep"),
    "nested subgraphs": (lambda: nested_branches(200), SPLIT, "more than 30 deep"),
    "generated inputs": (lambda: parse(RELU), ["validate", "--dim", f"n={10**12}"], "elements"),
    "a weight without data": (hollow_weight, ["plan", "--devices", 2], "does not fit its type"),
}


def capped(*line, cwd):
    return limited("-d 2097152 -t 20", SHARDWRIGHT, *line, cwd=cwd)  # 2 GiB, 20 seconds


@pytest.mark.parametrize("case", CASES)
def test_past_a_limit(case, tmp_path):
    build, line, said = CASES[case]
    model = build()
    (tmp_path / "m.onnx").write_bytes(
        model if isinstance(model, bytes) else model.SerializeToString()
    )
    done = capped(*line, "m.onnx", cwd=tmp_path)
    assert done.returncode == 2, done.stderr
    assert said in done.stderr
    assert "Traceback" not in done.stderr
    assert not (tmp_path / "out").exists()


def test_a_huge_constant_is_not_folded(tmp_path):
    model = parse("""(float[1] x) => (float[a,b] y) <int64[2] shape = {1000000, 1000000}> {
        zeros = ConstantOfShape(shape)  y = Add(zeros, x)
    }""")
    onnx.save(model, tmp_path / "m.onnx")
    done = capped(
        "rewrite", "m.onnx", "--rule", "simplify", "--no-validate", "-o", "o.onnx", cwd=tmp_path
    )
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "o.onnx").stat().st_size < 1000
