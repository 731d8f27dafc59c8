"""A user's rule on 100,000 nodes, beside onnxscript's rewriter."""

from __future__ import annotations

import tempfile
from functools import partial
from pathlib import Path

import onnx
from onnx import helper

from benchmarks.harness import SHARDWRIGHT, Measured, command, python, race, self_timed

_OURS = """
import shardwright as sw

@sw.rule("Mul")
def square(node, op):
    x, y = node.inputs
    return op.Pow(x, op.constant(2, like=x)) if x is y else None

@sw.rule(lambda p, x: x * p.Sigmoid(x))
def swish(m, op):
    return op.QuickGelu(m.x, alpha=1.0, domain="com.microsoft")

rewrite = sw.rewrite
"""
_PEER = """
import onnx_ir as ir
from onnxscript import rewriter
from onnxscript.rewriter.pattern import RewriteRule

square = RewriteRule(
    lambda op, x: op.Mul(x, x), lambda op, x: op.Pow(x, op.Constant(value_float=2.0))
)
swish = RewriteRule(
    lambda op, x: op.Mul(x, op.Sigmoid(x)),
    lambda op, x: op.QuickGelu(x, alpha=1.0, _domain="com.microsoft"),
)

def rewrite(model, rules):
    return rewriter.rewrite(ir.from_proto(model), rules)
"""
_TIMED = """
import sys, time, onnx
model = onnx.load(sys.argv[1])
start = time.perf_counter()
result = rewrite(model, [globals()[sys.argv[2]]])
took = time.perf_counter() - start
made = sum(node.op_type in ("Pow", "QuickGelu") for node in result.graph)
assert made == len(model.graph.node) // 4
print(took)
"""


_COMMAND = """
import sys
ir.save(rewriter.rewrite(ir.load(sys.argv[1]), [globals()[sys.argv[2]]]), sys.argv[3])
"""


def chain(nodes: int) -> onnx.ModelProto:
    """Blocks of four nodes, in each of which each rule matches once."""
    made = []
    for i in range(nodes // 4):
        made += [
            helper.make_node("Sigmoid", [f"x{i}"], [f"gate{i}"]),
            helper.make_node("Mul", [f"x{i}", f"gate{i}"], [f"h{i}"]),
            helper.make_node("Mul", [f"h{i}", f"h{i}"], [f"square{i}"]),
            helper.make_node("Tanh", [f"square{i}"], [f"x{i + 1}"]),
        ]
    first, last = (helper.make_tensor_value_info(f"x{i}", 1, ["n", 8]) for i in (0, nodes // 4))
    graph = helper.make_graph(made, "chain", [first], [last])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)


def _run(script: str, model: Path, rule: str) -> Measured:
    return self_timed(python(script + _TIMED, model, rule))


def main(rounds: int = 5) -> None:
    """Through the API each starts from a ModelProto, and ends with an IR model."""
    with tempfile.TemporaryDirectory() as folder:
        model, out, rules = (Path(folder, name) for name in ("chain.onnx", "out.onnx", "rules.py"))
        rules.write_text(_OURS)
        ours = [SHARDWRIGHT, "rewrite", model, "--load", rules, "-o", out, "--force"]
        for nodes in (10_000, 100_000):
            onnx.save(chain(nodes), model)
            for rule, kind in (("square", "A node rule"), ("swish", "A pattern")):
                scripts = {"shardwright": _OURS, "onnxscript": _PEER}
                runs = {tool: partial(_run, text, model, rule) for tool, text in scripts.items()}
                race(f"{kind} on {nodes:,} nodes, {nodes // 4:,} matches", runs, rounds)
                commands = {
                    "shardwright": partial(command, *ours, "--no-validate", "--rule", rule),
                    "onnxscript": partial(python, _PEER + _COMMAND, model, rule, out),
                }
                race("The same as a command, from file to file", commands, rounds)


if __name__ == "__main__":
    main()
