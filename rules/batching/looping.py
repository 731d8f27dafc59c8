"""The form that every op has: a Loop that runs it on one example after another."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from shardwright.graph.builder import Builder
from shardwright.graph.nodes import bodies, reads
from shardwright.rules.batching.deriving import copy
from shardwright.rules.batching.examples import Examples


def loop(
    nodes: Sequence[ir.Node], results: Sequence[ir.Value], examples: Examples
) -> list[ir.Value]:
    """Those results of some nodes, stacked."""
    op = examples.op
    inner = Builder(op.opsets, op.names)
    index = ir.val(op.names.fresh("example"), ir.DataType.INT64, [])
    going = ir.val(op.names.fresh("going"), ir.DataType.BOOL, [])
    start = inner.Unsqueeze(index, axes=[0])
    stop = inner.Add(start, inner.constant([1]))
    own: dict[ir.Value | None, ir.Value] = {}

    def declare(new: ir.Value, old: ir.Value) -> ir.Value:
        new.type, new.shape = old.type, old.shape
        return new

    for node in nodes:
        for value in reads(node):
            if value in examples and value not in own:
                # Not Gather: of each slice of strings, onnxruntime's copies only the first.
                row = inner.Slice(examples.stacked(value), start, stop, [0])
                own[value] = declare(inner.Squeeze(row, axes=[0]), value)
        made = copy(node, [own.get(value, value) for value in node.inputs], inner)
        made.name = node.name or made.name
        made.metadata_props.update(node.metadata_props)
        for nested in (nested for body in bodies(made) for nested in body.all_nodes()):
            for position, read in enumerate(nested.inputs):
                if read in own:
                    nested.replace_input_with(position, own[read])
        own.update(
            (old, declare(new, old)) for new, old in zip(made.outputs, node.outputs, strict=True)
        )
    outputs = [declare(inner.Identity(going), going), *(own[value] for value in results)]
    body = ir.Graph([index, going], outputs, nodes=inner.take(), name=op.names.fresh("one_example"))
    trips = op.Squeeze(examples.count, axes=[0])
    return list(op.Loop(trips, None, body=body, outputs=len(results)))
