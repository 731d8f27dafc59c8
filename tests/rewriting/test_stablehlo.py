"""Rules run on a StableHLO program's own ops."""

import pytest

import shardwright as sw
from tests.support import shardwright

pytest.importorskip("jax")

PROGRAM = """
module @m {
  func.func public @main(%x: tensor<4x2xf32>, %y: tensor<4x2xf32>) -> tensor<4x2xf32> {
    %dead = stablehlo.sine %x : tensor<4x2xf32>
    %same = stablehlo.reshape %x : (tensor<4x2xf32>) -> tensor<4x2xf32>
    %a = stablehlo.exponential %same : tensor<4x2xf32>
    %b = stablehlo.exponential %x : tensor<4x2xf32>
    %c = func.call @difference(%a, %y) : (tensor<4x2xf32>, tensor<4x2xf32>) -> tensor<4x2xf32>
    %d = stablehlo.multiply %b, %c : tensor<4x2xf32>
    return %d : tensor<4x2xf32>
  }
  func.func private @difference(%a: tensor<4x2xf32>, %b: tensor<4x2xf32>) -> tensor<4x2xf32> {
    %0 = stablehlo.subtract %a, %b : tensor<4x2xf32>
    return %0 : tensor<4x2xf32>
  }
}
"""


@pytest.fixture
def program(tmp_path):
    (tmp_path / "in.mlir").write_text(PROGRAM)
    return tmp_path / "in.mlir"


def test_a_users_rule(program, tmp_path):
    @sw.rule(lambda p, a, b: p.subtract(a, b, domain="stablehlo"))
    def add_negation(m, op):
        return op.add_(m.a, op.negate(m.b, domain="stablehlo"), domain="stablehlo")

    sw.save(sw.rewrite(program, [add_negation]), tmp_path / "out.mlir")
    text = (tmp_path / "out.mlir").read_text()
    assert "stablehlo.negate" in text and "stablehlo.subtract" not in text
    assert sw.validate(program, tmp_path / "out.mlir").passed


def test_inline_and_simplify(program, tmp_path):
    rules = "--rule", "inline", "--rule", "simplify", "--rule", "legalize-broadcast"
    done = shardwright("rewrite", program, *rules, "-o", tmp_path / "out.mlir")
    assert done.code == 0, done.err
    left = [node.op_type for node in sw.load(tmp_path / "out.mlir").graph]
    assert left == ["exponential", "subtract", "multiply"]
