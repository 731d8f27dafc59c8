"""Finding the value at which a difference between two models starts."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping

import numpy as np
import onnx_ir as ir

from shardwright.graph.nodes import bodies, opset, reads, schema
from shardwright.graph.values import stored
from shardwright.validation.comparing import SINGLE
from shardwright.validation.excerpts import name_of
from shardwright.validation.pairing import operands


def origin(
    graph: ir.Graph,
    distances: Mapping[str, float],
    failed: Iterable[str],
    forced: Collection[str],
    epsilon: float,
) -> str | None:
    """The value where the error that reaches the `failed` ones jumps the most.

    A value that differs but whose readers agree again, as the insides of a fusion may, is never it.
    """
    rounding = max(16 * SINGLE, epsilon) if epsilon >= SINGLE else 16 * epsilon
    gross = max(1e-3, min(30 * epsilon, 0.3))
    failed = set(failed)
    involved = set(failed)
    for node in reversed(graph):
        if any(value.name in involved for value in node.outputs):
            upstream = (name for name in operands(node) if name not in forced)
            involved.update(name for name in upstream if distances.get(name, 1) > rounding)

    carried: dict[str, float] = {}
    best, steepest = None, 1.0
    for node in graph:
        before = max((carried.get(name, 0.0) for name in operands(node)), default=0.0)
        for name in map(name_of, node.outputs):
            error = distances.get(name)
            carried[name] = 0.0 if name in forced else before if error is None else error
            if error is None or name not in involved:
                continue
            if (jump := error / max(before, epsilon)) > steepest:
                best, steepest = name, jump
            if error > gross:
                return best
    return best


def unpaired_before(node: ir.Node, paired: Collection[str]) -> list[ir.Node]:
    """A node, and those between it and the nearest paired values, in no order."""
    found, seen = [node], {node}
    for current in found:
        for value in reads(current):
            maker = value.producer()
            if maker is not None and maker not in seen and value.name not in paired:
                seen.add(maker)
                found.append(maker)
    return found


def contrast(ours: ir.Node, theirs: ir.Node, pairs: Mapping[str, str]) -> str | None:
    """The first visible difference between a candidate's node and the reference's."""
    if ours.op_type != theirs.op_type:
        return f"the reference has {theirs.op_type} here"
    for name in dict.fromkeys([*ours.attributes, *theirs.attributes]):
        mine, other = (_setting(node, name) for node in (ours, theirs))
        if mine != other and name != "seed":
            return f"its {name} is {mine}, and the reference's is {other}"
    if len(ours.inputs) != len(theirs.inputs):
        return f"it has {len(ours.inputs)} operands, not {len(theirs.inputs)}"
    for one, another in zip(ours.inputs, theirs.inputs, strict=True):
        if one is None or another is None:
            continue
        left, right = stored(one), stored(another)
        if left is None or right is None:
            if pairs.get(name_of(one), another.name if left is None else None) != another.name:
                return f"it reads {one.name!r} where the reference reads {another.name!r}"
        elif left.dtype == right.dtype and not np.array_equal(left.numpy(), right.numpy()):
            if max(left.size, right.size) <= 8:
                return f"its operand {one.name!r} is {left.numpy()!s}, not {right.numpy()!s}"
            return f"its weight {one.name!r} differs"
    return "the difference may lie in its subgraphs" if bodies(ours) else None


def is_retuned(ours: ir.Node, theirs: ir.Node) -> bool:
    """Whether one op has clearly another number on each side, such as another epsilon."""
    if ours.op_type != theirs.op_type:
        return False
    mine, other = _numbers(ours), _numbers(theirs)
    return any(
        not math.isclose(mine[k], other[k], rel_tol=1e-3) for k in mine.keys() & other.keys()
    )


def _numbers(node: ir.Node) -> dict[str | int, float]:
    found: dict[str | int, float] = {
        name: attribute.value
        for name, attribute in node.attributes.items()
        if attribute.type == ir.AttributeType.FLOAT and name != "seed"
    }
    for index, tensor in enumerate(map(stored, node.inputs)):
        if tensor is not None and tensor.size == 1 and tensor.dtype.is_floating_point():
            found[index] = float(tensor.numpy().item())
    return found


def _setting(node: ir.Node, name: str) -> str:
    attribute = node.attributes.get(name)
    standard = schema(node.op_type, opset(node), node.domain)
    formal = standard.attributes.get(name) if standard else None
    if attribute is None and formal and formal.default_value.name:
        attribute = ir.serde.deserialize_attribute(formal.default_value)
    if attribute is None:
        return "not set"
    if attribute.type in (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS, ir.AttributeType.TENSOR):
        return "set"
    value = attribute.value
    return (
        f"{value:.7g}"
        if isinstance(value, float)
        else str(list(value) if isinstance(value, tuple) else value)
    )
