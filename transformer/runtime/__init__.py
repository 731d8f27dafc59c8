"""Runs a partition folder on stock onnxruntime, in threads or on MPI."""
