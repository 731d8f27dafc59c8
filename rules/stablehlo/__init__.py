"""Rules between StableHLO and ONNX."""
