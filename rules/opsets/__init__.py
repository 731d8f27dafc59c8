"""Moving a model to another opset, up or down."""

from shardwright.rules.opsets.conversion import OLDEST_TARGET, convert_opset

__all__ = ["OLDEST_TARGET", "convert_opset"]
