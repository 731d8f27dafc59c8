"""Which inputs and outputs of a candidate stand for which of the reference's."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np

from shardwright.validation.comparing import is_float
from shardwright.validation.sessions import Values
from shardwright.validation.subjects import Subject


def _paired(theirs: Collection[str], ours: Collection[str]) -> dict[str, str]:
    """By name; and the rest in order, if as many are left on both sides."""
    pairs = {name: name for name in theirs if name in ours}
    left = [name for name in theirs if name not in pairs]
    right = [name for name in ours if name not in pairs]
    return pairs | dict(zip(left, right, strict=True)) if len(left) == len(right) else pairs


class Link:
    """Translates calls of the reference into calls of the candidate, and the answers back."""

    def __init__(self, reference: Subject, candidate: Subject) -> None:
        self._candidate = candidate
        self.inputs = _paired(reference.inputs, candidate.inputs)
        self.outputs = _paired(reference.outputs, candidate.outputs)
        self.unfed = [name for name in candidate.inputs if name not in self.inputs.values()]
        self.renamed = {a: b for a, b in (self.inputs | self.outputs).items() if a != b}
        # JAX computes in 32 bits what ONNX has in 64.
        self._other_format = reference.is_xla or candidate.is_xla

    def feeds(self, feeds: Values) -> Values:
        """The candidate's inputs."""
        ports = self._candidate.inputs
        named = {self.inputs.get(name, name): value for name, value in feeds.items()}
        if self._candidate.program is None:  # Only a session has defaults to override.
            named = {name: value for name, value in named.items() if name in ports}
        return {name: self.converted(value, ports.get(name)) for name, value in named.items()}

    def results(self, results: Values, expected: Values) -> Values:
        """The candidate's outputs, as the reference names and types them."""
        return {
            name: self.converted(results[ours], getattr(expected[name], "dtype", None))
            for name, ours in self.outputs.items()
            if name in expected and ours in results
        }

    def converted(self, value: Any, dtype: np.dtype[Any] | None) -> Any:
        """A value in the other side's type, where the two types may stand for each other."""
        if not isinstance(value, np.ndarray) or dtype is None or value.dtype == dtype:
            return value
        if is_float(dtype) and is_float(value.dtype) and "c" not in (dtype.kind, value.dtype.kind):
            # A model converted to half precision may take and give half-precision values.
            halved = min(dtype.itemsize, value.itemsize) == 2
            with np.errstate(over="ignore"):
                return value.astype(dtype) if halved or self._other_format else value
        if self._other_format and dtype.kind in "iu" and value.dtype.kind in "iu":
            return value.astype(dtype)
        return value
