"""A partition's edge: handing each device its share of the inputs, and joining the outputs."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from shardwright import manifest as mf
from shardwright.errors import ShardwrightError
from shardwright.runtime.collectives import bound
from shardwright.runtime.feeds import Argument, bind, check_names, checked, dtype_of
from shardwright.runtime.shares import Dims, join_shares, take_share
from shardwright.runtime.transport import Call, Results
from shardwright.sharding.mesh import Mesh


class Ports:
    """The inputs and outputs of a manifest."""

    def __init__(self, manifest: mf.Manifest) -> None:
        self.manifest, self.mesh = manifest, Mesh.of(manifest.mesh)
        self.inputs = [self._argument(port) for port in manifest.inputs]
        self.outputs = [self._argument(port) for port in manifest.outputs]
        self.declared = {p.name: manifest.values[p.value].shape for p in manifest.inputs}
        self._outputs = {port.name: port for port in manifest.outputs}
        ports = (*manifest.inputs, *manifest.outputs)
        self.shardings = {p.value: manifest.values[p.value].sharding(self.mesh) for p in ports}
        self._split = {name: s for name, s in self.shardings.items() if not s.is_whole}

    def _argument(self, port: mf.Port) -> Argument:
        labels = None if port.labels is None else list(port.labels)
        return Argument(port.name, self.manifest.values[port.value].type, labels)

    def layouts(self, port: mf.Port, bindings: Mapping[str, int]) -> Dims:
        """How a value lies on a call with these sizes; nothing if it is whole."""
        sharding = self._split.get(port.value)
        return () if sharding is None else bound(sharding, tuple(bindings.items()))

    def wanted(self, names: Sequence[str] | None) -> list[mf.Port]:
        """The outputs of those names, or all."""
        if not names:
            return list(self.manifest.outputs)
        check_names(names, self.outputs, "output")
        return [self._outputs[name] for name in names]

    def check(
        self,
        feeds: Mapping[str, Any],
        absent: Collection[str],
        kept: Mapping[str, tuple[int, ...]] | None = None,
    ) -> tuple[dict[str, Any], dict[str, int]]:
        """All inputs but the `absent` ones, and the sizes that they and the `kept` shapes bind."""
        if not isinstance(feeds, Mapping):
            raise ShardwrightError("give the inputs as a dictionary of arrays, by name.")
        check_names(list(feeds), self.inputs, "input")
        given = {a.name: checked(a, feeds) for a in self.inputs if a.name not in absent}
        shapes = {
            name: value.shape for name, value in given.items() if isinstance(value, np.ndarray)
        }
        return given, bind({**shapes, **(kept or {})}, self.declared)

    def hand_out(
        self,
        feeds: Mapping[str, Any],
        wanted: Sequence[mf.Port],
        kept: Mapping[str, tuple[int, ...]] | None = None,
    ) -> list[Call]:
        """Each device's call. `kept` has the shapes of the inputs that the devices already hold."""
        given, bindings = self.check(feeds, absent=kept or (), kept=kept)
        calls = [Call(bindings, {}, []) for _ in self.manifest.devices]
        for port in (port for port in self.manifest.inputs if port.name in given):
            value, dims = given[port.name], self.layouts(port, bindings)
            for device in port.devices:
                share = take_share(value, dims, self.mesh, device) if any(dims) else value
                calls[device].inputs[port.value] = share
        for port in wanted:
            for device in port.devices:
                calls[device].outputs.append(port.value)
        return calls

    def join(
        self, results: Sequence[Results], wanted: Sequence[mf.Port], bindings: Mapping[str, int]
    ) -> list[Any]:
        """The whole outputs, from each device's results."""
        joined = []
        for port in wanted:
            shares = {device: results[device][port.value] for device in port.devices}
            dims = self.layouts(port, bindings)
            value = join_shares(shares, dims, self.mesh) if any(dims) else shares[port.devices[0]]
            dtype = dtype_of(self.manifest.values[port.value].type)
            joined.append(value if dtype is None else value.astype(dtype, copy=False))
        return joined
