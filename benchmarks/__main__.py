"""python -m benchmarks [ROW...]: run these rows, or all. Nothing else should be running."""

import importlib
import pkgutil
import sys

import benchmarks

for name in sys.argv[1:] or [module.name for module in pkgutil.iter_modules(benchmarks.__path__)]:
    if not name.startswith("_"):
        getattr(importlib.import_module(f"benchmarks.{name}"), "main", lambda: None)()
