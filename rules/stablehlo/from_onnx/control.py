"""Control flow. The rule driver goes on to raise the nodes of each body."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from shardwright.formats.stablehlo import dialects
from shardwright.rules.opsets.form import Blocked
from shardwright.rules.stablehlo.from_onnx.emitter import Hlo, dtype, shape
from shardwright.rules.stablehlo.from_onnx.registry import is_static, raises


@raises("If")
def branch(node: ir.Node, h: Hlo, condition: ir.Value) -> Sequence[ir.Value]:
    """`if`, where both branches give the same shapes; or the branch that the sizes decide."""
    if not all(map(is_static, node.outputs)):
        raise Blocked("its branches give different shapes")
    branches = [node.attributes[name].as_graph() for name in ("then_branch", "else_branch")]
    regions = [graph.clone(allow_outer_scope_values=True) for graph in branches]
    results = [(dtype(value), shape(value)) for value in node.outputs]
    operands = [h.reshape(condition, ())]
    return dialects.build(h.op, "stablehlo.if", operands, results, {"regions": regions})
