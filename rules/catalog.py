"""The built-in rules by name: every `Pass` at the top level of a module or package here."""

from __future__ import annotations

import importlib
import pkgutil
from functools import cache

from shardwright import rules
from shardwright.rewriting.passes import Pass


@cache
def built_ins() -> dict[str, Pass]:
    """The built-in rules, in the order of their names."""
    found = {}
    for module in pkgutil.iter_modules(rules.__path__):
        members = vars(importlib.import_module(f"{rules.__name__}.{module.name}")).values()
        found.update({member.name: member for member in members if isinstance(member, Pass)})
    return dict(sorted(found.items()))
