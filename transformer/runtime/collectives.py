"""The five collectives, on any communicator. Every device combines in the same order."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from shardwright.errors import ShardwrightError
from shardwright.manifest import Collective, Manifest
from shardwright.runtime.shares import Array, Dims, Piece, common, share_shape, whole_shape
from shardwright.runtime.transport import Communicator, Expected
from shardwright.sharding.coverage import covers
from shardwright.sharding.mesh import Mesh
from shardwright.sharding.spec import format_spec
from shardwright.sharding.tensor import Sharding

Sizes = tuple[tuple[str, int], ...]
"""A call's bindings, hashable."""

_COMBINERS: dict[str, Callable[..., Array]] = {
    "sum": np.add,
    "max": np.maximum,
    "min": np.minimum,
    "product": np.multiply,
}
_SCATTER_FROM = 1 << 16
"""Bytes from which more than two devices each reduce a part, rather than each all of it."""


def bound(sharding: Sharding, sizes: Sizes) -> Dims:
    """A sharding's layouts on one call."""
    return sharding.dims if _is_static(sharding) else _bound(sharding, sizes)


@lru_cache(maxsize=4096)
def _is_static(sharding: Sharding) -> bool:
    return all(factor.static for layout in sharding.dims for factor in layout.factors)


@lru_cache(maxsize=4096)
def _bound(sharding: Sharding, sizes: Sizes) -> Dims:
    dims = sharding.bind(dict(sizes)).dims
    # Whether explicit shares of a symbolic size cover it shows only once the size is known.
    explicit = any(f.shares and not f.static for layout in sharding.dims for f in layout.factors)
    if explicit and not covers(dims):
        given = ", ".join(f"{name}={size}" for name, size in sizes)
        raise ShardwrightError(
            f'with {given}, the shares of "{format_spec(sharding)}" leave part of a tensor on no '
            "device. Partition the model again, with shares that cover it or with an even split."
        )
    return dims


@lru_cache(maxsize=4096)
def _routes(
    shape: tuple[int, ...], mesh: Mesh, source: Dims, target: Dims, group: tuple[int, ...], me: int
) -> tuple[dict[int, Piece], dict[int, Piece]]:
    """The pieces that a device sends, and those that it takes, its own among them."""
    first_holder: dict[object, int] = {}
    original = {}
    for device in group:
        held = tuple(f.share(mesh.place(device)) for layout in source for f in layout.factors)
        original[device] = first_holder.setdefault(held, device)

    def piece(holder: int, receiver: int) -> Piece | None:
        # Of devices with equal shares only the first sends, and not to the others.
        sender = receiver if original[holder] == original[receiver] else original[holder]
        return common(shape, mesh, source, holder, target, receiver) if holder == sender else None

    outgoing = {device: p for device in group if device != me and (p := piece(me, device))}
    return outgoing, {device: p for device in group if (p := piece(device, me))}


def _exchange(
    link: Communicator, outgoing: Mapping[int, Array], incoming: Mapping[int, Expected], like: Array
) -> Mapping[int, Array]:
    if like.dtype != object:
        return link.exchange(outgoing, incoming)
    for device, strings in outgoing.items():
        link.send(device, strings)
    return {device: link.receive(device) for device in incoming}


class Participant:
    """One device's side of one collective."""

    def __init__(self, collective: Collective, manifest: Manifest, mesh: Mesh, device: int) -> None:
        self.collective, self.mesh, self.device = collective, mesh, device
        self.source = manifest.values[collective.operand].sharding(mesh)
        self.target = manifest.values[collective.result].sharding(mesh)
        self.is_half = manifest.values[collective.result].type == "tensor(float16)"
        self.combine = _COMBINERS[self.source.combiner]
        self.group = mesh.group(device, collective.axes)
        self.peers = [other for other in self.group if other != device]
        self.sends = not collective.stages or self.group[collective.stages[0]] == device
        self.receives = not collective.stages or collective.stages[1] in (
            None,
            self.group.index(device),
        )

    def run(self, value: Any, sizes: Sizes, link: Communicator) -> Any:
        """The result, from this device's share of the operand."""
        if self.collective.stages:
            return self._send(value, link, *self.collective.stages)
        if self.collective.kind == "all_reduce":
            total = self._all_reduce(value, link)
        else:
            source, target = bound(self.source, sizes), bound(self.target, sizes)
            if self.collective.kind != "reduce_scatter":
                return self._redistribute(value, source, target, link)
            total = self._reduce_scatter(value, source, target, link)
        # Partial results in float16 come as float32, and are rounded once.
        return total.astype(np.float16, copy=False) if self.is_half else total

    def _send(self, value: Any, link: Communicator, sender: int, receiver: int | None) -> Any:
        if not self.sends:
            return link.receive(self.group[sender])
        for device in self.peers if receiver is None else [self.group[receiver]]:
            link.send(device, value)
        return value

    def _combined(self, own: Array, outgoing: Mapping[int, Array], link: Communicator) -> Array:
        expected = dict.fromkeys(self.peers, (own.shape, own.dtype))
        parts = {**link.exchange(outgoing, expected), self.device: own}
        first, second, *rest = map(parts.get, self.group)
        if not rest:
            return np.asarray(self.combine(first, second))
        total = np.empty(own.shape, np.float32 if own.dtype == np.float16 else own.dtype)
        self.combine(first, second, out=total, dtype=total.dtype)
        for part in rest:
            self.combine(total, part, out=total)
        return total.astype(own.dtype, copy=False)

    def _all_reduce(self, value: Array, link: Communicator) -> Array:
        if len(self.group) == 2 or value.nbytes < _SCATTER_FROM:
            return self._combined(value, dict.fromkeys(self.peers, value), link)
        chunks = dict(
            zip(self.group, np.array_split(value.reshape(-1), len(self.group)), strict=True)
        )
        own = self._combined(chunks.pop(self.device), chunks, link)
        expected = {device: (chunk.shape, chunk.dtype) for device, chunk in chunks.items()}
        parts = {**link.exchange(dict.fromkeys(self.peers, own), expected), self.device: own}
        return np.concatenate([parts[device] for device in self.group]).reshape(value.shape)

    def _reduce_scatter(
        self, value: Array, source: Dims, target: Dims, link: Communicator
    ) -> Array:
        shape, parts = whole_shape(source, value.shape), {}
        for device in self.group:
            piece = common(shape, self.mesh, source, self.device, target, device)
            empty = share_shape(target, shape, self.mesh, device) if piece is None else ()
            parts[device] = value[piece.source] if piece else np.empty(empty, value.dtype)
        return self._combined(parts.pop(self.device), parts, link)

    def _redistribute(self, value: Array, source: Dims, target: Dims, link: Communicator) -> Array:
        shape = whole_shape(source, value.shape)
        given, taken = _routes(shape, self.mesh, source, target, self.group, self.device)
        outgoing = {device: value[piece.source] for device, piece in given.items()}
        incoming = {d: (piece.shape, value.dtype) for d, piece in taken.items() if d != self.device}
        arrived = _exchange(link, outgoing, incoming, value)
        result = np.empty(share_shape(target, shape, self.mesh, self.device), value.dtype)
        for device, piece in reversed(taken.items()):
            result[piece.target] = value[piece.source] if device == self.device else arrived[device]
        return result
