"""Applies rules to a model until none matches, in time linear in the graph."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Sequence

import onnx_ir as ir

from shardwright.errors import ShardwrightError
from shardwright.graph import editing
from shardwright.graph.builder import Builder
from shardwright.graph.names import Names
from shardwright.graph.nodes import NotConstant, all_graphs, bodies, reads
from shardwright.rewriting.rule import ANY_OP, Declined, Rule

_DEEPEST = 200
"""Rewrites of the results of rewrites, past which the rules are taken to loop."""


def apply_rules(model: ir.Model, rules: Sequence[Rule]) -> Counter[str]:
    """Rewrite a model, whose shapes are inferred, in place. Count what each rule did."""
    by_root: dict[tuple[str, str], list[Rule]] = {}
    for rule in rules:
        for op_type in rule.op_types:
            by_root.setdefault((rule.domain, op_type), []).append(rule)
    names, counts = Names.of(model), Counter[str]()
    pending = deque(node for graph in all_graphs(model) for node in graph)
    lineage: dict[ir.Node, tuple[str, ...]] = {}
    while pending:
        node = pending.popleft()
        roots = (node.domain, node.op_type), (node.domain, ANY_OP)
        for rule in (rule for root in roots for rule in by_root.get(root, ())):
            if node.graph is None:
                break
            op = Builder(model.opset_imports, names)
            if not _try(rule, node, op):
                continue
            counts[rule.name] += 1
            model.opset_imports.update(op.opsets)
            history = (*lineage.pop(node, ()), rule.name)
            if len(history) > _DEEPEST:
                looping = ", ".join(sorted(set(history[-_DEEPEST // 2 :])))
                raise ShardwrightError(f"these rules undo or repeat each other forever: {looping}.")
            made = [n for new in op.nodes for n in _with_nested(new)]
            lineage.update(dict.fromkeys(made, history))
            pending.extendleft(reversed(made))
    return counts


def _with_nested(node: ir.Node) -> list[ir.Node]:
    return [node, *(inner for body in bodies(node) for inner in body.all_nodes())]


def _try(rule: Rule, node: ir.Node, op: Builder) -> bool:
    try:
        result = rule.rewrite(node, op)
    except NotConstant:
        result = None
    if result is None or isinstance(result, Declined):
        for new in op.nodes:
            editing.detach(new)
        return False
    operands = reads(node)
    editing.replace(node, [result] if isinstance(result, ir.Value) else result, op)
    editing.remove_if_unused([*operands, *(value for new in op.nodes for value in new.outputs)])
    return True
