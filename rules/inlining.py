"""Replacing calls of a model's own functions by their bodies."""

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from shardwright.graph.nodes import stamp_versions


def inline(model: ir.Model) -> None:
    """Replace each call of a local function by its body."""
    if model.functions:
        InlinePass()(model)
        stamp_versions(model)
