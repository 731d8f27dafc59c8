"""Patterns: a Python function, called once with placeholders, that spells out what to find."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from shardwright.errors import ShardwrightError, nearest
from shardwright.graph.definitions import ONNXRUNTIME_OPS, newest, parameter_names


class Scalar:
    """Annotate a pattern's parameter with this to match a constant of one element, as a number."""


def _operator(op_type: str, *, reflected: bool = False) -> Callable[[Term, Any], Result]:
    def build(self: Term, other: Any) -> Result:
        return Result(Call("", op_type, (other, self) if reflected else (self, other), {}))

    return build


class Term:
    """A value in a pattern. Python's operators stand for ONNX's."""

    __array_ufunc__ = None  # so that a NumPy number on the left defers to the reflected operator

    __add__, __radd__ = _operator("Add"), _operator("Add", reflected=True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", reflected=True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", reflected=True)
    __pow__, __rpow__ = _operator("Pow"), _operator("Pow", reflected=True)
    __matmul__ = _operator("MatMul")

    def __neg__(self) -> Result:
        return Result(Call("", "Neg", (self,), {}))


@dataclass(frozen=True, eq=False)
class Variable(Term):
    """A parameter of the pattern. It matches anything, but the same thing wherever it stands."""

    name: str
    scalar: bool


@dataclass(frozen=True, eq=False)
class Call:
    """A node in a pattern. If `open`, it may have any further operands and attributes."""

    domain: str
    op_type: str
    operands: tuple[Any, ...]
    settings: Mapping[str, Any]
    open: bool = False


@dataclass(frozen=True, eq=False)
class Result(Term):
    """One of the results of a node in a pattern."""

    call: Call
    index: int = 0


class PatternBuilder:
    """The `p` of a pattern: `p.ReduceMean(x, axes=[-1])` stands for such a node."""

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        if op_type.startswith("_"):
            raise AttributeError(op_type)

        def build(*operands: Any, outputs: int | None = None, domain: str = "", **rest: Any) -> Any:
            if not domain and op_type not in ONNXRUNTIME_OPS:
                _check_settings(op_type, rest)
            is_open = bool(operands) and operands[-1] is ...
            name = op_type.removesuffix("_")
            call = Call(domain, name, operands[: len(operands) - is_open], rest, is_open)
            return Result(call) if outputs is None else [Result(call, i) for i in range(outputs)]

        return build


def _check_settings(op_type: str, settings: Mapping[str, Any]) -> None:
    newest(op_type)
    known = parameter_names(op_type)
    for name in settings:
        if name not in known:
            raise ShardwrightError(f"{op_type} has no setting {name!r}. {nearest(name, known)}")


@dataclass(frozen=True)
class Pattern:
    """The values to replace, and among them the one whose node the search starts at."""

    outputs: tuple[Result, ...]
    root: Result


def children(call: Call) -> list[Term]:
    """The terms that a node of a pattern reads."""
    return [x for x in (*call.operands, *call.settings.values()) if isinstance(x, Term)]


def _reachable(term: Term) -> set[Term | Call]:
    found: set[Term | Call] = set()
    pending = [term]
    while pending:
        if (term := pending.pop()) not in found:
            found.add(term)
            if isinstance(term, Result):
                found.add(term.call)
                pending += children(term.call)
    return found


def trace(function: Callable[..., Any]) -> Pattern:
    """The pattern that a function `(p, variables...)` returns."""
    name = getattr(function, "__name__", "pattern")
    variables = list(_variables(function))
    try:
        returned = function(PatternBuilder(), *variables)
    except (TypeError, AttributeError) as error:
        raise ShardwrightError(
            f"{name} is no pattern ({error}). A pattern takes `p` and its variables, and returns "
            'ops made with `p`. For a rule on one op, write @sw.rule("Mul").'
        ) from error
    outputs = tuple(returned) if isinstance(returned, list | tuple) else (returned,)
    if not outputs or not all(isinstance(output, Result) for output in outputs):
        raise ShardwrightError(f"the pattern {name} must return an op's result, as in p.Relu(x).")
    reach = {output: _reachable(output) for output in outputs}
    root = max(outputs, key=lambda output: len(reach[output]))
    if any(reach[output].isdisjoint(reach[root]) for output in outputs):
        raise ShardwrightError(f"the results of the pattern {name} must share an operand.")
    for variable in variables:
        if not any(variable in terms for terms in reach.values()):
            raise ShardwrightError(f"the pattern {name} does not use {variable.name}. Remove it.")
    return Pattern(outputs, root)


def _variables(function: Callable[..., Any]) -> Iterator[Variable]:
    for parameter in list(inspect.signature(function).parameters.values())[1:]:
        kind = parameter.annotation
        # Under `from __future__ import annotations` it is text, perhaps of a local name.
        scalar = kind is Scalar or (isinstance(kind, str) and kind.strip("'").endswith("Scalar"))
        yield Variable(parameter.name, scalar)


class Match:
    """What a pattern found. Each of its variables is an attribute.

    So are `root`, the node at which it was found, and `nodes`, all that it covers, unless
    variables have those names.
    """

    def __init__(self, bound: Mapping[Any, Any], root: ir.Node) -> None:
        self._bound, self.root = bound, root
        self.__dict__.update({k.name: v for k, v in bound.items() if isinstance(k, Variable)})

    def __getattr__(self, name: str) -> Any:
        if name == "nodes":
            return [node for key, node in self._bound.items() if isinstance(key, Call)]
        if name.startswith("_"):
            raise AttributeError(name)
        variables = [key.name for key in self._bound if isinstance(key, Variable)]
        raise AttributeError(f"the pattern has no variable {name!r}. {nearest(name, variables)}")


def is_number(literal: Any) -> bool:
    """Whether an operand in a pattern stands for a constant of one element, of any shape."""
    if isinstance(literal, Variable):
        return literal.scalar
    return isinstance(literal, int | float | np.generic)
