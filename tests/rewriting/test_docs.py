"""The examples in docs/rules.md run, in order, as a reader would run them."""

import re
import shlex
from pathlib import Path

import onnx

from tests.rewriting.support import spelled_out
from tests.support import parse, shardwright

PAGE = (Path(__file__).parents[2] / "docs" / "rules.md").read_text()


def test_the_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = spelled_out(
        11,
        extra="q = MatMul(y, wq)  k = MatMul(y, wk)",
        outputs=", float[n,8,4] q, float[n,8,2] k",
    )
    model.graph.initializer.extend(parse("() => () {}", wq=(8, 4), wk=(8, 2)).graph.initializer)
    onnx.save(model, "model.onnx")
    blocks = re.findall(r"```(\w+)\n(.*?)```", PAGE, re.DOTALL)
    first_rule = next(code for language, code in blocks if language == "python")
    assert len([line for line in first_rule.splitlines() if line]) <= 10
    Path("fuse.py").write_text(first_rule)
    namespace, printed = {}, ""
    for language, code in blocks:
        if language == "python":
            exec(code, namespace)
        elif language == "sh":
            done = shardwright(*shlex.split(code)[1:])
            assert done.code == 0, done.err
            printed = done.out
        else:
            assert code in printed
    assert "LayerNormalization" in [node.op_type for node in onnx.load("fused.onnx").graph.node]
