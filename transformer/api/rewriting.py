"""Applying rewrite rules, and finding the application that broke a model."""

from __future__ import annotations

import bisect
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import onnx_ir as ir

from shardwright.api import models
from shardwright.api.delivering import save_validated
from shardwright.api.models import ModelLike
from shardwright.api.pacing import rare_collections
from shardwright.errors import ShardwrightError, nearest
from shardwright.files import PathLike
from shardwright.graph.nodes import all_graphs
from shardwright.graph.origins import nested_nodes
from shardwright.rewriting.driver import Application, LimitReached, Rewriter
from shardwright.rewriting.loading import load_rules
from shardwright.rewriting.passes import Pass, rule_set
from shardwright.rewriting.rule import ANY_OP, Rule
from shardwright.rewriting.scopes import infer_everywhere, scopes
from shardwright.validation.results import Report, ValidationFailed

RuleLike: TypeAlias = str | Rule | Pass | Sequence[Rule]
Step: TypeAlias = tuple[Pass, dict[str, Any]]


@dataclass(frozen=True)
class RuleInfo:
    """An entry of `shardwright rules`. `source` is "built-in" or the file that defines it."""

    name: str
    doc: str
    options: tuple[str, ...]
    source: str


@dataclass(frozen=True)
class Outcome:
    """What one step did: the count for each rule in it or, if nothing, why."""

    name: str
    counts: dict[str, int]
    explanation: str | None

    @property
    def count(self) -> int:
        """The changes that the step made."""
        return sum(self.counts.values())


@dataclass(frozen=True)
class Rewritten:
    """A rewritten model with the record of how it came about. Pairs are before and after."""

    source: ModelLike
    model: ir.Model
    outcomes: list[Outcome]
    nodes: tuple[int, int]
    opsets: tuple[int | None, int | None]
    applications: list[Application]
    replay: Callable[[int], ir.Model]
    """The model as it was after that many of the applications."""


class RuleBrokeModel(ValidationFailed):
    """A rewritten model failed validation. `culprit` is None if it fails with no change made."""

    def __init__(self, path: PathLike, report: Report, culprit: Application | None) -> None:
        message = f"{path} was not written, because it failed validation."
        if culprit is not None:
            where = f", at the {culprit.op_type} node {culprit.node!r}" if culprit.op_type else ""
            result = f" (result {culprit.value!r})" if culprit.value else ""
            message += f"\nThe first change that broke the model: {culprit.rule}{where}{result}."
        super().__init__(message, report)
        self.culprit = culprit


def rewrite(
    model: ModelLike,
    rules: RuleLike | Sequence[RuleLike],
    *,
    load: Sequence[PathLike] = (),
    options: Mapping[str, Any] | None = None,
) -> ir.Model:
    """A model with the rules applied in order, each until it no longer matches.

    A rule is a `@rule` function, or the name of a built-in one or of one in the `load` files. Rules
    in an inner list are applied together. `options` go to each rule that has one of that name.
    """
    return rewrite_with_record(model, rules, load=load, options=options).model


def rewrite_with_record(
    model: ModelLike,
    rules: RuleLike | Sequence[RuleLike],
    *,
    load: Sequence[PathLike] = (),
    options: Mapping[str, Any] | None = None,
) -> Rewritten:
    """`rewrite`, with what each rule did."""
    listed = rules if isinstance(rules, Sequence) and not isinstance(rules, str) else [rules]
    steps = _with_options(_resolve(listed, load), options or {})
    with rare_collections():
        rewriter = Rewriter(models.load(model), _raise_opset)
        result = rewriter.model
        nodes, opset = _count_nodes(result), result.opset_imports.get("")
        outcomes = _run(rewriter, steps)

    def replay(limit: int) -> ir.Model:
        limited = Rewriter(models.load(model), _raise_opset, limit)
        with suppress(LimitReached):
            _run(limited, steps)
        infer_everywhere(limited.model)
        return limited.model

    sizes, opsets = (nodes, _count_nodes(result)), (opset, result.opset_imports.get(""))
    return Rewritten(model, result, outcomes, sizes, opsets, rewriter.applications, replay)


def save_rewritten(
    result: Rewritten, path: PathLike, *, force: bool, validate: bool = True, **checks: Any
) -> Report | None:
    """Write the result if it validates, with `checks` as the options of `sw.validate`.

    If it does not, the applications are bisected for the one that broke it.
    """

    def save(model: ir.Model, to: PathLike) -> Report | None:
        return save_validated(result.source, model, to, force=force, validate=validate, **checks)

    try:
        return save(result.model, path)
    except ValidationFailed as failure:
        report = failure.report

    def is_broken(count: int) -> bool:
        with tempfile.TemporaryDirectory(prefix=".shardwright-", dir=Path(path).parent) as folder:
            try:
                save(result.replay(count), Path(folder, Path(path).name))
            except ShardwrightError:
                return True
        return False

    count = bisect.bisect_left(range(len(result.applications)), True, key=is_broken)
    raise RuleBrokeModel(path, report, result.applications[count - 1] if count else None)


def list_rules(load: Sequence[PathLike] = ()) -> list[RuleInfo]:
    """The built-in rules, then those that the files define."""
    return [
        RuleInfo(name, step.doc, tuple(step.option_names), source)
        for name, (step, source) in _catalog(load).items()
    ]


def _raise_opset(model: ir.Model, target: int) -> None:
    from shardwright.rules.opsets import OLDEST_TARGET, convert_opset

    convert_opset(model, max(target, OLDEST_TARGET))


def _count_nodes(model: ir.Model) -> int:
    return sum(map(len, all_graphs(model)))


def _run(rewriter: Rewriter, steps: Sequence[Step]) -> list[Outcome]:
    outcomes, inferred_at = [], None
    for step, keywords in steps:
        if inferred_at != len(rewriter.applications):
            infer_everywhere(rewriter.model)
            inferred_at = len(rewriter.applications)
        rewriter.counts.clear()
        rewriter.misses.clear()
        step.run(rewriter, **keywords)
        why = None if rewriter.counts else _explain(step, rewriter)
        outcomes.append(Outcome(step.name, dict(rewriter.counts), why))
    return outcomes


def _explain(step: Pass, rewriter: Rewriter) -> str:
    if rewriter.misses:
        node, declined = max(rewriter.misses.values(), key=lambda miss: miss.declined.nearness)
        return f"at the node {node!r}: {declined.reason}" if node else declined.reason
    if len(step.rules) != 1 or ANY_OP in step.rules[0].op_types:
        return "nothing in the model needs it"
    domain, wanted = step.rules[0].domain, step.rules[0].op_types
    nodes = (node for scope in scopes(rewriter.model) for node in nested_nodes(scope.graph))
    found = Counter((node.domain, node.op_type) for node in nodes)
    if tried := sum(found[domain, op_type] for op_type in wanted):
        return f"it returned None at every {' and '.join(wanted)} node ({tried:,})"
    for other, op_type in found:
        if op_type in wanted:
            return f"the model's {op_type} needs domain={other!r}"
    return f"the model has no {' or '.join(wanted)} node"


def _as_pass(item: object) -> Pass:
    if isinstance(item, Pass):
        return item
    if isinstance(item, Rule):
        return rule_set(item.name, item.doc, [item])
    if isinstance(item, list | tuple) and item and all(isinstance(x, Rule) for x in item):
        return rule_set(" + ".join(rule.name for rule in item), "", item)
    raise ShardwrightError(
        f"{getattr(item, '__name__', item)!r} is not a rule. Give a built-in rule's name, a "
        "function under @sw.rule(...), or a list of such functions."
    )


def _catalog(files: Sequence[PathLike]) -> dict[str, tuple[Pass, str]]:
    from shardwright.rules.catalog import built_ins

    known = {name: (step, "built-in") for name, step in built_ins().items()}
    for file in dict.fromkeys([files] if isinstance(files, str | os.PathLike) else files):
        for found in load_rules(file):
            other, source = known.setdefault(found.name, (_as_pass(found), str(file)))
            if source != str(file) and other is not found:
                raise ShardwrightError(
                    f"{file} defines the rule {found.name}, and that name is taken ({source}). "
                    "Rename one of them."
                )
    return known


def _resolve(rules: Sequence[RuleLike], files: Sequence[PathLike]) -> list[Pass]:
    known = _catalog(files) if files or any(isinstance(x, str) for x in rules) else {}
    if not rules:
        return [step for step, source in known.values() if source != "built-in"]

    def named(name: str) -> Pass:
        for spelling in (name, name.replace("-", "_"), name.replace("_", "-")):
            if spelling in known:
                return known[spelling][0]
        raise ShardwrightError(
            f"there is no rule {name!r}. {nearest(name, known)} `shardwright rules` lists them."
        )

    return [named(item) if isinstance(item, str) else _as_pass(item) for item in rules]


def _with_options(steps: Sequence[Pass], options: Mapping[str, Any]) -> list[Step]:
    given = {name.rstrip("_").replace("_", "-"): value for name, value in options.items()}
    taken = [name for step in steps for name in step.option_names]
    for name in given:
        if name not in taken:
            raise ShardwrightError(
                f"no chosen rule has the option {name!r}. {nearest(name, taken)}"
            )
    return [(step, step.keywords(given)) for step in steps]
