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
Positions = range | Array
"""Increasing positions in one dimension."""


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


def _index(positions: Sequence[Positions]) -> tuple[Any, ...]:
    """A NumPy index for these positions, which makes a view wherever it can."""
    if sum(not isinstance(entry, range) for entry in positions) > 1:
        return np.ix_(*positions)
    return tuple(slice(p.start, p.stop) if isinstance(p, range) else p for p in positions)


def _compact(positions: Array) -> Positions:
    unbroken = len(positions) and positions[-1] - positions[0] < len(positions)
    return range(positions[0], positions[-1] + 1) if unbroken else positions


@lru_cache(maxsize=4096)
def _overlap(
    size: int, mesh: Mesh, source: Layout, holder: int, target: Layout, receiver: int
) -> tuple[Positions, Positions]:
    """`common`, for one dimension. Most keep their size from call to call."""
    if not source and not target:
        return range(size), range(size)
    held = source.indices(size, mesh.place(holder)), target.indices(size, mesh.place(receiver))
    _, here, there = np.intersect1d(*held, assume_unique=True, return_indices=True)
    return _compact(here), _compact(there)


@lru_cache(maxsize=16384)
def common(
    shape: tuple[int, ...], mesh: Mesh, source: Dims, holder: int, target: Dims, receiver: int
) -> Piece | None:
    """What one device's share of `source` has of another's share of `target`, if anything."""
    sides = [
        _overlap(size, mesh, a, holder, b, receiver)
        for size, a, b in zip(shape, source, target, strict=True)
    ]
    lengths = tuple(len(mine) for mine, _ in sides)
    if 0 in lengths:
        return None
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
