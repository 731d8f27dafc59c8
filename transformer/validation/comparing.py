"""Comparing one value with the reference's."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from shardwright.validation.results import OutputResult

Array = NDArray[Any]

SINGLE = float(np.finfo(np.float32).eps)

_SENTINEL = 9000.0
"""Masks write -1e4, -1e9 or the least number of the type into values that are otherwise small."""
_BLOCK = 1 << 20


@dataclass(frozen=True)
class Tolerance:
    """How far a floating-point value may be from the reference's. Other types must be equal."""

    epsilon: float = 0.0
    """Of the coarsest arithmetic on the way to the value, if that is coarser than its type."""
    rtol: float | None = None
    atol: float | None = None
    slack: float = 0.0
    """An error that rounding has been measured to cause."""

    @property
    def is_explicit(self) -> bool:
        """Whether the user chose it."""
        return self.rtol is not None or self.atol is not None

    def bounds(self, dtype: np.dtype[Any], scale: float) -> tuple[float, float]:
        """The absolute error allowed, and the fraction of each element that is allowed on top."""
        if self.atol is not None:
            return self.atol, self.rtol or 0.0
        fraction = self.rtol
        if fraction is None:
            fraction = default_fraction(max(self.epsilon, epsilon_of(dtype)))
        return max(fraction * scale, self.slack), 0.0


def default_fraction(epsilon: float) -> float:
    """The error, as a fraction of a value's scale, that arithmetic of this precision explains."""
    if epsilon < SINGLE:
        return 1e-9
    # Narrow types accumulate in float32, so their error is a few roundings and not hundreds.
    return 5e-5 if epsilon == SINGLE else min(5 * epsilon, 0.125)


def is_float(dtype: np.dtype[Any]) -> bool:
    """Whether a type is rounded: complex numbers, bfloat16 and the float8 types are."""
    return dtype.kind in "fc" or "float" in dtype.name


def epsilon_of(dtype: np.dtype[Any]) -> float:
    """The gap between 1 and the next number; 0 for an exact type."""
    return float(ml_dtypes.finfo(dtype).eps) if is_float(dtype) else 0.0


def widened(array: Array) -> Array:
    """The same numbers in a type that NumPy computes with."""
    return (
        array
        if array.dtype.name in ("float32", "float64") or array.dtype.kind == "c"
        else (array.astype(np.float32 if is_float(array.dtype) else np.float64))
    )


def magnitudes(array: Array) -> Array:
    """The sizes of a value's finite elements, less the sentinels that tower over all the others."""
    sizes = np.abs(widened(array)).ravel()
    if sizes.max(initial=0) < _SENTINEL:
        return sizes
    sizes = sizes[np.isfinite(sizes)]
    ordinary = sizes[sizes < _SENTINEL]
    if 0 < 100 * ordinary.max(initial=0) < sizes[sizes >= _SENTINEL].min(initial=np.inf):
        return ordinary
    return sizes


def scale_of(array: Array) -> float:
    """What errors in a value are measured against."""
    return float(max((magnitudes(block).max(initial=0) for block in _blocks(array)), default=0))


def _blocks(array: Array) -> Iterator[Array]:
    flat = array.reshape(-1)
    return (flat[start : start + _BLOCK] for start in range(0, flat.size, _BLOCK))


def tensors_in(value: Any) -> Iterator[Array]:
    """The arrays in a tensor, a sequence, a map or an optional."""
    if isinstance(value, list | tuple):
        for element in value:
            yield from tensors_in(element)
    elif isinstance(value, dict):
        yield np.array(list(value.values()))
    elif value is not None:
        yield np.asarray(value)


def compare(name: str, actual: Any, expected: Any, tolerance: Tolerance) -> OutputResult:
    """The verdict on one value of any kind."""
    if _kind(actual) != _kind(expected):
        return OutputResult(name, False, problem=f"is {_kind(actual)}, not {_kind(expected)}")
    if isinstance(expected, dict):
        actual, expected = (
            np.array([side[key] for key in expected]) for side in (actual, expected)
        )
        tolerance = replace(tolerance, epsilon=max(tolerance.epsilon, SINGLE))
    if isinstance(expected, list | tuple):
        results = [compare(name, a, e, tolerance) for a, e in zip(actual, expected, strict=True)]
        return max(results, key=severity, default=OutputResult(name, True, 0.0))
    if expected is None:
        return OutputResult(name, True, 0.0)
    actual, expected = np.asarray(actual), np.asarray(expected)
    if is_float(expected.dtype):
        return _compare_floats(name, actual, expected, tolerance)
    return _compare_exactly(name, actual, expected)


def severity(result: OutputResult) -> tuple[bool, float]:
    """Orders results from the best to the worst."""
    return not result.passed, result.relative_error


def _kind(value: Any) -> str:
    if value is None:
        return "absent"
    if isinstance(value, list | tuple):
        return f"a sequence of {len(value)}"
    if isinstance(value, dict):
        return f"a map of {sorted(value)}"
    array = np.asarray(value)
    return f"{'string' if array.dtype.kind in 'OUS' else array.dtype.name}{list(array.shape)}"


def _place(flat_index: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(flat_index, shape)))


def _compare_exactly(name: str, actual: Array, expected: Array) -> OutputResult:
    wrong = np.flatnonzero(actual != expected)
    if not wrong.size:
        return OutputResult(name, True, 0.0, tolerance=0.0)
    index, error, scale = _place(int(wrong[0]), expected.shape), None, None
    if expected.dtype.kind not in "OUS":
        error = max(float(np.abs(widened(actual) - widened(expected)).max()), 1.0)
        scale = scale_of(expected)
    problem = (
        f"{wrong.size} of {expected.size} elements differ; "
        f"at {list(index)} it is {actual[index]}, not {expected[index]}"
    )
    return OutputResult(name, False, error, scale, 0.0, index, problem)


def _compare_floats(
    name: str, actual: Array, expected: Array, tolerance: Tolerance
) -> OutputResult:
    scale = scale_of(expected)
    absolute, relative = tolerance.bounds(expected.dtype, scale)
    largest, worst, worst_at, wrong = 0.0, 0.0, 0, 0
    for number, (got, want) in enumerate(zip(_blocks(actual), _blocks(expected), strict=True)):
        got, want = widened(got), widened(want)
        with np.errstate(all="ignore"):
            errors = np.abs(got - want)
            if (peak := float(errors.max())) <= absolute:
                excess = errors
            else:
                errors[(got == want) | (np.isnan(got) & np.isnan(want))] = 0
                if tolerance.atol is None and scale:  # a sentinel is judged by its own size
                    errors /= np.maximum(np.nan_to_num(np.abs(want) / scale, posinf=1), 1)
                allowed = absolute + relative * np.nan_to_num(np.abs(want), posinf=0)
                failing = ~(errors <= allowed)
                wrong += int(failing.sum())
                excess = np.where(failing, np.nan_to_num(errors, nan=np.inf, posinf=np.inf), 0)
                peak = float(errors[np.isfinite(errors)].max(initial=0))
        largest = max(largest, peak)
        if (top := float(excess.max())) > worst:
            worst, worst_at = top, number * _BLOCK + int(excess.argmax())
    index = _place(worst_at, expected.shape) if worst else None
    problem = None
    if wrong and index is not None:
        by = f"by more than {absolute:.2g}" if math.isfinite(worst) else "or are not finite alike"
        problem = (
            f"{wrong} of {expected.size} elements differ {by}; at {list(index)} it is "
            f"{widened(actual)[index]:.7g}, not {widened(expected)[index]:.7g}"
        )
    return OutputResult(name, not wrong, largest, scale, absolute, index, problem)


def distance(actual: Any, expected: Any) -> float:
    """The largest error of an element, against its own size plus the typical one: 0 to 1.

    It is for finding where an error starts, so a few huge elements must not hide the others.
    """
    if not isinstance(actual, np.ndarray) or not isinstance(expected, np.ndarray):
        return float(not compare("", actual, expected, Tolerance()).passed)
    if actual.shape != expected.shape:
        return 1.0
    if np.array_equal(actual, expected):
        return 0.0
    if not is_float(expected.dtype) or not is_float(actual.dtype):
        return 1.0
    got, want = np.atleast_1d(widened(actual), widened(expected))
    with np.errstate(all="ignore"):
        sizes = magnitudes(want)
        typical = sizes.mean(dtype=np.float64) if sizes.size else 0.0
        errors = np.abs(got - want) / (np.abs(want) + typical)
    errors[(got == want) | (np.isnan(got) & np.isnan(want))] = 0
    return min(float(np.nan_to_num(errors.max(), nan=1.0)), 1.0)
