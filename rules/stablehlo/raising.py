"""Raising an ONNX model to StableHLO: the order of the steps, and what is in the way."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import onnx_ir as ir

from shardwright.dimensions import DimSizes
from shardwright.errors import ShardwrightError
from shardwright.formats.stablehlo import dialects
from shardwright.graph import editing
from shardwright.graph.builder import Builder
from shardwright.graph.nodes import NotConstant, opset, schema, stamp_versions
from shardwright.graph.shapes.inference import DECLARED_DOMAINS, infer_shapes
from shardwright.graph.values import describe, dims, stored
from shardwright.rewriting.driver import apply_rules
from shardwright.rewriting.rule import Replacement, rule
from shardwright.rules.inlining import inline
from shardwright.rules.opsets.form import Blocked
from shardwright.rules.stablehlo.from_onnx import (  # noqa: F401  # they register their ops
    contractions,
    control,
    elementwise,
    indexing,
    layout,
    recurrent,
    reductions,
    resizing,
    windows,
)
from shardwright.rules.stablehlo.from_onnx.registry import (
    RAISINGS,
    is_static,
    raise_node,
    type_problem,
)
from shardwright.rules.stablehlo.from_onnx.settling import fix_sizes, settle

_SIZE_OPS = ("Shape", "Size")
"""These are folded, unless an earlier node is in the way."""


def raise_to_stablehlo(model: ir.Model, sizes: DimSizes) -> None:
    """Replace every op of an ONNX model by StableHLO ops at these sizes, in place.

    Values keep their names and shardings. If anything is in the way, the error lists it all.
    """
    graph = model.graph
    # An argument cannot have a default, and old exporters list every weight as an input.
    graph.inputs[:] = [value for value in graph.inputs if not value.is_initializer()]
    inline(model)
    editing.remove_dead_code(graph)
    infer_shapes(model)
    unsized = fix_sizes(model, sizes)
    settle(model)
    blocked = _raise_nodes(model)
    problems = [*_input_problems(graph, unsized), *_node_problems(graph, blocked, bool(unsized))]
    if problems:
        raise ShardwrightError("\n  ".join(["cannot convert to StableHLO:", *problems]))
    editing.remove_dead_code(graph)
    domains = {dialects.STABLEHLO, *(node.domain for node in graph.all_nodes())}
    model.opset_imports.clear()
    model.opset_imports.update(dict.fromkeys(sorted(domains), 1) | {"": dialects.OPSET})
    model.ir_version = dialects.IR_VERSION
    stamp_versions(model)


def _raise_nodes(model: ir.Model) -> dict[ir.Node, str]:
    """Raise what can be. Return the reason for each node that has a rule and stayed."""
    blocked: dict[ir.Node, str] = {}

    def raise_op(node: ir.Node, op: Builder) -> Replacement:
        try:
            return raise_node(node, op)
        except Blocked as reason:
            blocked[node] = str(reason)
        except NotConstant as name:
            blocked[node] = f"its {str(name) or 'setting'} is not known before run time"
        except ValueError:
            blocked[node] = f"it cannot take {', '.join(describe(x) for x in node.inputs if x)}"
        return None

    apply_rules(model, [rule(*RAISINGS)(raise_op)])
    return blocked


def _input_problems(graph: ir.Graph, unsized: list[str]) -> Iterator[str]:
    if unsized:
        options = " ".join(f"--dim {name}=SIZE" for name in unsized)
        yield f"it needs a size for {', '.join(map(repr, unsized))}. Give {options}."
    for value in dict.fromkeys([*graph.inputs, *graph.outputs]):
        if problem := type_problem(value):
            yield f"{value.name!r}: {problem}"
        elif value.is_graph_input() and dims(value) is None:
            yield f"the input {value.name!r} has no shape. Export the model with one."


def _awaits_sizes(node: ir.Node) -> bool:
    """Whether the standard's body would have replaced a node, had its operands been static."""
    definition: Any = None if node.domain else schema(node.op_type, opset(node))
    has_body = definition and (definition.has_function or definition.has_context_dependent_function)
    return bool(has_body) and not all(is_static(x) for x in node.inputs if x is not None)


def _node_problems(graph: ir.Graph, blocked: Mapping[ir.Node, str], unsized: bool) -> list[str]:
    """A line for each op and reason. A node that only follows from another is left out."""
    groups: dict[str, list[str]] = {}
    for node in graph.all_nodes():
        if node.domain in DECLARED_DOMAINS:
            continue
        name = dialects.full_name(node).removeprefix(".")
        if name == "Constant":
            reason = None if stored(node.outputs[0]) else "sparse tensors are not supported"
        elif name in RAISINGS or name in ("Identity", *_SIZE_OPS):
            reason = None if unsized else blocked.get(node)
        else:
            reason = None if _awaits_sizes(node) else "there is no rule for it"
        if reason:
            label = node.name or node.outputs[0].name or ""
            groups.setdefault(f"{name}: {reason}", []).append(label)
    lines = [
        f"{reason} ({first!r}{f' and {len(others)} more' if others else ''})"
        for reason, (first, *others) in groups.items()
    ]
    advice = "Replace these nodes with `rewrite`, or cut out the rest of the model with `extract`."
    return [*lines, advice] if lines else []
