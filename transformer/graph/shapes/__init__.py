"""Symbolic shape inference whose answers hold on every call that the model accepts."""
