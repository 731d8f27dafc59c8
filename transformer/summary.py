"""What a manifest comes to, for people and for scripts."""

from __future__ import annotations

import math
import re
from typing import Any

import msgspec
from msgspec import Struct

from shardwright import manifest as mf
from shardwright.sharding import sizes as sz


class DeviceSummary(Struct):
    """One device's load."""

    weight_bytes: int
    segments: int


class CollectiveSummary(Struct, omit_defaults=True):
    """One collective. `bytes` is the size of the whole value at the `dims` sizes."""

    kind: str
    axes: list[str]
    value: str
    bytes: int
    in_loop: bool = False


class PortSummary(Struct):
    """An input or an output, and its sharding."""

    name: str
    type: str
    shape: list[mf.WrittenSize] | None
    sharding: str


class PartitionSummary(Struct):
    """A partition at a glance."""

    mesh: dict[str, int]
    dims: dict[str, int]
    devices: list[DeviceSummary]
    collectives: list[CollectiveSummary]
    inputs: list[PortSummary]
    outputs: list[PortSummary]
    whole: list[mf.Whole]

    def to_json(self) -> dict[str, Any]:
        """As `--json` prints it."""
        return dict(msgspec.to_builtins(self))


def _bits(type_name: str) -> int:
    if found := re.search(r"\d+", type_name):
        return int(found[0])
    return 8 if "bool" in type_name else 32 if "float" in type_name else 64


def tensor_bytes(tensor: mf.Tensor, dims: sz.Bindings) -> int:
    """The size of a whole value. A size that the data decides counts as 1."""
    count = math.prod(max(sz.evaluate(size, dims, default=1), 0) for size in tensor.sizes())
    return -(-count * _bits(tensor.type) // 8)


def summarize(manifest: mf.Manifest, dims: dict[str, int] | None = None) -> PartitionSummary:
    """The summary, with traffic at the sizes that the partition was made for, or at others."""
    sizes = {**manifest.dims, **(dims or {})}

    def collective(step: mf.Collective) -> CollectiveSummary:
        tensor = manifest.values[step.operand]
        size = tensor_bytes(tensor, sizes)
        return CollectiveSummary(step.kind, list(step.axes), tensor.source, size, step.in_loop)

    def device(program: mf.Device) -> DeviceSummary:
        segments = sum(isinstance(step, mf.Segment) for step in mf.flattened(program.steps))
        return DeviceSummary(program.weight_bytes, segments)

    def port(end: mf.Port) -> PortSummary:
        tensor = manifest.values[end.value]
        shape = None if end.labels is None else list(end.labels)
        return PortSummary(
            end.name, tensor.type, shape, tensor.spec or ", ".join("_" * len(shape or ()))
        )

    return PartitionSummary(
        manifest.mesh,
        sizes,
        [*map(device, manifest.devices)],
        [*map(collective, manifest.collectives)],
        [*map(port, manifest.inputs)],
        [*map(port, manifest.outputs)],
        list(manifest.whole),
    )
