"""Whether agreement on some cases would show anything."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from shardwright.validation.cases import Case
from shardwright.validation.comparing import is_float, tensors_in, widened

FINITE = "outputs are finite"
RESPONSIVE = "outputs depend on inputs"


def has_numbers(cases: Sequence[Case]) -> bool:
    """Whether some output, on some case, holds anything but NaN and infinity."""
    arrays = [a for case in cases for a in tensors_in(list(case.expected.values())) if a.size]
    return not arrays or any(not is_float(a.dtype) or np.isfinite(widened(a)).any() for a in arrays)


def varies(cases: Sequence[Case], name: str) -> bool:
    """Whether an output differs between cases, other than by one number filling other shapes."""
    seen: dict[tuple[tuple[int, ...], ...], list[Any]] = {}
    fillings = set()
    for case in cases:
        arrays = list(tensors_in(case.expected[name]))
        earlier = seen.setdefault(tuple(array.shape for array in arrays), arrays)
        if any(_text(a) != _text(b) for a, b in zip(arrays, earlier, strict=True) if a is not b):
            return True
        fillings.add(
            tuple(
                _text(array.flat[:64][-1:]) + _text(array.flat[:1])
                for array in arrays
                if array.size
            )
        )
    return len(fillings - {()}) > 1


def _text(array: Any) -> bytes:
    return str(array.tolist()).encode() if array.dtype == object else (widened(array) + 0).tobytes()


def responds(cases: Sequence[Case]) -> bool:
    """Whether any output differs between cases."""
    return any(varies(cases, name) for name in cases[0].expected)
