"""Choosing the sets of inputs to validate on, among those that the reference accepts."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shardwright.dimensions import DimSizes, ends
from shardwright.sharding import sizes as sz
from shardwright.validation.comparing import is_float, scale_of, tensors_in, widened
from shardwright.validation.generating import Style, generate
from shardwright.validation.sessions import LoadFailed, RunFailed, Values
from shardwright.validation.signature import Signature

Sizes = dict[str, int]

_EXPLODED = 1e4
_ROOMY = (8, 12, 16, 32, 64, 128, 224, 256, 512, 1024)
"""Sizes to try where a model has a kernel, stride or reshape that small odd ones do not suit."""


@dataclass(frozen=True)
class Case:
    """One set of inputs, and the reference's outputs for it."""

    label: str
    feeds: Values
    expected: Values
    sizes: Sizes
    made_up: tuple[str, ...] = ()
    """The inputs that a user's set lacked."""

    @property
    def is_finite(self) -> bool:
        """Whether the outputs hold no NaN and no infinity."""
        return all(map(is_finite, self.expected.values()))

    @property
    def peak(self) -> float:
        """The scale of the largest floating-point output."""
        arrays = tensors_in(list(self.expected.values()))
        return max((scale_of(array) for array in arrays if is_float(array.dtype)), default=0.0)


def is_finite(value: Any) -> bool:
    """Whether a value holds no NaN and no infinity."""
    return all(np.isfinite(widened(a)).all() for a in tensors_in(value) if is_float(a.dtype))


def describe(sizes: Mapping[str, int]) -> str:
    """Sizes as `--dim` takes them."""
    return ", ".join(f"{name}={size}" for name, size in sizes.items())


class Cases:
    """Searches for inputs that a reference accepts."""

    def __init__(
        self,
        signature: Signature,
        reference: Callable[[Values], Values],
        dims: DimSizes,
        seed: int,
        *,
        negative_indices: bool = False,
    ) -> None:
        self._signature, self._reference, self._dims, self._seed = signature, reference, dims, seed
        self._negative_indices = negative_indices
        self._demands: Mapping[str, sz.Size] = {}
        self._drawn, self._accepted = 0, Style()
        self.inputs_were_given = False
        self.leading = self._leading()
        self.rejected: list[tuple[Sizes, str]] = []
        """The sizes that the reference did not accept, and why."""
        self.unmet: list[str] = []
        """The same for the ends of the ranges that were asked for."""

    def generated(self) -> list[Case]:
        """Cases at several sets of sizes, with values of several kinds."""
        cases = self._search(Style()) or self._search(Style(tame=True))
        cases = cases or self._search(Style(tame=True, turn=1))
        if not cases:
            sizes, reason = self.rejected[0]
            at = f" (at {describe(sizes)})" if sizes else ""
            raise RunFailed(
                f"runs on none of the generated inputs{at}: {reason}. "
                "Give sizes with --dim, or real inputs with --inputs"
            )
        for end in (0, 1):
            wanted = {name: ends(size)[end] for name, size in self._dims.items()}
            if not any(wanted.items() <= case.sizes.items() for case in cases):
                found = self._first([self._complete(cases[0].sizes, end)], Style())
                cases += found
                if not found:
                    self.unmet.append(f"at {describe(wanted)}: {self.rejected[-1][1]}")
        cases = [self._calmed(case) for case in cases]
        if not any(case.is_finite for case in cases):
            cases += self._first([cases[0].sizes], Style(tame=True))
        return cases

    def _calmed(self, case: Case) -> Case:
        """A model that was trained on small values may explode on ours, and then shows little."""
        if case.peak > _EXPLODED:
            for calmer in self._first([case.sizes], replace(self._accepted, spread=0.1)):
                if 0 < calmer.peak < case.peak / 1000:
                    return calmer
        return case

    def more(self, sizes: Sizes) -> Iterator[Case]:
        """Further cases at sizes that work, for when the first ones show too little."""
        styles = Style(whole=True), Style(tame=True), Style(spread=30), Style(), Style(spread=5)
        for turn, style in enumerate(styles * 2):
            yield from self._first([sizes], replace(style, turn=turn))

    def completed(self, label: str, given: Values) -> Case:
        """The case of a user's inputs, with any that are missing made up."""
        bound = {
            symbol: size
            for port in self._signature.inputs
            if isinstance(array := given.get(port.name), np.ndarray)
            for symbol, size in zip(port.shape or (), array.shape, strict=False)
            if isinstance(symbol, str)
        }
        self.inputs_were_given = True
        missing = tuple(port.name for port in self._signature.inputs if port.name not in given)
        if missing and self._signature.pasts:
            self._demands = self._signature.demands
        for guess in itertools.chain([self._guess(2, (7, 5), 0)], self._roomy() if missing else ()):
            sizes = self._complete(guess, None, bound)
            if found := self._first([sizes], Style(), given):
                return replace(found[0], label=label, made_up=missing)
        raise RunFailed(f"does not run on {label}: {self.rejected[-1][1]}")

    def free_symbols(self) -> list[str]:
        """Those that a caller should be able to vary. A cache's widths are its weights' affair."""
        signature = self._signature
        pinned = {name for name, size in self._dims.items() if len(set(ends(size))) == 1}
        pinned |= signature.formulas.keys()
        others = {s for p in signature.inputs if p.role.past_axis is None for s in p.symbols}
        caches = {s for p in signature.inputs if p.role.past_axis is not None for s in p.symbols}
        pinned |= caches - others - signature.pasts
        used = {*others, *caches, *(s for f in signature.formulas.values() for s in sz.symbols(f))}
        return [name for name in signature.symbols if name in used - pinned]

    def was_asked(self, symbol: str) -> bool:
        """Whether the user said what sizes a symbol takes."""
        return symbol in self._dims

    def resized(self, sizes: Sizes, symbol: str, options: Sequence[int] = ()) -> list[Case]:
        """A case that runs with one symbol, and those that must equal it, at another size."""
        size = sizes[symbol]
        tied = [n for n in sizes if n == symbol or (sizes[n] == size and n not in self._dims)]
        guesses = (
            self._complete(sizes | dict.fromkeys(names, other), None, {symbol: other})
            for other in options or (size * 2, size + 1, *_ROOMY)
            for names in ([symbol], tied)
            if other != size
        )
        return self._first(guesses, self._accepted)

    def _search(self, style: Style) -> list[Case]:
        signature = self._signature
        if signature.pasts:
            self._demands = signature.demands
        guesses = [self._guess(3, (7, 5, 11, 6), 0), self._guess(2, (12, 9, 4, 10), 0)]
        if signature.pasts:
            guesses[1:] = [self._guess(2, (1,), 5), self._guess(1, (4, 3), 6)]
        first = self._first([self._complete(guesses[0])], style)
        if not first and signature.symbols:
            if signature.demands and not self._demands:
                self._demands = signature.demands
                first = self._first([self._complete(guesses[0])], style)
            others = itertools.chain(guesses[1:], self._roomy(), [self._guess(1, (1,), 1)])
            first = first or self._first((self._complete(sizes) for sizes in others), style)
        if not first:
            return []
        working, self._accepted = first[0].sizes, style
        cases = first
        plans = [(self._guess(1, (1,), 1), 1.0), *zip(guesses[1:], (0.05, 4.0), strict=False)]
        if not signature.pasts:
            plans.append((self._guess(5, (2, 3), 0), 4.0))
        for turn, (guess, spread) in enumerate(plans, 1):
            # Where only some sizes suit the model, at least its leading dimension varies.
            rows = {name: guess[name] for name in self.leading}
            end = {1: 0, 2: 1}.get(turn)
            options = [self._complete(sizes, end) for sizes in (guess, working | rows, working)]
            varied = replace(style, spread=spread, turn=style.turn + turn * (not style.tame))
            varied = replace(varied, negative_indices=self._negative_indices and turn == 2)
            cases += self._first(options, varied) or self._first(options, style)
        extras = [Style(shift=2), Style(shift=-2, turn=1)] * signature.branches
        extras += [Style(whole=True)] * any(port.role.ranked for port in signature.inputs)
        cases += [case for extra in extras for case in self._first([working], extra)]
        return cases + self._broadcasts(working, style)

    def _broadcasts(self, working: Sizes, style: Style) -> list[Case]:
        """Cases where one of two dimensions that otherwise must agree is 1."""
        tied = [n for n, size in self._demands.items() if sz.symbol_name(size)][:2]
        tied += [sz.symbol_name(self._demands[name]) or name for name in tied]
        free = [name for name in dict.fromkeys(tied) if name not in self._dims]
        return [case for name in free for case in self._first([working | {name: 1}], style)]

    def _leading(self) -> list[str]:
        """The symbols that count rows: the first of an input that has several, or its axis 0."""
        firsts = (
            port.symbols[0]
            for port in self._signature.inputs
            if port.shape and port.symbols
            if isinstance(port.shape[0], str) or not self._is_named(port.symbols[0])
        )
        return [name for name in dict.fromkeys(firsts) if name not in self._signature.pasts]

    def _is_named(self, symbol: str) -> bool:
        stem, _, axis = symbol.rpartition("_")
        return not (axis.isdigit() and any(port.name == stem for port in self._signature.inputs))

    def _guess(self, rows: int, others: Sequence[int], past: int) -> Sizes:
        """Different names get different sizes. Nameless dimensions in like places get the same."""
        leading, upcoming = self.leading, itertools.cycle(others)
        named = [name for name in leading if self._is_named(name)]
        sizes = {name: rows for name in leading if name not in named[1:]}
        sizes |= dict.fromkeys(self._signature.pasts, past)
        for port in self._signature.inputs:
            for place, name in enumerate(s for s in port.symbols if s not in leading):
                if name not in sizes:
                    sizes[name] = (
                        next(upcoming) if self._is_named(name) else others[place % len(others)]
                    )
        return {
            name: sizes[name] if name in sizes else next(upcoming)
            for name in self._signature.symbols
        }

    def _roomy(self) -> Iterator[Sizes]:
        for size in _ROOMY:
            yield self._guess(2, (size,), 0)
            yield self._guess(1, (size,), 0)
            if size <= 64:
                yield self._guess(size, (size,), size)
        yield self._guess(2, (2,), 2)

    def _complete(self, guess: Sizes, end: int | None = None, bound: Sizes | None = None) -> Sizes:
        """The guess, overruled by what the user asked for and then by what the model needs.

        A range gives its lower (0) or upper (1) `end`, or else the size nearest to the guess.
        """
        fixed = {
            name: int(np.clip(guess[name], *ends(size)) if end is None else ends(size)[end])
            for name, size in self._dims.items()
        } | (bound or {})
        sizes = guess | fixed
        for name, size in (*self._demands.items(), *self._signature.formulas.items()):
            if name not in fixed and name in sizes:
                sizes[name] = max(sz.evaluate(size, sizes, 1), 0)
            elif name in sizes and (free := sorted(sz.symbols(size) - fixed.keys())):
                solved = min(free, key=lambda symbol: symbol not in self._signature.pasts)
                sizes[solved] = max(sizes[solved] + sizes[name] - sz.evaluate(size, sizes, 1), 0)
        return sizes

    def _first(
        self, options: Iterator[Sizes] | list[Sizes], style: Style, given: Values | None = None
    ) -> list[Case]:
        """The first of these sets of sizes that runs, as a list of at most one case."""
        tried = []
        for sizes in options:
            if sizes in tried:
                continue
            tried.append(sizes)
            self._drawn += 1
            rng = np.random.default_rng([self._seed, self._drawn])
            feeds = generate(self._signature, sizes, style, rng, given or {})
            try:
                label = describe(sizes) or f"draw {self._drawn}"
                return [Case(label, feeds, self._reference(feeds), sizes)]
            except LoadFailed:
                raise
            except RunFailed as failure:
                self.rejected.append((sizes, str(failure)))
        return []
