"""Checking a call's inputs against a model's, and reading its symbolic sizes off them."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from shardwright.errors import ShardwrightError, nearest
from shardwright.manifest import WrittenSize, read_size
from shardwright.sharding.sizes import symbol_name

_ALIASES = {"float": "float32", "double": "float64", "string": "object"}


@dataclass(frozen=True)
class Argument:
    """An input or an output, described as onnxruntime describes it."""

    name: str
    type: str
    shape: list[WrittenSize] | None


@cache
def dtype_of(type_name: str) -> np.dtype[Any] | None:
    """The NumPy type of a tensor; None for a sequence, a map or an optional."""
    if not (found := re.fullmatch(r"tensor\((\w+)\)", type_name)):
        return None
    name = _ALIASES.get(found[1], found[1])
    if name not in np.sctypeDict:
        import ml_dtypes  # slow to import, and needed only for the types that NumPy lacks

        exotic: np.dtype[Any] = np.dtype(
            getattr(ml_dtypes, re.sub(r"(?<=\d)(?=e\d)", "_", name, count=1))
        )
        return exotic
    return np.dtype(name)


def carrier(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type in which a tensor passes between segments."""
    return dtype if dtype.isbuiltin == 1 else np.dtype(np.float32)


def check_names(given: Sequence[str], arguments: Sequence[Argument], what: str) -> None:
    """Refuse a name that is not among a model's inputs, or outputs."""
    known = {argument.name: None for argument in arguments}
    for name in given:
        if name not in known:
            raise ShardwrightError(f"the model has no {what} {name!r}. {nearest(name, known)}")


def checked(argument: Argument, feeds: Mapping[str, Any]) -> Any:
    """One input, as onnxruntime takes it."""
    name, dtype = argument.name, dtype_of(argument.type)
    if name not in feeds and not argument.type.startswith("optional"):
        raise ShardwrightError(f"the input {name!r}, a {argument.type}, is missing. Give it too.")
    value = feeds.get(name)
    if dtype is None:
        return value
    try:
        array = np.asarray(value, dtype if isinstance(value, list | tuple | int | float) else None)
    except (ValueError, TypeError, OverflowError) as error:
        raise ShardwrightError(f"the input {name!r} is not an array of {dtype}: {error}") from None
    if dtype.kind == "O" and array.dtype.kind in "US":
        return array.astype(str).astype(object)
    # A .npz file keeps only the width of a type that NumPy lacks.
    if array.dtype.kind == "V" and dtype.isbuiltin != 1 and array.dtype.itemsize == dtype.itemsize:
        array = array.view(dtype) if array.dtype.type is np.void else array
    if array.dtype.newbyteorder("=") != dtype:
        raise ShardwrightError(
            f"the input {name!r} is {array.dtype}, but the model takes {dtype}. "
            f"Convert it with .astype('{dtype}')."
        )
    return array.astype(carrier(dtype), copy=False)


def bind(
    shapes: Mapping[str, tuple[int, ...]], declared: Mapping[str, tuple[WrittenSize, ...] | None]
) -> dict[str, int]:
    """The size of each symbol, from inputs of these shapes. Inputs that share one must agree."""
    bindings: dict[str, int] = {}
    source: dict[str, str] = {}
    seen = set()
    for name, shape in shapes.items():
        if (expected := declared[name]) is None or (expected, shape) in seen:
            continue
        seen.add((expected, shape))  # A cache has one shape in each of its many layers.
        pairs = list(zip(expected, shape, strict=False))
        if len(shape) != len(expected) or any(isinstance(e, int) and e != n for e, n in pairs):
            raise ShardwrightError(
                f"the input {name!r} has shape {list(shape)}, but the model takes "
                f"[{', '.join(map(str, expected))}]."
            )
        for size, actual in pairs:
            if not isinstance(size, str) or (symbol := symbol_name(read_size(size))) is None:
                continue
            source.setdefault(symbol, name)
            if bindings.setdefault(symbol, actual) != actual:
                raise ShardwrightError(
                    f"the size {symbol!r} is {bindings[symbol]} in the input {source[symbol]!r} "
                    f"and {actual} in {name!r}. The model declares them equal: make them so."
                )
    return bindings
