"""Arrays and their shares: cutting one out, and putting one together from several."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwright.errors import ShardwrightError
from shardwright.sharding.layout import Layout
from shardwright.sharding.mesh import Mesh
from shardwright.sharding.sizes import evaluate

Array = NDArray[Any]
Dims = tuple[Layout, ...]
"""Static layouts."""


@dataclass(frozen=True)
class Piece:
    """The elements that two shares have in common, and where they lie in each."""

    source: tuple[Any, ...]
    target: tuple[Any, ...]
    shape: tuple[int, ...]


@lru_cache(maxsize=4096)
def whole_shape(dims: Dims, local: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of the array of which a share has this shape."""
    return tuple(evaluate(d.size, {}) if d else n for d, n in zip(dims, local, strict=True))


def share_shape(dims: Dims, shape: Sequence[int], mesh: Mesh, device: int) -> tuple[int, ...]:
    """The shape of a device's share."""
    place = mesh.place(device)
    return tuple(evaluate(d.length(n, place), {}) for d, n in zip(dims, shape, strict=True))


def _index(positions: Sequence[Array]) -> tuple[Any, ...]:
    """A NumPy index for these increasing positions, which makes a view wherever it can."""
    index = [p if p[-1] - p[0] >= len(p) else slice(p[0], p[-1] + 1) for p in positions]
    scattered = sum(not isinstance(entry, slice) for entry in index)
    return np.ix_(*positions) if scattered > 1 else tuple(index)


@lru_cache(maxsize=16384)
def common(
    shape: tuple[int, ...], mesh: Mesh, source: Dims, holder: int, target: Dims, receiver: int
) -> Piece | None:
    """What one device's share of `source` has of another's share of `target`, if anything."""
    here, there = mesh.place(holder), mesh.place(receiver)
    sides = [
        np.intersect1d(a.indices(n, here), b.indices(n, there), True, True)[1:]
        for n, a, b in zip(shape, source, target, strict=True)
    ]
    if any(len(mine) == 0 for mine, _ in sides):
        return None
    lengths = tuple(len(mine) for mine, _ in sides)
    return Piece(_index([a for a, _ in sides]), _index([b for _, b in sides]), lengths)


def whole(dims: Dims) -> Dims:
    """As many whole dimensions."""
    return (Layout(),) * len(dims)


def take_share(array: Array, dims: Dims, mesh: Mesh, device: int) -> Array:
    """A device's share of a whole array."""
    piece = common(array.shape, mesh, whole(dims), device, dims, device)
    if piece is None:
        return np.empty(share_shape(dims, array.shape, mesh, device), array.dtype)
    return np.ascontiguousarray(array[piece.source])


def join_shares(shares: Mapping[int, Array], dims: Dims, mesh: Mesh) -> Array:
    """The whole array, from the shares of devices that cover it."""
    first = next(iter(shares.values()))
    joined = np.empty(whole_shape(dims, first.shape), first.dtype)
    for device, share in reversed(list(shares.items())):
        if piece := common(joined.shape, mesh, dims, device, whole(dims), device):
            if share.shape != piece.shape:
                raise ShardwrightError(
                    f"device {device} made a share of shape {list(share.shape)}, where the inputs' "
                    f"shapes imply {list(piece.shape)}. A size of 0 does that if it reaches the "
                    "target of a Reshape, which reads it as 'keep this size'. Avoid empty inputs."
                )
            joined[piece.target] = share
    return joined
