"""The rule that restates each node at the target opset, and the list of what it could not.

A node takes the first way that works: as it is; with its settings moved between attributes and
inputs, after the changes of meaning that it crosses; in a wider type; as the standard's own body.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import onnx
import onnx_ir as ir

from shardwright.errors import ShardwrightError
from shardwright.graph.builder import Builder
from shardwright.graph.nodes import all_graphs, opset, schema
from shardwright.graph.shapes.inference import infer_shapes
from shardwright.rewriting.driver import apply_rules
from shardwright.rewriting.rule import ANY_OP, Replacement, rule
from shardwright.rules.inlining import inline
from shardwright.rules.opsets import arithmetic, layout  # noqa: F401  # they register changes
from shardwright.rules.opsets.definitions import expand_definition
from shardwright.rules.opsets.element_types import type_problem, widened
from shardwright.rules.opsets.form import Blocked, Form, changes_between
from shardwright.rules.opsets.kernels import kernel_problem

OLDEST_TARGET = 9
"""Before it, a Constant cannot hold integers and Max does not broadcast."""


def convert_opset(model: ir.Model, target: int) -> None:
    """Move a model, whose shapes are inferred, to that version of the standard domain, in place.

    Local functions are inlined only if converting their bodies depends on the call. The IR version
    rises if the opset needs that. If nodes are in the way, the error lists them all, and the model
    is left half converted.
    """
    source, newest = model.opset_imports.get("", target), onnx.defs.onnx_opset_version()
    if source != target and not OLDEST_TARGET <= target <= newest:
        raise ShardwrightError(
            f"cannot convert to opset {target}. Choose one from {OLDEST_TARGET} to {newest}."
        )
    if source > newest:
        raise ShardwrightError(
            f"the model has opset {source}, and this onnx package knows {newest}. Upgrade onnx."
        )
    if any(_depends_on_call(n, target) for f in model.functions.values() for n in f.all_nodes()):
        inline(model)
        infer_shapes(model)
    model.opset_imports[""] = target
    for function in model.functions.values():
        function.opset_imports[""] = target
    conversion = _Conversion(target, {node for graph in all_graphs(model) for node in graph})
    apply_rules(model, [rule(ANY_OP)(conversion.restate)])
    conversion.refuse_if_blocked(model)
    if target > source:
        needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", target)], True)
        model.ir_version = max(model.ir_version, needed)


def _is_redefined(node: ir.Node, target: int) -> bool:
    old, new = schema(node.op_type, opset(node)), schema(node.op_type, target)
    if node.domain or old is None:  # onnxruntime keeps a few ops of its own in the standard domain
        return False
    return new is None or new.since_version != old.since_version


def _depends_on_call(node: ir.Node, target: int) -> bool:
    """Whether a node in a function needs types, shapes or attributes that only a call gives."""
    return _is_redefined(node, target) and (
        target < opset(node)
        or any(attribute.is_ref() for attribute in node.attributes.values())
        or bool(changes_between(node.op_type, opset(node), target))
    )


@dataclass
class _Conversion:
    target: int
    original: set[ir.Node]
    blocked: dict[ir.Node, str] = field(default_factory=dict)
    origin: dict[ir.Node, tuple[str, str]] = field(default_factory=dict)
    """For each node made here, the op and the name of the user's node that it stands for."""

    def restate(self, node: ir.Node, op: Builder) -> Replacement:
        """Say a node at the target opset."""
        results: Replacement = None
        if _is_redefined(node, self.target):
            try:
                results = self._replacement(node, op)
            except Blocked as reason:
                self.blocked[node] = str(reason)
                return None
            finally:
                op.opsets[""] = self.target
        elif node not in self.original and (problem := type_problem(node, self.target)):
            self.blocked[node] = problem
        if results is None:
            node.version = self.target
        for new in op.nodes:
            self.origin[new] = self._origin(node)
        return results

    def _replacement(self, node: ir.Node, op: Builder) -> Replacement:
        form = Form(node, op, self.target)
        try:
            for change in changes_between(node.op_type, form.source, self.target):
                if (results := change(form)) is not None:
                    return results
            problem = type_problem(node, self.target) if self.target < form.source else None
            if problem := problem or kernel_problem(node, self.target):
                if (wide := widened(node, op, self.target)) is not None:
                    return wide
                raise Blocked(problem)
            return form.build()
        except Blocked:
            if (body := expand_definition(node, op)) is None:
                raise
            return body

    def _origin(self, node: ir.Node) -> tuple[str, str]:
        return self.origin.get(node) or (node.op_type, node.name or node.outputs[0].name or "")

    def refuse_if_blocked(self, model: ir.Model) -> None:
        """Raise one error that has a line for each op and reason."""
        groups: dict[str, dict[str, None]] = {}
        for node in (n for graph in all_graphs(model) for n in graph if n in self.blocked):
            op_type, name = self._origin(node)
            through = "" if op_type == node.op_type else f", through {node.op_type}"
            groups.setdefault(f"{op_type}{through}: {self.blocked[node]}", {})[name] = None
        if not groups:
            return
        lines = [f"cannot convert to opset {self.target}. At that opset:"]
        for reason, (first, *others) in groups.items():
            lines.append(f"  {reason} ({first!r}{f' and {len(others)} more' if others else ''})")
        lines.append("Choose an opset nearer the model's own, or rewrite these nodes first.")
        raise ShardwrightError("\n".join(lines))
