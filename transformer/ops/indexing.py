"""Ops that read elements by index."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from shardwright.graph.nodes import axis, setting
from shardwright.graph.values import ranked
from shardwright.ops.factors import Entry, FactorRule, Label, signature
from shardwright.ops.local import Local
from shardwright.ops.registry import factors, local_form

MASKABLE = {ir.DataType[name] for name in ("FLOAT", "FLOAT16", "DOUBLE", "INT32", "INT64", "UINT8")}
"""The types for which onnxruntime has a Where."""


def localize(local: Local, indices: ir.Value, label: Label) -> tuple[ir.Value, ir.Value]:
    """Indices into this device's range of a contiguous factor, and whether each lies in it.

    One that lies on another device becomes 0. One that is out of range stays so, and fails as it
    does in the source model.
    """
    op, size = local.op, local.device.size
    whole, indices = size(local.rule.size(label)), op.Cast(indices, to=ir.DataType.INT64)
    indices = op.Where(op.Less(indices, 0), op.Add(indices, whole), indices)
    shifted = op.Sub(indices, size(local.offset(label)))
    inside = op.And(op.Greater(shifted, -1), op.Less(shifted, size(local.length(label))))
    valid = op.And(op.Greater(indices, -1), op.Less(indices, whole))
    return op.Where(inside, shifted, op.Where(valid, 0, whole)), inside


@factors("Gather")
def gather(node: ir.Node) -> FactorRule:
    data, along = range(len(ranked(node.inputs[0]))), axis(node)
    indices = [f"index{i}" for i in range(len(ranked(node.inputs[1])))]
    result: list[Entry] = [*data[:along], *indices, *data[along + 1 :]]
    summed = [along] if node.outputs[0].dtype in MASKABLE else []
    return signature(
        node, [data, indices], [result], reduced=summed, contiguous=summed, linear=[(0,)]
    )


@local_form("Gather")
def look_up_own_rows(local: Local) -> ir.Value | Sequence[ir.Value]:
    along = axis(local.node)
    if not local.layout(along):
        return local.copy()
    indices, inside = localize(local, local.input(1), along)
    (rows,) = local.copy([local.input(0), indices])
    if after := len(local.operands[0].dims) - along - 1:
        inside = local.op.Unsqueeze(inside, axes=list(range(-after, 0)))
    return local.op.Where(inside, rows, 0)


@factors("GatherND")
def gather_nd(node: ir.Node) -> FactorRule | None:
    rank, (*outer, depth) = len(ranked(node.inputs[0])), ranked(node.inputs[1])
    if not isinstance(depth, int):
        return None
    batch = setting(node, "batch_dims", 0)
    slices = [f"slice{i}" for i in range(rank - batch - depth)]
    data: list[Entry] = [*range(batch), *[None] * depth, *slices]
    return signature(node, [data, [*range(len(outer)), None]], [[*range(len(outer)), *slices]])
