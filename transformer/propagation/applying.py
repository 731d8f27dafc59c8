"""From a plan to the shardings of all values: one sequence for `partition` and for the planner."""

from __future__ import annotations

import onnx_ir as ir

from shardwright.formats.plans import Plan
from shardwright.propagation.aligning import align_to_blocks
from shardwright.propagation.attaching import attach
from shardwright.propagation.bodies import Rules
from shardwright.propagation.spreading import propagate


def apply_plan(model: ir.Model, rules: Rules, plan: Plan) -> None:
    """Give a model the plan's annotations and all that follows from them, in place."""
    attach(model, plan)
    align_to_blocks(rules)
    propagate(model.graph, rules)
