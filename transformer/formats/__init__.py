"""Files: ONNX and its weights, StableHLO, and plans."""
