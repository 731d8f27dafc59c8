"""Benchmarks. Each module with a `main` is a row of `make bench`."""
