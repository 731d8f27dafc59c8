"""Reading a user's rules from a Python file."""

from __future__ import annotations

import sys
import types
from pathlib import Path

from shardwright.errors import ShardwrightError
from shardwright.files import PathLike
from shardwright.rewriting.driver import describe_error
from shardwright.rewriting.passes import Pass
from shardwright.rewriting.rule import Rule


def load_rules(file: PathLike) -> list[Rule | Pass]:
    """Run a file, as Python would run a script, and return its rules in the order defined."""
    path = Path(file)
    try:
        source = path.read_bytes()
    except OSError as error:
        raise ShardwrightError(
            f"cannot read {path}: {error.strerror}. Give the path of a Python file with rules."
        ) from None
    module = types.ModuleType(f"shardwright_rules_{path.stem}")
    module.__file__, folder = str(path), str(path.resolve().parent)
    sys.modules[module.__name__] = module  # Dataclasses look their module up there.
    sys.path.insert(0, folder)
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        raise ShardwrightError(f"cannot load {path}: {describe_error(error)}") from error
    finally:
        sys.path.remove(folder)
    found = {id(x): x for x in vars(module).values() if isinstance(x, Rule | Pass)}
    if not found:
        raise ShardwrightError(f"{path} defines no rule. Put @sw.rule(...) above a function in it.")
    return list(found.values())
