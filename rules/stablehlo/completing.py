"""Annotating the ops of a StableHLO program that have no counterpart in its ONNX form.

Shardings are decided on the ONNX form, where a softmax is one op and a broadcast is none. The ops
in between follow from their neighbours here, by the same propagation.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

import onnx_ir as ir

from shardwright.formats.stablehlo.dialects import REGIONS
from shardwright.graph.nodes import Link, all_nodes, bodies, model_values
from shardwright.graph.values import REASON, SHARDING, Dims, dims, shape_of, sharding_of
from shardwright.ops.factors import FactorRule, signature
from shardwright.propagation.spreading import propagate
from shardwright.rules.stablehlo.factors import factor_rule
from shardwright.sharding import sizes as sz
from shardwright.sharding.hints import IMPLIED
from shardwright.sharding.layout import WHOLE, Layout, even
from shardwright.sharding.spec import even_axes
from shardwright.sharding.tensor import Sharding

_DYNAMIC = sz.symbol("dynamic")


def complete_shardings(program: ir.Model, whole: Collection[ir.Value] = ()) -> None:
    """Annotate what can be, in place, as `IMPLIED`. What is annotated stays, as does `whole`."""
    values = [v for v in model_values(program) if dims(v)]
    before = {value: (value.shape, sharding_of(value)) for value in values}
    for value, (_, sharding) in before.items():
        # StableHLO does not say which dynamic sizes are equal. A wrong guess costs only a reshard.
        sizes = tuple([size if isinstance(size, int) else _DYNAMIC for size in dims(value) or ()])
        value.shape = shape_of(sizes)
        if sharding is not None or value in whole:
            value.meta[SHARDING] = _fixed(sharding or Sharding.whole(len(sizes)), sizes)
    graphs = [program.graph, *(function.graph for function in program.functions.values())]
    holder = ir.Node("", "Program", [], [ir.AttrGraphs(REGIONS, graphs)], num_outputs=0)
    propagate(ir.Graph([], [], nodes=[holder]), dict(_rules(program)))
    for value, (shape, sharding) in before.items():
        value.shape, found = shape, value.meta.pop(SHARDING, None)
        if sharding is not None:
            value.meta[SHARDING] = sharding
        elif found is not None and value not in whole:
            value.meta.pop(REASON, None)
            value.meta.update({SHARDING: found, IMPLIED: found})


def _fixed(sharding: Sharding, sizes: Dims) -> Sharding:
    """A closed sharding for these sizes."""

    def resized(layout: Layout) -> Layout:
        axes = even_axes(layout.factors[0]) if len(layout.factors) == 1 else None
        return even(_DYNAMIC, *axes) if axes else WHOLE

    pairs = zip(sharding.dims, sizes, strict=True)
    return Sharding(tuple(resized(x) if size == _DYNAMIC else x for x, size in pairs))


def _rules(program: ir.Model) -> Iterator[tuple[ir.Node, FactorRule]]:
    for node in all_nodes(program):
        if (edges := _edges(program, node)) is None:
            yield node, factor_rule(node)
        for sources, targets in edges or ():
            link, every = Link(node, sources, targets), range(len(dims(targets[0]) or ()))
            yield link, signature(link, [every] * len(sources), [every] * len(targets))


def _edges(
    program: ir.Model, node: ir.Node
) -> list[tuple[Sequence[ir.Value | None], Sequence[ir.Value]]] | None:
    """For an op that runs bodies: the values that pass into others, and so lie as they do."""
    function, regions = program.functions.get(node.op_identifier()), bodies(node)
    if function is not None or node.op_type == "named_computation":
        body = regions[0] if function is None else function.graph
        pairs = zip((*node.inputs, *body.outputs), (*body.inputs, *node.outputs), strict=True)
        return [([source], [target]) for source, target in pairs]
    if node.op_type == "while":
        return [
            ([operand, regions[1].outputs[i]], [node.outputs[i], *(r.inputs[i] for r in regions)])
            for i, operand in enumerate(node.inputs)
        ]
    if node.op_type in ("if", "case"):
        return [([r.outputs[i] for r in regions], [v]) for i, v in enumerate(node.outputs)]
    return None
