"""Ops that keep their operand's shape, but read along some of its dimensions."""

from __future__ import annotations

import onnx_ir as ir

from shardwright.graph.nodes import axis
from shardwright.graph.values import ranked
from shardwright.ops.elementwise import broadcasting, same_shape
from shardwright.ops.factors import FactorRule
from shardwright.ops.registry import factors


@factors("Softmax", "LogSoftmax", "Hardmax", since=13)
def softmax(node: ir.Node) -> FactorRule:
    return same_shape(node, whole=[axis(node, default=-1)])


@factors("Softmax", "LogSoftmax", "Hardmax")
def softmax_of_a_flattened_operand(node: ir.Node) -> FactorRule:
    return same_shape(node, whole=range(axis(node, default=1), len(ranked(node.inputs[0]))))


@factors("LayerNormalization", "RMSNormalization")
def layer_norm(node: ir.Node) -> FactorRule:
    return broadcasting(node, whole=range(axis(node, default=-1), len(ranked(node.inputs[0]))))
