"""Named rules that take a whole model: a set of node rules, or a function with options."""

from __future__ import annotations

import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from shardwright.errors import ShardwrightError
from shardwright.rewriting.driver import Rewriter
from shardwright.rewriting.rule import Declined, Rule
from shardwright.rewriting.scopes import infer_everywhere


@dataclass(frozen=True)
class Pass:
    """One step of `rewrite`. `run` takes a `Rewriter`, and the options as keywords."""

    name: str
    doc: str
    run: Callable[..., object]
    options: Mapping[str, Any] = field(default_factory=dict)
    """The type of each keyword. Users write `from_` as `from`, and `a_b` as `a-b`."""
    rules: tuple[Rule, ...] = ()
    """Its node rules, if it is nothing more."""

    @property
    def option_names(self) -> dict[str, str]:
        """Each option as users write it, with its keyword."""
        return {keyword.rstrip("_").replace("_", "-"): keyword for keyword in self.options}

    def keywords(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Those of the given options that this pass takes, read from text where they are text."""
        return {
            keyword: _read(name, given[name], self.options[keyword])
            for name, keyword in self.option_names.items()
            if name in given
        }


def _read(name: str, value: Any, kind: Any) -> Any:
    # The command line gives a list for each option, since any may be repeated.
    items = list(value) if isinstance(value, list | tuple) else [value]
    problem = ""
    for candidate in (items, *(items if len(items) == 1 else ())):
        try:
            return msgspec.convert(candidate, kind, strict=False)
        except msgspec.ValidationError as error:
            problem = str(error)
    raise ShardwrightError(f"the option {name} cannot be {', '.join(map(repr, items))}. {problem}.")


def rule_set(name: str, doc: str, rules: Sequence[Rule]) -> Pass:
    """Node rules that are applied together, until none matches."""

    def run(rewriter: Rewriter) -> None:
        rewriter.retyped = False
        rewriter.apply(rules)
        if rewriter.retyped:
            infer_everywhere(rewriter.model)

    return Pass(name, doc, run, rules=tuple(rules))


def model_rule(name: str) -> Callable[[Callable[..., int | Declined]], Pass]:
    """Make a pass of a function `(model, *, options)` that changes a model in place.

    The model's shapes are inferred. The function returns how many changes it made, or
    `decline(reason)`. Its annotated keyword-only parameters are the pass's options.
    """

    def wrap(function: Callable[..., int | Declined]) -> Pass:
        parameters = inspect.signature(function).parameters.values()
        keywords = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]
        hints = typing.get_type_hints(function) if keywords else {}

        def run(rewriter: Rewriter, **options: Any) -> None:
            rewriter.change_model(name, lambda: function(rewriter.model, **options))

        options = {keyword: hints.get(keyword, str) for keyword in keywords}
        return Pass(name, inspect.getdoc(function) or "", run, options)

    return wrap
