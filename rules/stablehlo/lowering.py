"""Lowering a StableHLO model to standard ONNX."""

import onnx_ir as ir

from shardwright.errors import ShardwrightError


def lower(model: ir.Model) -> None:
    """Replace every op of a StableHLO model by standard ONNX ops, in place."""
    raise ShardwrightError("StableHLO cannot be lowered to ONNX yet.")
