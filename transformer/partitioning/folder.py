"""Assembling a partition in memory, without its weights, and writing it as a folder."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec
import onnx
import onnx_ir as ir

from shardwright import manifest as mf
from shardwright import progress
from shardwright.formats.weights import sample, write_tensors
from shardwright.graph.values import dims, written_shape
from shardwright.ops.viewpoint import Viewpoint
from shardwright.partitioning.cutting import Cut, Piece, cut
from shardwright.partitioning.describing import Tables
from shardwright.partitioning.items import Joins, LocalProgram
from shardwright.partitioning.localizing import localize
from shardwright.partitioning.segments import Template, Weights, segment_template
from shardwright.partitioning.steps import Placed, Program
from shardwright.partitioning.whole import what_stayed_whole
from shardwright.sharding.mesh import PIPELINE_AXIS, Mesh, Place


@dataclass
class DeviceFiles:
    """What goes into one device's folder."""

    segments: dict[str, bytes]
    weights: Weights


@dataclass
class Folder:
    """A partition that is ready to be written."""

    manifest: mf.Manifest
    devices: list[DeviceFiles]


def assemble(program: Program, sizes: Mapping[str, int]) -> Folder:
    """Every device's segments, and the manifest. No large weight is read."""
    mesh, tables = program.mesh, Tables()
    made: dict[int, tuple[mf.Device, DeviceFiles]] = {}
    waiting = {index: mesh.place(index) for index in range(mesh.size)}
    with progress.task("Cutting segments", mesh.size) as advance:
        while waiting:
            first, *others = waiting
            viewpoint = Viewpoint(waiting[first])
            device_at = _alike_devices(program, localize(program, viewpoint, tables))
            for index in [first, *(other for other in others if viewpoint.agrees(waiting[other]))]:
                made[index] = device_at(waiting.pop(index))
                advance(1)
    devices, files = zip(*(made[index] for index in range(mesh.size)), strict=True)
    inputs = []
    for value, placed in program.inputs.items():
        stages = {each.stage for each in placed}
        handed = tuple(d for d in range(mesh.size) if _stage(mesh, d) in stages)
        inputs.append(mf.Port(value.name or "", tables.describe(placed[0]), handed, _labels(value)))
    outputs = [
        mf.Port(p.value.name or "", tables.describe(p), _holders(mesh, p), _labels(p.value))
        for p in program.outputs
    ]
    manifest = mf.Manifest(
        version=mf.VERSION,
        identity="",
        mesh=mesh.sizes,
        dims=dict(sizes),
        values=tables.values,
        inputs=tuple(inputs),
        outputs=tuple(outputs),
        collectives=tuple(tables.collectives),
        devices=tuple(devices),
        whole=what_stayed_whole(program, sizes),
    )
    return Folder(manifest, list(files))


def _alike_devices(
    program: Program, local: LocalProgram
) -> Callable[[Place], tuple[mf.Device, DeviceFiles]]:
    """Cut a program once for all the devices that run it. They differ in stored elements only."""
    templates: dict[str, Template] = {}
    common = Weights()
    read = set(local.main.outputs)

    def names(values: Iterable[ir.Value | None]) -> tuple[str, ...]:
        listed = list(values)
        read.update(value for value in listed if value is not None)
        return tuple("" if value is None else value.name or "" for value in listed)

    def written(piece: Piece) -> mf.Step:
        if isinstance(piece, Joins):
            return mf.Exchange(piece.index)
        if isinstance(piece, Cut):
            name = f"segment_{len(templates)}.onnx"
            templates[name] = segment_template(piece, local, program.model, common)
            return mf.Segment(name, names(piece.inputs), names(piece.outputs))
        nested = piece.nested
        operands, results = names(nested.operands), names(nested.results)
        bodies = {
            key: mf.Body(tuple(map(written, piece.blocks[key])), names(b.outputs), names(b.inputs))
            for key, b in nested.blocks.items()
        }
        if "body" not in bodies:
            return mf.Branch(operands[0], bodies["then_branch"], bodies["else_branch"], results)
        trip, going = (len(dims(value) or ()) for value in nested.blocks["body"].inputs[:2])
        start = operands[0], operands[1], operands[2:]
        return mf.Loop(*start, bodies["body"], results, (trip, going), names(nested.if_none))

    steps = tuple(map(written, cut(local.main)))
    sizes = {
        value.name or "": tuple(map(mf.size_text, key))
        if isinstance(key, tuple)
        else mf.size_text(key)
        for value, key in local.sizes.items()
        if value in read
    }

    def device_at(place: Place) -> tuple[mf.Device, DeviceFiles]:
        own, weights = {value: tensor(place) for value, tensor in local.own.items()}, common.copy()
        segments = {name: template.filled(own, weights) for name, template in templates.items()}
        return mf.Device(steps, sizes, sum(weights.sizes.values())), DeviceFiles(segments, weights)

    return device_at


def _stage(mesh: Mesh, device: int) -> int:
    return mesh.place(device).get(PIPELINE_AXIS, 0)


def _holders(mesh: Mesh, placed: Placed) -> tuple[int, ...]:
    first = mesh.device({**mesh.place(0), PIPELINE_AXIS: placed.stage})
    return mesh.group(first, [axis.name for axis in placed.sharding.axes])


def _labels(value: ir.Value) -> tuple[mf.WrittenSize, ...] | None:
    return None if (shape := written_shape(value)) is None else tuple(shape)


def write_folder(folder: Folder, path: Path) -> None:
    """Write a partition to a new folder. Weights stream from their source, a little at a time."""
    identity = _identity(folder)
    shares = []
    for index, files in enumerate(folder.devices):
        home = mf.device_folder(path, index)
        home.mkdir(parents=True)
        for name, content in files.segments.items():
            # Protobuf merges messages that follow one another.
            stamp = onnx.ModelProto()
            stamp.metadata_props.add(key=mf.STAMP_KEY, value=mf.stamp(identity, index, name))
            (home / name).write_bytes(content + stamp.SerializeToString())
        if files.weights.offsets:
            (home / mf.WEIGHTS).write_text(mf.stamp(identity, index, mf.WEIGHTS), "ascii")
            shares += [(home / mf.WEIGHTS, *entry) for entry in files.weights.offsets.values()]
    with progress.task("Writing weights", sum(t.nbytes for _, _, t in shares)) as advance:
        write_tensors(shares, advance)
    mf.write_manifest(msgspec.structs.replace(folder.manifest, identity=identity), path)


def _identity(folder: Folder) -> str:
    """Tells partitions apart, by their weights too, without reading all of those."""
    digest = hashlib.sha256(msgspec.json.encode(folder.manifest))
    for files in folder.devices:
        for content in files.segments.values():
            digest.update(content)
        for _, tensor in files.weights.offsets.values():
            digest.update(sample(tensor))
    return digest.hexdigest()[:16]
