"""Completing a model's annotations, and choosing how each node then runs."""
