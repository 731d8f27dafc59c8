"""The manifest's tables of values and collectives, which all devices share."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import onnx_ir as ir

from shardwright.errors import ShardwrightError
from shardwright.graph.values import dims, type_text
from shardwright.manifest import Collective, Tensor, write_size
from shardwright.partitioning.steps import Placed
from shardwright.sharding.sizes import Size
from shardwright.sharding.spec import format_spec
from shardwright.sharding.tensor import Sharding


def type_name(kind: ir.TypeProtocol | None, name: str | None) -> str:
    """The type of a value that passes between segments, which must be known."""
    if kind is None or not kind.dtype:
        raise ShardwrightError(
            f"{name!r} would pass between segments, but its type cannot be inferred. "
            "Declare it in the model's value_info."
        )
    return type_text(kind)


def tensor(
    source: str, kind: ir.TypeProtocol | None, sizes: Sequence[Size] | None, sharding: Sharding
) -> Tensor:
    """A value's entry in the manifest."""
    shape = None if sizes is None else tuple(map(write_size, sizes))
    spec = "" if sharding.is_whole else format_spec(sharding)
    return Tensor(source, type_name(kind, source), shape, spec)


class Tables:
    """Filled by whichever device first meets each entry."""

    def __init__(self) -> None:
        self.values: dict[str, Tensor] = {}
        self.collectives: list[Collective] = []
        self.index: dict[Hashable, int] = {}

    def describe(self, placed: Placed) -> str:
        """Enter a value, and return its key."""
        if placed.name not in self.values:
            value = placed.value
            entry = tensor(value.name or "", value.type, dims(value), placed.sharding)
            self.values[placed.name] = entry
        return placed.name

    def add(self, key: Hashable, collective: Collective) -> None:
        """Enter a collective."""
        self.index[key] = len(self.collectives)
        self.collectives.append(collective)
