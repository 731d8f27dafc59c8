"""What each op of StableHLO and CHLO becomes in ONNX, one family of ops a file."""
