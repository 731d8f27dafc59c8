"""Whether agreement on some cases would show anything."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from shardwright.validation.cases import Case, Cases
from shardwright.validation.comparing import Array, is_float, tensors_in, widened
from shardwright.validation.results import RESPONSIVE, Check

FINITE = "outputs are finite"


def weigh(cases: list[Case], search: Cases | None) -> Iterator[Check]:
    """Failed checks, if the reference shows nothing. Cases that make it show more are added."""
    if not any(a.size for case in cases for a in tensors_in([*case.feeds.values()])):
        # There is only one call to make, and so one answer, be it the maximum of nothing.
        if not any(np.isnan(widened(a)).any() for a in _floats(cases)):
            return
        search = None
    if search is not None and not (has_numbers(cases) and responds(cases)):
        tried = [*cases]
        for case in search.more(cases[0].sizes):
            tried.append(case)
            if has_numbers(tried) and responds(tried):
                cases += [case] * (not search.inputs_were_given)
                break
        else:
            if len(tried) > 1 and has_numbers(tried):
                detail = "the reference gives the same for every input, so agreement shows nothing"
                yield Check(RESPONSIVE, False, detail)
    if not has_numbers(cases):
        detail = "the reference gives only NaN or infinity, so agreement shows nothing"
        yield Check(FINITE, False, detail)


def _floats(cases: Sequence[Case]) -> Iterator[Array]:
    outputs = [value for case in cases for value in case.expected.values()]
    return (array for array in tensors_in(outputs) if is_float(array.dtype))


def has_numbers(cases: Sequence[Case]) -> bool:
    """Whether some output, on some case, holds anything but NaN and infinity."""
    arrays = [a for case in cases for a in tensors_in(list(case.expected.values())) if a.size]
    return not arrays or any(not is_float(a.dtype) or np.isfinite(widened(a)).any() for a in arrays)


def responds(cases: Sequence[Case]) -> bool:
    """Whether any output differs between cases, other than by repeating itself at other sizes."""
    return any(_varies(cases, name) for name in cases[0].expected)


def _varies(cases: Sequence[Case], name: str) -> bool:
    by_shape: dict[tuple[tuple[int, ...], ...], list[Array]] = {}
    starts: list[Array] = []
    for case in cases:
        arrays = [array for array in tensors_in(case.expected[name]) if array.size]
        earlier = by_shape.setdefault(tuple(array.shape for array in arrays), arrays)
        starts += [array.reshape(-1)[:1] for array in arrays[:1]]
        pairs = [*zip(arrays, earlier, strict=True), *zip(starts[:1], starts[-1:], strict=True)]
        if not all(a is b or _equal(a, b) for a, b in pairs):
            return True
    return False


def _equal(a: Array, b: Array) -> bool:
    rounded = is_float(a.dtype)
    return np.array_equal(widened(a), widened(b), True) if rounded else np.array_equal(a, b)
