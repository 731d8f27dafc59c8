"""What a rule is: a function from a node to its replacement."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from shardwright.graph.builder import Builder

ANY_OP = "*"


@dataclass(frozen=True)
class Declined:
    """A rule's reason for leaving a node alone."""

    reason: str


def decline(reason: str) -> Declined:
    """Return this from a rule in place of None, to say why it does not apply."""
    return Declined(reason)


Replacement = ir.Value | Sequence[ir.Value | None] | Declined | None
Rewrite = Callable[[ir.Node, Builder], Replacement]


@dataclass(frozen=True)
class Rule:
    """A rewrite, and the ops at which it is tried."""

    name: str
    doc: str
    domain: str
    op_types: tuple[str, ...]
    rewrite: Rewrite


def rule(*op_types: str, domain: str = "") -> Callable[[Rewrite], Rule]:
    """Make a rule of a function `(node, op)` that returns the node's new results, or None."""

    def wrap(rewrite: Rewrite) -> Rule:
        return Rule(rewrite.__name__, inspect.getdoc(rewrite) or "", domain, op_types, rewrite)

    return wrap
