"""Ops that keep their operand's shape, but read along some of its dimensions.

Where such a dimension is split, the devices exchange statistics along it.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from shardwright.graph.nodes import axis, operand, opset, setting
from shardwright.graph.values import ranked
from shardwright.ops.elementwise import same_shape, trailing
from shardwright.ops.factors import Entry, FactorRule, Label, signature
from shardwright.ops.local import Local
from shardwright.ops.registry import factors, local_form
from shardwright.ops.statistics import as_result, mean, moments, peak, total, widened
from shardwright.sharding.sizes import Size

_EPSILON = 1e-5


def _rank(node: ir.Node) -> int:
    return len(ranked(node.inputs[0]))


def softmax_axes(node: ir.Node) -> range:
    """The dimensions of one distribution. Before opset 13, all from the axis on."""
    if opset(node) < 13:
        return range(axis(node, default=1), _rank(node))
    return range(axis(node, default=-1), axis(node, default=-1) + 1)


@factors("Softmax", "LogSoftmax")
def softmax(node: ir.Node) -> FactorRule:
    return same_shape(node, exchanged=softmax_axes(node))


@local_form("Softmax", "LogSoftmax")
def softmax_from_global_sums(local: Local) -> ir.Value | Sequence[ir.Value]:
    if not local.axes(axes := softmax_axes(local.node)):
        return local.copy()
    op, x = local.op, widened(local, local.input(0))
    shifted = op.Sub(x, peak(local, x, axes))
    weights = op.Exp(shifted)
    mass = total(local, weights, axes)
    logs = local.node.op_type == "LogSoftmax"
    return as_result(local, op.Sub(shifted, op.Log(mass)) if logs else op.Div(weights, mass))


def _spread(local: Local, variance: ir.Value) -> ir.Value:
    return local.op.Sqrt(local.op.Add(variance, setting(local.node, "epsilon", _EPSILON)))


def _scaled(local: Local, x: ir.Value, after: int = 0) -> ir.Value:
    """Apply operands 1 and 2, the scale and the bias, which lack the last `after` dimensions."""
    for index, apply in ((1, local.op.Mul), (2, local.op.Add)):
        if operand(local.node, index) is not None:
            value = local.op.Cast(local.input(index), to=x.dtype)
            x = apply(x, local.op.Unsqueeze(value, axes=[*range(1, after + 1)]) if after else value)
    return as_result(local, x)


@factors("LayerNormalization", "RMSNormalization")
def layer_norm(node: ir.Node) -> FactorRule:
    rank, first = _rank(node), axis(node, default=-1)
    statistic = [*range(first), *[None] * (rank - first)]
    operands = [trailing(value, rank) for value in node.inputs]
    results: list[Sequence[Entry]] = [range(rank), statistic, statistic]
    return signature(node, operands, results, exchanged=range(first, rank))


@local_form("LayerNormalization", "RMSNormalization")
def layer_norm_from_global_moments(local: Local) -> Sequence[ir.Value]:
    node, op = local.node, local.op
    if not local.axes(axes := range(axis(node, default=-1), _rank(node))):
        return local.copy()
    x = widened(local, local.input(0))
    if node.op_type == "RMSNormalization":
        return [_scaled(local, op.Div(x, _spread(local, mean(local, op.Mul(x, x), axes))))]
    centre, deviation, variance = moments(local, x, axes)
    spread = _spread(local, variance)
    results = [_scaled(local, op.Div(deviation, spread))]
    if len(node.outputs) > 1:
        results.append(as_result(local, centre, 1))
    if len(node.outputs) > 2:
        results.append(as_result(local, op.Div(1, spread), 2))
    return results


def _in_training(node: ir.Node) -> bool:
    return bool(setting(node, "training_mode", 0)) or any(v.name for v in node.outputs[1:])


@factors("BatchNormalization")
def batch_norm(node: ir.Node) -> FactorRule:
    axes = range(_rank(node))
    across = [index for index in axes if index != 1 and _in_training(node)]
    operands: list[Sequence[Entry] | None] = [axes, *[[1] if len(axes) > 1 else None] * 4]
    if opset(node) < 14:  # What the further results mean was never settled.
        return signature(node, operands, operands, whole=across)
    return signature(node, operands, operands, exchanged=across)


@local_form("BatchNormalization")
def batch_norm_from_global_moments(local: Local) -> Sequence[ir.Value]:
    node, op = local.node, local.op
    if not local.axes(local.rule.exchanged):
        return local.copy()
    axes = [index for index in range(_rank(node)) if index != 1]
    centre, deviation, variance = moments(local, widened(local, local.input(0)), axes)
    results = [_scaled(local, op.Div(deviation, _spread(local, variance)), max(_rank(node) - 2, 0))]
    momentum = setting(node, "momentum", 0.9)
    for index, current in zip(range(1, len(node.outputs)), (centre, variance), strict=False):
        kept = op.Mul(widened(local, local.input(index + 2)), momentum)
        running = op.Add(kept, op.Mul(op.Reshape(current, [-1]), 1 - momentum))
        results.append(as_result(local, running, index))
    return results


@factors("InstanceNormalization")
def instance_norm(node: ir.Node) -> FactorRule:
    axes = range(_rank(node))
    return signature(node, [axes, [1], [1]], [axes], exchanged=axes[2:])


@local_form("InstanceNormalization")
def instance_norm_from_global_moments(local: Local) -> ir.Value | Sequence[ir.Value]:
    if not local.axes(axes := range(2, _rank(local.node))):
        return local.copy()
    _, deviation, variance = moments(local, widened(local, local.input(0)), axes)
    return _scaled(local, local.op.Div(deviation, _spread(local, variance)), len(axes))


@factors("GroupNormalization", since=21)
def group_norm(node: ir.Node) -> FactorRule:
    groups, image = setting(node, "num_groups"), range(2, _rank(node))
    channel: Entry = ("group", "member")
    sizes: dict[Label, Size] = {"group": groups, "member": ranked(node.inputs[0])[1] // groups}
    x = [0, channel, *image]
    return signature(
        node, [x, [channel], [channel]], [x], sizes=sizes, exchanged=["member", *image]
    )


@factors("GroupNormalization")
def group_norm_with_a_scale_for_each_group(node: ir.Node) -> FactorRule:
    x = [0, *[None] * (_rank(node) - 1)]
    return signature(node, [x], [x])


@local_form("GroupNormalization")
def group_norm_from_global_moments(local: Local) -> ir.Value | Sequence[ir.Value]:
    op, labels = local.op, local.rule.exchanged
    if not local.axes(labels):
        return local.copy(num_groups=local.length("group")) if labels else local.copy()
    x = widened(local, local.input(0))
    grouped = op.Reshape(x, op.Concat([0], local.device.sizes([local.length("group"), -1]), axis=0))
    _, deviation, variance = moments(local, grouped, [2], labels)
    normal = op.Reshape(op.Div(deviation, _spread(local, variance)), op.Shape(x))
    return _scaled(local, normal, _rank(local.node) - 2)


def _variance_axes(node: ir.Node) -> list[int]:
    return sorted({i % _rank(node) for i in setting(node, "axes", [0, 2, 3]) or range(_rank(node))})


@factors("MeanVarianceNormalization")
def mean_variance_norm(node: ir.Node) -> FactorRule:
    return same_shape(node, exchanged=_variance_axes(node))


@local_form("MeanVarianceNormalization")
def standardize_by_global_moments(local: Local) -> ir.Value | Sequence[ir.Value]:
    if not local.axes(axes := _variance_axes(local.node)):
        return local.copy()
    op = local.op
    _, deviation, variance = moments(local, widened(local, local.input(0)), axes)
    return as_result(local, op.Div(deviation, op.Add(op.Sqrt(variance), 1e-9)))


@factors("LpNormalization")
def lp_norm(node: ir.Node) -> FactorRule:
    return same_shape(node, exchanged=[axis(node, default=-1)])


@local_form("LpNormalization")
def divide_by_the_global_norm(local: Local) -> ir.Value | Sequence[ir.Value]:
    if not local.axes(axes := [axis(local.node, default=-1)]):
        return local.copy()
    op, x = local.op, widened(local, local.input(0))
    if setting(local.node, "p", 2) == 1:
        norm = total(local, op.Abs(x), axes)
    else:
        norm = op.Sqrt(total(local, op.Mul(x, x), axes))
    is_zero = op.Sub(1, op.Cast(op.Greater(norm, 0), to=x.dtype))  # Zeros stay zeros.
    return as_result(local, op.Div(x, op.Add(norm, is_zero)))
