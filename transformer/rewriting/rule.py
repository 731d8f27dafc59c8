"""What a rule is: a function from a node, or from a match of a pattern, to its replacement."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from shardwright.errors import ShardwrightError
from shardwright.graph.builder import Builder
from shardwright.graph.internals import is_value
from shardwright.rewriting.matching import Matcher
from shardwright.rewriting.patterns import Match, Pattern, Result, trace

ANY_OP = "*"

MATCHED = 1_000_000
"""The nearness of a rule that saw its whole match, and then declined."""


@dataclass(frozen=True)
class Declined:
    """Why a rule left a node alone. Of several reasons, `--explain` shows the nearest."""

    reason: str
    nearness: int = MATCHED


def decline(reason: str) -> Declined:
    """Return this from a rule in place of None, to say why it does not apply."""
    return Declined(reason)


Replacement = ir.Value | Sequence[ir.Value | None] | Mapping[ir.Value, ir.Value] | Declined | None
Rewrite = Callable[[ir.Node, Builder], Replacement]


@dataclass(frozen=True)
class Rule:
    """A rewrite, and the ops at which it is tried."""

    name: str
    doc: str
    domain: str
    op_types: tuple[str, ...]
    rewrite: Rewrite
    once: bool = False
    follows: frozenset[str] = frozenset()
    """Op types that must each make some operand of a node, or the rule cannot match there."""


def rule(
    *roots: str | Callable[..., Any], domain: str = "", once: bool = False
) -> Callable[[Callable[[Any, Builder], Replacement]], Rule]:
    """Make a rule of a function that returns the new results, or None to change nothing.

    Given op types (`"*"` for all), the function takes `(node, op)`; given a pattern, `(match, op)`.
    A rule that is applied `once` does not see the nodes that it made itself.
    """
    op_types = tuple(root for root in roots if isinstance(root, str))
    if not roots or (len(op_types) < len(roots) and (len(roots) > 1 or not callable(roots[0]))):
        raise ShardwrightError('a rule needs op types or one pattern, as in @sw.rule("Mul").')
    pattern = trace(roots[0]) if callable(roots[0]) else None

    def wrap(function: Callable[[Any, Builder], Replacement]) -> Rule:
        name = getattr(function, "__name__", type(function).__name__)
        doc = inspect.getdoc(function) or ""
        if pattern is None:
            return Rule(name, doc, domain, op_types, function, once)
        root = pattern.root.call
        follows = frozenset(x.call.op_type for x in root.operands if isinstance(x, Result))
        rewrite = _at_matches(pattern, function)
        return Rule(name, doc, root.domain, (root.op_type,), rewrite, once, follows)

    return wrap


def _at_matches(pattern: Pattern, function: Callable[[Match, Builder], Replacement]) -> Rewrite:
    def rewrite(node: ir.Node, op: Builder) -> Replacement:
        matcher, declined = Matcher(pattern), None
        for bound, outputs in matcher.matches(node):
            result = call_rule(function, Match(bound, node), op, bound.values())
            if result is not None and not isinstance(result, Declined):
                return pair_results(outputs, result)
            op.discard()
            declined = declined or result or Declined("the pattern matched; the rule returned None")
        return declined or Declined(matcher.miss, matcher.nearness)

    return rewrite


def call_rule(
    function: Callable[[Any, Builder], Replacement],
    subject: ir.Node | Match,
    op: Builder,
    operands: Iterable[object],
) -> Replacement:
    """Call a rule's function. One that trips over a shape that is not known has declined."""
    try:
        return function(subject, op)
    except (TypeError, AttributeError) as error:
        unknown = [x.name for x in operands if is_value(x) and x.shape is None]
        if unknown and "NoneType" in str(error):
            return Declined(f"the shape of {unknown[0]!r} is not known")
        raise


def pair_results(outputs: Sequence[ir.Value], result: object) -> dict[ir.Value, ir.Value]:
    """Each value that a rule replaces, with the one that takes its place."""
    if is_value(result):
        return {} if result is outputs[0] else {outputs[0]: result}
    if type(result) is list and len(result) == 1 and outputs and is_value(result[0]):
        return pair_results(outputs, result[0])
    if isinstance(result, Mapping):
        pairs = list(result.items())
    elif isinstance(result, Sequence) and len(result) <= len(outputs):
        pairs = list(zip(outputs, result, strict=False))
    elif isinstance(result, Sequence) and not isinstance(result, str):
        raise ShardwrightError(f"it returned {len(result)} values to replace {len(outputs)}.")
    else:
        pairs = [(outputs[0], result)]
    for value in (value for pair in pairs for value in pair):
        if value is not None and not is_value(value):
            raise ShardwrightError(
                f"it returned a {type(value).__name__}. Return a value, such as op.Relu(x) or "
                "op.constant(1), a list of values, or None."
            )
    return {old: new for old, new in pairs if new is not None and new is not old}
