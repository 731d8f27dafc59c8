"""Rules that raise ONNX ops, at static sizes, to StableHLO."""
