"""What a partition leaves whole, and why, for the summary."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from shardwright.graph.values import SMALL, dims, final_sharding, nbytes, stored
from shardwright.manifest import Whole
from shardwright.partitioning.steps import Compute, Move, Program, flattened
from shardwright.sharding.mesh import PIPELINE_AXIS


def what_stayed_whole(program: Program, sizes: Mapping[str, int]) -> tuple[Whole, ...]:
    """Weights that every device of a stage stores, and values gathered for an op; largest first."""
    if all(axis.size == 1 or axis.name == PIPELINE_AXIS for axis in program.mesh.axes):
        return ()
    reasons: dict[ir.Value, str] = {}
    for step in flattened(program.steps):
        if isinstance(step, Move) and step.kind == "all_gather":
            reasons.setdefault(step.operand.value, f"gathered: {step.reason}")
        if not isinstance(step, Compute):
            continue
        for placed in (*step.operands, *step.captures.values()):
            if (
                placed is None
                or not placed.sharding.is_whole
                or not final_sharding(placed.value).is_whole
            ):
                continue
            if stored(placed.value) is not None and nbytes(placed.value) > SMALL:
                reasons.setdefault(placed.value, f"weights: {_why(step, placed.value)}")
    groups: dict[str, list[ir.Value]] = {}
    for value, reason in reasons.items():
        groups.setdefault(reason, []).append(value)
    found = []
    for reason, values in groups.items():
        values.sort(key=lambda value: -nbytes(value, sizes))
        total = sum(nbytes(value, sizes) for value in values)
        found.append(Whole(reason, tuple(value.name or "" for value in values), total))
    return tuple(sorted(found, key=lambda whole: -whole.bytes))


def _why(step: Compute, weight: ir.Value) -> str:
    if step.choice.rule.reason:
        return step.choice.rule.reason
    if sum(size != 1 for size in dims(weight) or ()) < 2:
        return "biases and scales of values that are whole"
    return f"the plan splits none of their dimensions ({step.node.op_type})"
