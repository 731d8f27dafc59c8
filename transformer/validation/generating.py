"""Drawing valid values for a model's inputs."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from shardwright.errors import ShardwrightError
from shardwright.sharding import sizes as sz
from shardwright.validation.comparing import Array, is_float
from shardwright.validation.sessions import Values
from shardwright.validation.signature import Input, Signature

MOST_ELEMENTS = 1 << 28
"""In one generated input."""

_WORDS = np.array(["", "a", "b", "cat", "Dog", "the", "two words", "été"], object)


@dataclass(frozen=True)
class Style:
    """How the values of one set of inputs are drawn, where their roles leave a choice."""

    spread: float = 1.0
    """Small values show a wrong epsilon, and large ones a wrong clip."""
    shift: float = 0.0
    """Values that lean one way or the other take both branches of a test on their sum."""
    whole: bool = False
    """Floats are small whole numbers, which makes ties, zeros and equal operands."""
    tame: bool = False
    """Floats lie between 0 and 1 and integers are 0 or 1, which nearly every op accepts."""
    negative_indices: bool = False
    turn: int = 0
    """Flags, and inputs that are tested for constants, take their values in turn."""


def generate(
    signature: Signature,
    sizes: Mapping[str, int],
    style: Style,
    rng: np.random.Generator,
    given: Mapping[str, Any],
) -> Values:
    """A value for every input that is not given."""
    drawer = _Drawer(signature, sizes, style, rng)
    return {
        port.name: drawer.value(port, port.type)
        for port in signature.inputs
        if port.name not in given
    } | dict(given)


class _Drawer:
    def __init__(
        self, signature: Signature, sizes: Mapping[str, int], style: Style, rng: np.random.Generator
    ) -> None:
        self.sizes, self.style, self.rng = sizes, style, rng
        self.flags = 0
        shapes = [self.shape(p) for p in signature.inputs if p.role.past_axis is None]
        self.steps = next((shape[1] for shape in shapes if len(shape) > 1), 1)
        self.past = self.number(signature.past_length)

    def number(self, size: int | str) -> int:
        return size if isinstance(size, int) else self.sizes[size]

    def shape(self, port: Input) -> tuple[int, ...]:
        return (2, 3) if port.shape is None else tuple(map(self.number, port.shape))

    def value(self, port: Input, kind: ir.TypeProtocol | None) -> Any:
        if isinstance(kind, ir.SequenceType):
            return [self.value(port, kind.elem_type) for _ in range(3)]
        if isinstance(kind, ir.OptionalType):
            return self.value(port, kind.elem_type)
        shape = self.shape(port)
        if not isinstance(kind, ir.TensorType) or kind.dtype == ir.DataType.UNDEFINED:
            raise ShardwrightError(f"cannot make up the input {port.name!r}. Give --inputs.")
        if math.prod(shape) > MOST_ELEMENTS:
            raise ShardwrightError(
                f"the input {port.name!r} would be {list(shape)}, and a generated one has at most "
                f"{MOST_ELEMENTS:,} elements. Give smaller sizes with --dim, or --inputs."
            )
        dtype = kind.dtype.numpy()
        if kind.dtype == ir.DataType.STRING:
            return np.asarray(self.rng.choice(_WORDS, shape), object)
        if port.role.mask:
            return self.mask(shape).astype(dtype)
        if port.role.setting and len(shape) < 2 and (count := math.prod(shape)):
            return np.array(self.setting(*port.role.setting, count), dtype).reshape(shape)
        if kind.dtype == ir.DataType.BOOL:
            return self.booleans(shape)
        drawn = self.floats(port, shape) if is_float(dtype) else self.integers(port, shape, dtype)
        if port.role.special and is_float(dtype):
            odd = self.rng.choice([np.nan, np.inf, -np.inf], shape)
            drawn = np.where(self.rng.random(shape) < 0.3, odd, drawn)
        if dtype.kind == "c":
            drawn = drawn + 1j * self.floats(port, shape)
        return np.asarray(drawn).astype(dtype)

    def setting(self, name: str, data: Sequence[sz.Size], count: int) -> list[int]:
        """That many numbers that suit an op whose data has those sizes."""
        sizes = [self.extent(size) for size in data] + [1] * count
        match name:
            case "axes":
                return list(range(count))
            case "shape":  # The sizes in reverse, with as many merged or added as are asked for.
                sizes = sizes[: len(data)][::-1] + [1] * count
                return [*sizes[: count - 1], math.prod(sizes[count - 1 :])]
            case "split":
                return [len(part) for part in np.array_split(range(sizes[0]), count)]
            case "starts":
                return [self.style.turn % 2] * count
            case "sizes":
                return [size * (1 + (axis >= 2)) for axis, size in enumerate(sizes[:count])]
            case "scales":
                return [1 + (axis >= 2) for axis in range(count)]
        return [4] * count

    def mask(self, shape: tuple[int, ...]) -> Array:
        """Rows padded at the end. The last row always is; the first of several never."""
        rows, length = shape[0], shape[-1]
        most = min(length // 2, self.past or length)
        padding = self.rng.integers(min(1, most), most + 1, rows)
        if rows > 1 or self.style.turn % 3 == 2:
            padding[:1] = 0
        kept = (length - padding).reshape(rows, *[1] * (len(shape) - 1))
        return np.broadcast_to(np.arange(length) < kept, shape)

    def booleans(self, shape: tuple[int, ...]) -> Array:
        if math.prod(shape) != 1:
            return np.asarray(self.rng.random(shape) < 0.5)
        self.flags += 1
        return np.full(shape, not self.style.turn >> (self.flags - 1) % 2 & 1)

    def floats(self, port: Input, shape: tuple[int, ...]) -> Array:
        if port.role.rate:
            return self.rng.uniform(0.7, 1.2, shape)
        if self.style.tame:
            return self.rng.uniform(0.1, 0.9, shape)
        if self.style.whole:
            return self.rng.integers(1 if port.role.positive else -2, 3, shape)
        drawn = self.rng.standard_normal(shape, np.float32) * self.style.spread
        drawn = np.asarray(drawn + np.float32(self.style.shift))
        if port.role.positive and self.style.turn % 3 != 2:
            return np.asarray(np.abs(drawn) + 0.1 * self.style.spread)
        if math.prod(shape) == 1:  # Both signs come up, for an If that tests it.
            return np.asarray(np.abs(drawn) * (-1) ** self.style.turn)
        return drawn

    def integers(self, port: Input, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        role, style, limits = port.role, self.style, ml_dtypes.iinfo(dtype)
        if role.last_position or role.total_length:
            return np.full(shape, self.past + self.steps - role.last_position)
        if role.columns and shape and 0 < shape[-1] <= len(role.columns):
            extents = [self.extent(size) for size in role.columns[: shape[-1]]]
            flat = self.indices(math.prod(extents), shape[:-1], role.distinct)
            return np.stack(np.unravel_index(flat, extents), -1)
        if role.tables:
            extent = min(*map(self.extent, role.tables), limits.max + 1)
            drawn = self.indices(min(extent, 2) if style.tame else extent, shape, role.distinct)
            if style.negative_indices and role.wraps and limits.min <= -extent:
                return np.where(self.rng.random(shape) < 0.3, drawn - extent, drawn)
            return drawn
        if role.lengths and style.tame:
            return np.ones(shape)
        if role.lengths:
            lengths = self.rng.integers((self.steps + 1) // 2, max(self.steps, 2), shape)
            lengths.flat[:1] = self.steps
            return lengths
        if role.choices and math.prod(shape) == 1:
            options = [*dict.fromkeys(role.choices), max(role.choices) + 1]
            return np.full(shape, options[style.turn % len(options)])
        if role.count or role.positive:
            return self.rng.integers(1, 2 if style.tame else 5, shape)
        if style.tame:
            return self.rng.integers(0, 2 if style.turn % 2 == 0 else 1, shape)
        low, high = (limits.min, limits.max) if limits.bits <= 8 else (max(limits.min, -4), 9)
        drawn = self.rng.integers(low, high + 1, shape)
        if role.choices:
            chosen = self.rng.choice(role.choices, shape)
            return np.where(self.rng.random(shape) < 0.3, chosen, drawn)
        return drawn

    def extent(self, size: sz.Size) -> int:
        return max(sz.evaluate(size, self.sizes, 2), 1)

    def indices(self, extent: int, shape: tuple[int, ...], distinct: bool) -> Array:
        count = math.prod(shape)
        if distinct and count <= extent:
            return self.rng.choice(extent, count, replace=False).reshape(shape)
        if distinct:  # Neighbours along any one axis then differ, as far as they can.
            return np.asarray((np.indices(shape).sum(0) + self.rng.integers(extent)) % extent)
        drawn = self.rng.integers(0, extent, count)
        if count >= 4:  # The two ends of a table are where a split or a clamp goes wrong.
            drawn[1:3] = extent - 1, 0
        return drawn.reshape(shape)
