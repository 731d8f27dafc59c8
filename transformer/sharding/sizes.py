"""Sizes: integers, or polynomials over symbols that stand for non-negative integers.

Equal polynomials are equal objects, so `==` proves that two sizes agree on every call. `!=` proves
nothing.
"""

from __future__ import annotations

import ast
import itertools
import keyword
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import TypeAlias

from msgspec import Struct

from shardwright.errors import ShardwrightError

Size: TypeAlias = "int | Expr"
Bindings: TypeAlias = "Mapping[str, Size]"


class Atom(Struct, frozen=True, cache_hash=True):
    """A symbol, a size that only the data decides, or a function that no polynomial expresses."""

    kind: str
    name: str = ""
    args: tuple[Size, ...] = ()


Monomial: TypeAlias = tuple[Atom, ...]


class Expr(Struct, frozen=True, cache_hash=True):
    """A sum of monomials with their coefficients. It is never a constant."""

    terms: tuple[tuple[Monomial, int], ...]

    def __add__(self, other: Size) -> Size:
        return _polynomial((*self.terms, *_terms(other)))

    def __mul__(self, other: Size) -> Size:
        return self if other == 1 else _multiply(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return floor_divide(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return floor_divide(other, self)

    def __str__(self) -> str:
        return _text(self)

    __repr__ = __str__


def _terms(size: Size) -> tuple[tuple[Monomial, int], ...]:
    return size.terms if isinstance(size, Expr) else (((), size),)


def _polynomial(terms: Iterable[tuple[Monomial, int]]) -> Size:
    total: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        total[monomial] = total.get(monomial, 0) + coefficient
    kept = [term for term in total.items() if term[1]]
    if not any(monomial for monomial, _ in kept):
        return total.get((), 0)
    kept.sort(key=lambda term: (-len(term[0]), [_atom_text(atom) for atom in term[0]]))
    return Expr(tuple(kept))


@lru_cache(maxsize=4096)
def _multiply(a: Size, b: Size) -> Size:
    return _polynomial(
        (tuple(sorted(m + n, key=_atom_text)), c * d) for m, c in _terms(a) for n, d in _terms(b)
    )


def _of(atom: Atom) -> Expr:
    return Expr((((atom,), 1),))


def _lone_atom(size: Size) -> Atom | None:
    (monomial, coefficient), *rest = _terms(size)
    return monomial[0] if not rest and coefficient == 1 and len(monomial) == 1 else None


@lru_cache(maxsize=4096)
def symbol(name: str) -> Expr:
    """A size that each call's inputs decide."""
    return _of(Atom("symbol", name))


def symbol_name(size: Size) -> str | None:
    """The name of a size that is just a symbol."""
    atom = _lone_atom(size)
    return atom.name if atom and atom.kind == "symbol" else None


_serial = itertools.count()


def unknown(*, signed: bool = False) -> Expr:
    """A new size that depends on the data; if `signed`, any integer."""
    return _of(Atom("integer" if signed else "unknown", str(next(_serial))))


@lru_cache(maxsize=4096)
def _leaves(size: Size) -> frozenset[Atom]:
    atoms = [atom for monomial, _ in _terms(size) for atom in monomial]
    nested = (_leaves(arg) for atom in atoms for arg in atom.args)
    return frozenset(atom for atom in atoms if not atom.args).union(*nested)


def symbols(size: Size) -> set[str]:
    """The names of the symbols in a size."""
    return {atom.name for atom in _leaves(size) if atom.kind == "symbol"}


def is_known(size: Size) -> bool:
    """Whether the shapes of a call's inputs settle the size."""
    return isinstance(size, int) or all(atom.kind == "symbol" for atom in _leaves(size))


def is_arbitrary(size: Size) -> bool:
    """Whether the size involves an integer of which nothing is known, not even the sign."""
    return any(atom.kind == "integer" for atom in _leaves(size))


def product(sizes: Iterable[Size]) -> Size:
    """The product of sizes."""
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def total(sizes: Iterable[Size]) -> Size:
    """The sum of sizes."""
    return _polynomial(term for size in sizes for term in _terms(size))


def exact_quotient(a: Size, b: Size) -> Size | None:
    """`a / b`, if `b` provably divides `a`."""
    if isinstance(a, int) and isinstance(b, int):
        return a // b if b and a % b == 0 else None
    if b == 0:
        return None
    leading, scale = _terms(b)[0]
    quotient: Size = 0
    while a != 0:
        monomial, coefficient = _terms(a)[0]
        rest = Counter(monomial)
        rest.subtract(leading)
        if coefficient % scale or any(power < 0 for power in rest.values()):
            return None
        term = _polynomial([(tuple(rest.elements()), coefficient // scale)])
        quotient, a = quotient + term, a - term * b
    return quotient


def floor_divide(a: Size, b: Size) -> Size:
    """`a // b`."""
    if isinstance(a, int) and isinstance(b, int):
        return a // b if b else 0
    if (quotient := exact_quotient(a, b)) is not None:
        return quotient
    if isinstance(b, int) and b > 0:
        whole = _polynomial((m, c // b) for m, c in _terms(a) if not m or c % b == 0)
        rest = a - whole * b
        return whole if isinstance(rest, int) else whole + _of(Atom("div", args=(rest, b)))
    return _of(Atom("div", args=(a, b)))


def non_negative(size: Size) -> bool:
    """Whether the size is provably at least 0."""
    return all(c >= 0 and all(map(_atom_non_negative, m)) for m, c in _terms(size))


def _atom_non_negative(atom: Atom) -> bool:
    if atom.kind == "max":
        return any(map(non_negative, atom.args))
    if atom.kind in ("min", "div"):
        return all(map(non_negative, atom.args))
    return atom.kind != "integer"


def at_most(a: Size, b: Size) -> bool:
    """Whether `a <= b` provably."""
    if non_negative(b - a):
        return True
    low, high = _lone_atom(a), _lone_atom(b)
    if low and low.kind in ("min", "max"):
        holds = any if low.kind == "min" else all
        if holds(at_most(arg, b) for arg in low.args):
            return True
    if low and low.kind == "div" and _atom_non_negative(low) and at_most(low.args[0], b):
        return True
    return bool(high and high.kind == "max" and any(at_most(a, arg) for arg in high.args))


def minimum(a: Size, b: Size) -> Size:
    """The smaller of two sizes."""
    return a if at_most(a, b) else b if at_most(b, a) else _commutative("min", a, b)


def maximum(a: Size, b: Size) -> Size:
    """The larger of two sizes."""
    return b if at_most(a, b) else a if at_most(b, a) else _commutative("max", a, b)


def _commutative(kind: str, *args: Size) -> Expr:
    return _of(Atom(kind, args=tuple(sorted(args, key=str))))


def broadcast(a: Size, b: Size) -> Size:
    """The size that two dimensions broadcast to. A symbolic one may turn out to be 1."""
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    if isinstance(a, int) or isinstance(b, int):
        return a if isinstance(a, int) else b
    for wide, other in ((a, b), (b, a)):
        # The result differs from `wide` only if that is 1 while `other` is not.
        name, atom = symbol_name(wide), _lone_atom(wide)
        if name is not None and substitute(other, {name: 1}) == 1:
            return wide
        if atom and atom.kind == "broadcast" and any(broadcast(x, other) == x for x in atom.args):
            return wide
    return _commutative("broadcast", a, b)


def even_share(size: int, count: int, index: int) -> tuple[int, int]:
    """The range of one of `count` shares that differ by at most 1, the larger ones first."""
    least, extra = divmod(size, count)
    start = index * least + min(index, extra)
    return start, start + least + (index < extra)


def share_start(size: Size, count: Size, index: Size) -> Size:
    """Where a device's share of a symbolic size starts.

    onnxruntime mishandles empty tensors in many ops. So when a call has fewer rows than devices, a
    device that would get none holds a copy of the last row, which it does not own.
    """
    if index == 0:
        return 0
    if isinstance(size, int) and isinstance(count, int) and isinstance(index, int):
        return min(even_share(size, count, index)[0], max(size - 1, 0))
    return _of(Atom("share_start", args=(size, count, index)))


def share_size(size: Size, count: Size, index: Size) -> Size:
    """The length of the share that starts at `share_start`."""
    if isinstance(size, int) and isinstance(count, int) and isinstance(index, int):
        start, stop = even_share(size, count, index)
        return max(stop - start, min(size, 1))
    return _of(Atom("share_size", args=(size, count, index)))


_FUNCTIONS: dict[str, Callable[..., Size]] = {
    "min": minimum,
    "max": maximum,
    "div": floor_divide,
    "broadcast": broadcast,
    "share_start": share_start,
    "share_size": share_size,
}


def substitute(size: Size, bindings: Bindings, default: int | None = None) -> Size:
    """The size with its symbols replaced. Other symbols and unknowns become `default`, if given."""
    if isinstance(size, int):
        return size

    def replace(atom: Atom) -> Size:
        if atom.args:
            return _FUNCTIONS[atom.kind](*(substitute(a, bindings, default) for a in atom.args))
        if atom.kind == "symbol" and atom.name in bindings:
            return bindings[atom.name]
        return _of(atom) if default is None else default

    return total(product(map(replace, m)) * c for m, c in size.terms)


def evaluate(size: Size, bindings: Bindings, default: int | None = None) -> int:
    """The size as a number."""
    number = substitute(size, bindings, default)
    if not isinstance(number, int):
        raise ShardwrightError(f"the size {number} is not known. Give it with --dim NAME=SIZE.")
    return number


@lru_cache(maxsize=4096)
def _atom_text(atom: Atom) -> str:
    if atom.args:
        return f"{atom.kind}({', '.join(map(str, atom.args))})"
    if atom.kind != "symbol":
        return f"?{atom.name}"
    plain = atom.name.isascii() and atom.name.isidentifier() and not keyword.iskeyword(atom.name)
    return atom.name if plain else repr(atom.name)


@lru_cache(maxsize=4096)
def _text(size: Expr) -> str:
    text = ""
    for monomial, coefficient in size.terms:
        scale = [str(abs(coefficient))] if abs(coefficient) != 1 or not monomial else []
        text += " - " if coefficient < 0 else " + "
        text += "*".join([*scale, *map(_atom_text, monomial)])
    return text[3:] if text.startswith(" + ") else "-" + text[3:]


_OPERATORS: dict[type[ast.operator], Callable[[Size, Size], Size]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
}
_MOST_TERMS = 256


@lru_cache(maxsize=4096)
def parse_size(text: str) -> Size:
    """The inverse of `str`. A symbol that is no identifier stands in quotes."""

    def read(node: ast.expr) -> Size:
        match node:
            case ast.Constant(value=int(number)):
                return int(number)
            case ast.Constant(value=str(name)) | ast.Name(id=name):
                return symbol(name)
            case ast.UnaryOp(op=ast.USub()):
                return -read(node.operand)
            case ast.BinOp() if type(node.op) in _OPERATORS:
                sides = read(node.left), read(node.right)
                if math.prod(len(_terms(side)) for side in sides) <= _MOST_TERMS:
                    return _OPERATORS[type(node.op)](*sides)
            case ast.Call(func=ast.Name(id=name), keywords=[]) if name in _FUNCTIONS:
                return _FUNCTIONS[name](*map(read, node.args))
        raise ValueError(text)

    try:
        return read(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, TypeError, ZeroDivisionError, RecursionError, MemoryError):
        raise ShardwrightError(
            f"{text!r} is not a size. Write a number, or an expression such as 12*batch."
        ) from None
