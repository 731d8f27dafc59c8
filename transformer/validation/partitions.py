"""A partition folder as a subject: its own segments and collectives, run by the runtime."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import onnx_ir as ir

from shardwright import manifest as mf
from shardwright.errors import ShardwrightError
from shardwright.formats.onnx_reader import read_onnx, require_weights
from shardwright.formats.weights import Selection, TensorShare
from shardwright.graph.nodes import reads
from shardwright.graph.values import Dims, stored
from shardwright.runtime.executor import Interceptor
from shardwright.runtime.feeds import bind, dtype_of
from shardwright.runtime.segments import Runner
from shardwright.runtime.session import Session
from shardwright.sharding.mesh import PIPELINE_AXIS, Mesh
from shardwright.sharding.sizes import Bindings
from shardwright.sharding.spec import parse_spec
from shardwright.validation import programs
from shardwright.validation.adapting import Draws
from shardwright.validation.excerpts import name_of, results_of
from shardwright.validation.observing import Observation, Scene, Sight, typed_like
from shardwright.validation.programs import Probe, Program
from shardwright.validation.sessions import Level, RunFailed, Values
from shardwright.validation.subjects import Subject


class PartitionSubject(Subject):
    """A folder that `partition` wrote."""

    is_on_view = True

    def __init__(
        self, folder: Path, label: str, draws: Draws, shape_of: Callable[[str], Dims | None]
    ) -> None:
        """`shape_of` gives the symbolic sizes of the source's values, to which specs refer."""
        self._shape_of = shape_of
        self.folder, self.label, self.manifest = folder, label, mf.read_manifest(folder)
        tensors = self.manifest.values
        self.inputs = {p.name: dtype_of(tensors[p.value].type) for p in self.manifest.inputs}
        self.outputs = list(dict.fromkeys(port.name for port in self.manifest.outputs))
        self._mesh, self._draws = Mesh.of(self.manifest.mesh), draws
        self._large = sum(device.weight_bytes for device in self.manifest.devices) > programs.LARGE
        self._turn = threading.Lock()
        self._open: tuple[Level, Session] | None = None
        for _, path in self.segments():
            if not path.is_file():
                raise ShardwrightError(f"{path} is missing. Copy the device's folder again.")

    def interface(self) -> ir.Model:
        """A model with the same inputs and outputs, and nothing between them."""

        def value(port: mf.Port) -> ir.Value:
            dtype = dtype_of(self.manifest.values[port.value].type)
            kind = None if dtype is None else ir.TensorType(ir.DataType.from_numpy(dtype))
            shape = None if port.labels is None else ir.Shape(port.labels)
            return ir.Value(name=port.name, type=kind, shape=shape)

        ports = ([value(p) for p in side] for side in (self.manifest.inputs, self.manifest.outputs))
        return ir.Model(ir.Graph(*ports, nodes=()), ir_version=10)

    def run(self, feeds: Values, level: Level = Level.PLAIN) -> Values:
        if self._open is None or self._open[0] is not level:
            self.close()
            as_users_do = not (self._large or self._draws or level is Level.PRECISE)
            intercept = None if as_users_do else partial(self._on_demand, level)
            self._open = level, self._session(level, intercept)
        return self._call(self._open[1], feeds)

    def close(self) -> None:
        if self._open:
            self._open[1].close()
        self._open = None

    def _session(self, level: Level, intercept: Interceptor | None) -> Session:
        optimize = level is not Level.PLAIN
        try:
            return Session(self.folder, 1, optimize=optimize, mpi=False, intercept=intercept)
        except ShardwrightError as error:
            raise RunFailed(str(error).rstrip(".")) from None

    def _call(self, session: Session, feeds: Values) -> Values:
        try:
            return dict(zip(self.outputs, session.run(self.outputs, feeds), strict=True))
        except (ShardwrightError, ValueError, IndexError) as error:  # or shares that do not fit
            raise RunFailed(str(error).rstrip(".")) from None

    def segments(self) -> Iterator[tuple[int, Path]]:
        """Each segment's device and file."""
        for device, program in enumerate(self.manifest.devices):
            for step in mf.flattened(program.steps):
                if isinstance(step, mf.Segment):
                    yield device, mf.device_folder(self.folder, device) / step.file

    def _program(self, device: int, path: Path) -> Program:
        model = read_onnx(path)
        require_weights(model)
        # A stage's first device draws for all. Were another's own draw used, that would show.
        copy = sum(at for axis, at in self._mesh.place(device).items() if axis != PIPELINE_AXIS)
        return Program(model, path, partial(self._draws.seed, copy=copy), large=self._large)

    def _on_demand(
        self, level: Level, device: int, step: mf.Segment, path: Path, _: Callable[[], Runner]
    ) -> Runner:
        """A segment that is in memory only while it runs, and while no other does."""

        def run(inputs: Values) -> list[Any]:
            with self._turn:
                program = self._program(device, path)
                results = program.run(inputs, level)
                program.close()
            return [results[name] for name in step.outputs]

        return run

    def names_on_view(self) -> set[str]:
        """The source's values of which some device holds a share."""
        names = {tensor.source for tensor in self.manifest.values.values()}
        for _, path in self.segments():
            names.update(results_of(read_onnx(path).graph))
        return names

    def _selection(
        self, spec: str, sizes: Dims | None, shape: Sequence[int], device: int, bindings: Bindings
    ) -> Selection | None:
        """What a device holds of a value of that shape; None if it is no plain share of it."""
        if not spec:
            return ()
        try:
            sharding = parse_spec(spec, sizes or tuple(shape), self._mesh).bind(bindings)
        except ShardwrightError:
            return None
        pairs, place = list(zip(sharding.dims, shape, strict=False)), self._mesh.place(device)
        if sharding.unreduced or len(sharding.dims) != len(shape):
            return None
        if any(layout and layout.size != size for layout, size in pairs):
            return None
        return [layout.indices(size, place) if layout else None for layout, size in pairs]

    def observe(self, feeds: Values, reference: Values, forced: Collection[str]) -> Observation:
        """Run, with the real collectives, and see each share of each value that is in `reference`.

        Whatever reads a `forced` value gets its share of the reference's instead.
        """
        observation, ports = Observation(), self.manifest.inputs
        shapes = {p.name: feeds[p.name].shape for p in ports if hasattr(feeds.get(p.name), "shape")}
        sizes = bind(shapes, {p.name: self.manifest.values[p.value].shape for p in ports})
        delivered = {step.result for step in self.manifest.collectives}

        def watch(device: int, step: mf.Segment, path: Path, inputs: Values) -> list[Any]:
            program = self._program(device, path)
            specs, shares = _specs(program.model), {}
            for name in (*delivered.intersection(inputs), *results_of(program.graph)):
                tensor = self.manifest.values.get(name)
                source, spec = (
                    (tensor.source, tensor.spec) if tensor else (name, specs.get(name, ""))
                )
                if isinstance(whole := reference.get(source), np.ndarray):
                    symbolic = tensor.sizes() if tensor else spec and self._shape_of(name)
                    selection = self._selection(spec, symbolic or None, whole.shape, device, sizes)
                    if selection is not None:
                        shares[name] = source, _share(whole, selection), selection
            given = {
                name: typed_like(share, inputs.get(name))
                for name, (source, share, _) in shares.items()
                if source in forced
            }
            wanted = [name for name in (*shares, *step.outputs) if name not in inputs]
            results, failure = Probe(program, wanted).salvage(inputs, given)
            known = inputs | results
            reopen = partial(self._program, device, path)
            scene = Scene(reopen, known | given, known.keys(), device)
            observation.sights += [
                Sight(name, source, _uncarried(known[name], share), share, scene, selection)
                for name, (source, share, selection) in shares.items()
                if name in known
            ]
            if failure:
                observation.failure = observation.failure or (*failure, scene)
                raise RunFailed(failure[1])
            return [known[name] for name in step.outputs]

        def intercept(device: int, step: mf.Segment, path: Path, _: object) -> Runner:
            def run(inputs: Values) -> list[Any]:
                with self._turn:
                    return watch(device, step, path, inputs)

            return run

        try:
            with self._session(Level.PLAIN, intercept) as session:
                outputs = self._call(session, feeds)
        except RunFailed:
            outputs = {}
        observation.sights.sort(key=lambda sight: sight.scene.device or 0)
        observation.sights += [
            Sight(name, name, value, reference[name], Scene(None, {}, ()))
            for name, value in outputs.items()
            if name in reference
        ]
        return observation

    def wrong_weight(self, node: ir.Node) -> tuple[int, str] | None:
        """A device whose share of one of a source node's weights is not the source's."""
        weights = {name_of(v): t for v in reads(node) if (t := stored(v)) is not None}
        for device, path in self.segments() if weights else ():
            model = read_onnx(path)
            for name in sorted(weights.keys() & model.graph.initializers.keys()):
                whole, held = weights[name], model.graph.initializers[name].const_value
                shape = tuple(whole.shape.numpy())
                selection = self._selection(_specs(model).get(name, ""), None, shape, device, {})
                if held is None or selection is None or held.dtype != whole.dtype:
                    continue
                share = TensorShare(whole, selection) if selection else whole
                if held.shape == share.shape and held.tobytes() != share.tobytes():
                    return device, name
        return None


def _share(whole: np.ndarray[Any, Any], selection: Selection) -> np.ndarray[Any, Any]:
    for axis, positions in enumerate(selection):
        whole = whole if positions is None else whole.take(positions, axis)
    return whole


def _uncarried(value: Any, like: np.ndarray[Any, Any]) -> Any:
    """Types that NumPy lacks pass between segments as float32."""
    return typed_like(value, like) if like.dtype.isbuiltin == 2 else value


def _specs(segment: ir.Model) -> dict[str, str]:
    return msgspec.json.decode(
        segment.metadata_props.get(mf.SHARDINGS_KEY, "{}"), type=dict[str, str]
    )
