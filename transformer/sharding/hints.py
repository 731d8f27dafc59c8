"""What an annotation tells propagation, beyond how its tensor lies."""

from __future__ import annotations

from msgspec import Struct

from shardwright.sharding.mesh import Axis
from shardwright.sharding.tensor import Sharding

HINTS = "shardwright.hints"
"""The key in a value's `meta`."""

SOURCE = "shardwright.source"
"""In a value's `meta`: the number of the value that it stands for in a program before lowering."""

IMPLIED = "shardwright.implied"
"""In a value's `meta`: a sharding that merely follows from the neighbours'. Lowering drops it."""


class Hints(Struct, frozen=True):
    """They hold only as long as the value's sharding is still `sharding`."""

    sharding: Sharding
    priorities: tuple[int, ...]
    """For each dimension, the round of propagation from which it spreads. The first is 0."""
    replicated: frozenset[Axis]
    """The axes that must not split the open dimensions."""
    text: str
    """The annotation as its file spelled it."""
