"""Folding repeated layers, or a region that the user names, into functions."""

from __future__ import annotations

import re
from collections.abc import Sequence

import onnx_ir as ir

from shardwright.errors import ShardwrightError
from shardwright.graph.repeats import find_repeats
from shardwright.rewriting.passes import model_rule
from shardwright.rewriting.rule import Declined, decline
from shardwright.rules.outlining.folding import fold
from shardwright.rules.outlining.selecting import between, in_scopes
from shardwright.rules.stablehlo.making import standardize_constants


@model_rule("outline")
def outline(
    model: ir.Model,
    *,
    scope: Sequence[str] = (),
    from_: Sequence[str] = (),
    to: Sequence[str] = (),
    name: str = "Layer",
) -> int | Declined:
    """Make one function of each set of repeated layers, or of a scope, or of a region."""
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise ShardwrightError(f"{name!r} cannot name a function. Use letters, digits and '_'.")
    if scope and (from_ or to):
        raise ShardwrightError("give outline a scope, or from and to, but not both.")
    standardize_constants(model)
    if scope:
        groups = in_scopes(model.graph, scope)
    elif from_ or to:
        groups = [[between(model, from_, to)]]
    else:
        groups = [list(repeat.layers) for repeat in find_repeats(model.graph)]
    return fold(model, groups, name) or decline("no run of nodes is repeated in the main graph")
