"""Shardings and stages in ONNX files. In memory they live in `meta`; here they are translated."""
