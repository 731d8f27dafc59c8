"""A partition folder's manifest: the mesh, the values that cross, and each device's program."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeAlias

import msgspec
from msgspec import Struct

from shardwright.errors import ShardwrightError
from shardwright.files import MANIFEST
from shardwright.sharding import sizes as sz
from shardwright.sharding.mesh import Mesh
from shardwright.sharding.reshard import CollectiveKind
from shardwright.sharding.sizes import Size
from shardwright.sharding.spec import parse_spec
from shardwright.sharding.tensor import Sharding

VERSION = 1

SHARDINGS_KEY = "shardwright.shardings"
"""In a segment's `metadata_props`: a JSON object that gives the spec of each split or unreduced
value inside it. A value named as one of the source model is this device's share of that value."""

WEIGHTS = "weights.bin"
STAMP_KEY = "shardwright.stamp"
STAMP_LENGTH = 64
"""A data file starts with its stamp, in this many bytes. A segment has its own in its metadata."""

WrittenSize: TypeAlias = int | str | None
"""A number, an expression over the inputs' symbols, or None if the data decides."""


class _Record(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    pass


class Tensor(_Record, frozen=True):
    """A value of the whole program, as it lies on the mesh at some point."""

    source: str
    """Its name in the source model."""
    type: str
    """As onnxruntime writes it, such as `tensor(float)`."""
    shape: tuple[WrittenSize, ...] | None
    spec: str = ""
    """Empty if it is whole."""

    def sizes(self) -> tuple[Size, ...]:
        """The whole value's sizes; none if its rank is unknown."""
        return tuple(sz.unknown() if s is None else read_size(s) for s in self.shape or ())

    def sharding(self, mesh: Mesh) -> Sharding:
        """How it lies on the mesh."""
        sizes = self.sizes()
        return parse_spec(self.spec, sizes, mesh) if self.spec else Sharding.whole(len(sizes))


class Port(_Record, frozen=True):
    """An input or an output of the model."""

    name: str
    value: str
    """Its key in `Manifest.values`, and its name on the devices."""
    devices: tuple[int, ...]
    """Those that are handed their share of an input, or whose shares make up an output."""
    labels: tuple[WrittenSize, ...] | None
    """The shape as the source model declares it."""


class Collective(_Record, frozen=True):
    """Turns one value into another, among the devices that differ on `axes` only."""

    kind: CollectiveKind
    axes: tuple[str, ...]
    operand: str
    result: str
    stages: tuple[int, int | None] | None = None
    """For a send: the coordinates, on its one axis, of the sender and the receiver (or all)."""
    in_loop: bool = False


class Segment(_Record, frozen=True, tag="segment"):
    """Runs an ONNX file in the device's folder."""

    file: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


class Exchange(_Record, frozen=True, tag="collective"):
    """Takes part in a collective."""

    index: int
    """In `Manifest.collectives`."""


class Body(_Record, frozen=True):
    """Steps that read the values around them, and whose own values go no further than `outputs`."""

    steps: tuple[Step, ...]
    outputs: tuple[str, ...]
    inputs: tuple[str, ...] = ()


class Branch(_Record, frozen=True, tag="if"):
    """An If that holds a collective. Its condition is the same on all devices."""

    condition: str
    then: Body
    otherwise: Body
    outputs: tuple[str, ...]


class Loop(_Record, frozen=True, tag="loop"):
    """A Loop that holds a collective. Its body's inputs and outputs are those of ONNX's Loop."""

    trips: str
    condition: str
    initial: tuple[str, ...]
    body: Body
    outputs: tuple[str, ...]
    ranks: tuple[int, int]
    """Of the trip number and the condition, as the body takes them."""
    if_none: tuple[str, ...]
    """For each stacked output, the empty value that it is when the body never runs."""


Step: TypeAlias = Segment | Exchange | Branch | Loop


class Device(_Record, frozen=True):
    """All that one device does."""

    steps: tuple[Step, ...]
    sizes: dict[str, int | str | tuple[int | str, ...]]
    """The int64 scalars and vectors that the executor works out for the segments on each call."""
    weight_bytes: int


class Whole(_Record, frozen=True):
    """Why some values are on every device in full, and what that costs."""

    reason: str
    values: tuple[str, ...]
    bytes: int


class Manifest(_Record, frozen=True):
    """The contents of manifest.json."""

    version: int
    identity: str
    """A digest of the partition, which the stamp of each of its files repeats."""
    mesh: dict[str, int]
    dims: dict[str, int]
    """The sizes at which traffic is reported. The partition runs at any size."""
    values: dict[str, Tensor]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    collectives: tuple[Collective, ...]
    devices: tuple[Device, ...]
    whole: tuple[Whole, ...] = ()


def size_text(size: Size) -> int | str:
    """A size that the inputs' shapes settle, as the manifest has it."""
    return size if isinstance(size, int) else str(size)


def write_size(size: Size) -> WrittenSize:
    """Any size as the manifest has it."""
    return size_text(size) if sz.is_known(size) else None


def read_size(size: int | str) -> Size:
    """The inverse of `write_size`."""
    return size if isinstance(size, int) else sz.parse_size(size)


def _bodies(step: Step) -> tuple[Body, ...]:
    if isinstance(step, Branch):
        return step.then, step.otherwise
    return (step.body,) if isinstance(step, Loop) else ()


def flattened(steps: Iterable[Step]) -> Iterator[Step]:
    """Steps, each followed by those inside it."""
    for step in steps:
        yield step
        for body in _bodies(step):
            yield from flattened(body.steps)


def names_used(step: Step, manifest: Manifest) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The values that a step may read, and those that it makes."""
    if isinstance(step, Segment):
        return step.inputs, step.outputs
    if isinstance(step, Exchange):
        collective = manifest.collectives[step.index]
        return (collective.operand,), (collective.result,)
    read = [step.condition]
    if isinstance(step, Loop):
        read += [step.trips, *step.initial, *step.if_none]
    for body in _bodies(step):
        read += [
            *body.outputs,
            *(n for inner in body.steps for n in names_used(inner, manifest)[0]),
        ]
    return tuple(read), step.outputs


def stamp(identity: str, device: int, file: str) -> str:
    """What a file says of where it belongs, so that one in the wrong place is noticed."""
    return f"shardwright {identity} device_{device}/{file}\n"


def device_folder(folder: Path, device: int) -> Path:
    """Where a device's files are."""
    return folder / f"device_{device}"


def write_manifest(manifest: Manifest, folder: Path) -> None:
    """Write manifest.json."""
    (folder / MANIFEST).write_bytes(msgspec.json.format(msgspec.json.encode(manifest), indent=1))


class _Versioned(Struct):
    version: int


def read_manifest(folder: Path) -> Manifest:
    """The manifest of a partition folder."""
    path = folder / MANIFEST
    if not path.is_file():
        problem = f"has no {MANIFEST}" if folder.exists() else "does not exist"
        raise ShardwrightError(f"{folder} {problem}. Give a folder that `partition` wrote.")
    try:
        text = path.read_text(encoding="utf-8-sig")
        if (version := msgspec.json.decode(text, type=_Versioned).version) > VERSION:
            raise ShardwrightError(
                f"{path} has format version {version}, and this release reads up to {VERSION}. "
                "Upgrade shardwright."
            )
        manifest = msgspec.json.decode(text, type=Manifest)
        _check(manifest)
    except (msgspec.DecodeError, ValueError, OSError, RecursionError) as error:
        raise ShardwrightError(f"{path} is damaged: {error}. Partition the model again.") from None
    return manifest


def _check(manifest: Manifest) -> None:
    def require(holds: bool, problem: str) -> None:
        if not holds:
            raise ValueError(problem)

    try:
        mesh = Mesh.of(manifest.mesh)
        for tensor in manifest.values.values():
            tensor.sharding(mesh)
    except ShardwrightError as error:
        raise ValueError(str(error).rstrip(".")) from None
    require(len(manifest.devices) == mesh.size, "its devices do not fill its mesh")
    for port in (*manifest.inputs, *manifest.outputs):
        require(port.value in manifest.values, f"it does not describe {port.value!r}")
        require(all(0 <= d < mesh.size for d in port.devices), f"{port.name!r} is on no device")
    for step in manifest.collectives:
        require({step.operand, step.result} <= manifest.values.keys(), "a collective has no value")
        require(set(step.axes) <= manifest.mesh.keys(), "a collective names an unknown axis")
        require((step.kind == "send") == (step.stages is not None), "a send has no stages")
    for device in manifest.devices:
        for action in flattened(device.steps):
            if isinstance(action, Segment):
                name = action.file
                inside = Path(name).name == name and name not in ("", "..") and "\0" not in name
                require(inside, f"the file {name!r} is outside its device's folder")
            elif isinstance(action, Exchange):
                require(0 <= action.index < len(manifest.collectives), "a collective is missing")
