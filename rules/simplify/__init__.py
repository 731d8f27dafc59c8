"""Making a graph smaller without changing what it computes."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import onnx_ir as ir

from shardwright.graph.builder import Builder
from shardwright.rewriting.driver import Rewriter
from shardwright.rewriting.passes import Pass
from shardwright.rewriting.rule import Replacement, Rewrite, Rule
from shardwright.rewriting.scopes import infer_everywhere
from shardwright.rules.simplify import arithmetic, folding, layout
from shardwright.rules.simplify.duplicates import merge_duplicates, share_constants
from shardwright.rules.simplify.leftovers import name_outputs_directly, remove_dead_code


def _lenient(*rules: Rule) -> tuple[Rule, ...]:
    """The rules, leaving invalid nodes alone: a model runs with one in a branch never taken."""

    def attempt(rewrite: Rewrite, node: ir.Node, op: Builder) -> Replacement:
        try:
            return rewrite(node, op)
        except (IndexError, ValueError, TypeError, ZeroDivisionError):
            return None

    return tuple(replace(rule, rewrite=partial(attempt, rule.rewrite)) for rule in rules)


SHAPE_RULES = _lenient(folding.fold_shapes, folding.take_known_branch)
"""What follows from sizes alone."""

_RULES = SHAPE_RULES + _lenient(*layout.RULES, *arithmetic.RULES, folding.fold_constants)

_NEW_FACTS = (folding.fold_constants.name, folding.take_known_branch.name)
"""After these, inference can know more than it did."""

_MOST_ROUNDS = 32
"""Real models settle in a few. Each takes linear time, and leaves a model that is right."""


def _simplify(rewriter: Rewriter) -> None:
    model, counts = rewriter.model, rewriter.counts
    rewriter.change_model("remove_dead_code", partial(remove_dead_code, model))
    for _ in range(_MOST_ROUNDS):
        changes, facts = counts.total(), [counts[name] for name in _NEW_FACTS]
        rewriter.change_model("share_constants", partial(share_constants, model))
        merge_duplicates(rewriter)
        rewriter.sweep(_RULES)
        if counts.total() == changes:
            break
        if facts != [counts[name] for name in _NEW_FACTS]:
            infer_everywhere(model)
    rewriter.change_model("name_outputs_directly", partial(name_outputs_directly, model))


simplify = Pass(
    "simplify",
    "Fold constants and shapes; remove dead code, duplicates, and no-op or paired layout ops.\n"
    "It never freezes a symbolic size, changes a NaN or an infinity, or grows the weights.",
    _simplify,
)
