"""jaxlib's MLIR bindings, or an error that says how to get them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from shardwright.errors import ShardwrightError

try:
    from jax._src.interpreters.mlir import make_ir_context
    from jaxlib.mlir import ir as _ir
    from jaxlib.mlir import passmanager
    from jaxlib.mlir.dialects import chlo as _chlo
    from jaxlib.mlir.dialects import stablehlo as _stablehlo
except ImportError as error:
    raise ShardwrightError(
        f"StableHLO needs jax, which cannot be imported ({error}). "
        "Install it with: pip install 'shardwright[stablehlo]'"
    ) from None

# The bindings cast attributes and types to subclasses at run time, which their stubs do not say.
mlir: Any = _ir
chlo: Any = _chlo
stablehlo: Any = _stablehlo

_LONGEST_MESSAGE = 500


@contextmanager
def context(problem: str) -> Iterator[Any]:
    """A new MLIR context, in which MLIR's errors become ours, introduced by `problem`."""
    try:
        with make_ir_context() as made, mlir.Location.unknown():
            yield made
    except mlir.MLIRError as error:
        first = next(iter(error.error_diagnostics), None)
        detail = _located(first) if first else str(error)
        if unknown := re.match(r'(line \d+: )?`[!#]"(\w+)".* unregistered dialect', detail):
            detail = (
                f"{unknown[1] or ''}jaxlib lacks the dialect {unknown[2]!r}. Export without it."
            )
        raise ShardwrightError(f"{problem}: {brief(detail)}") from None


def _located(diagnostic: Any) -> str:
    line = re.search(r'"-":(\d+):', str(diagnostic.location))
    return f"line {line[1]}: {diagnostic.message}" if line else str(diagnostic.message)


def brief(message: object) -> str:
    """The first line of a diagnostic. The rest may print a whole program with its weights."""
    return str(message).strip().split("\n")[0][:_LONGEST_MESSAGE]


@cache
def shared_context() -> Any:
    """A context for small things. A context never frees what was made in it."""
    return make_ir_context()


def run_passes(module: Any, pipeline: str) -> None:
    """Run passes of MLIR or StableHLO, such as `func.func(chlo-legalize-to-stablehlo)`."""
    _register_passes()
    passmanager.PassManager.parse(f"builtin.module({pipeline})").run(module.operation)


@cache
def _register_passes() -> None:
    stablehlo.register_stablehlo_passes()


def all_operations(root: Any) -> list[Any]:
    """An operation and all that are nested in it, inner ones first."""
    found = []

    def visit(operation: Any) -> Any:
        found.append(operation)
        return mlir.WalkResult.ADVANCE

    root.operation.walk(visit)
    return found
