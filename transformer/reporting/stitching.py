"""A partition folder as one graph to draw: each stage's segments, with the collectives between."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import msgspec
import onnx_ir as ir

from shardwright import manifest as mf
from shardwright.errors import ShardwrightError
from shardwright.formats.onnx_reader import read_onnx
from shardwright.graph.nodes import bodies, reads
from shardwright.graph.repeats import Repeat, find_repeats
from shardwright.graph.values import SHARDING, STAGE, Dims, dims, shape_of
from shardwright.runtime.feeds import dtype_of
from shardwright.sharding import sizes as sz
from shardwright.sharding.mesh import PIPELINE_AXIS, Mesh
from shardwright.sharding.spec import parse_spec

COLLECTIVES = "shardwright"
"""The domain of the nodes that stand for collectives."""
SPEC = "shardwright.spec"
"""In `meta`: a value's spec, which is known even where its sizes are not."""


def stitch(
    folder: Path, manifest: mf.Manifest, source: Mapping[str, ir.Value]
) -> tuple[ir.Graph, list[Repeat]]:
    """The graph and its layers, with whole shapes where the folder or the `source` tells them."""
    stitcher = _Stitcher(folder, manifest, source)
    graph = stitcher.graph()
    # A folder has shapes only for values at the edges of segments, which would tell layers apart.
    repeats = find_repeats(graph)
    for value in stitcher.values:
        stitcher.describe(value)
    return graph, repeats


class _Stitcher:
    """Follows the first device of each stage. Names that a device made up are its own."""

    def __init__(self, folder: Path, manifest: mf.Manifest, source: Mapping[str, ir.Value]) -> None:
        self.folder, self.manifest, self.source = folder, manifest, source
        self.mesh = Mesh.of(manifest.mesh)
        self.values: list[ir.Value] = []
        self.known: dict[str, ir.Value] = {}
        """What each name means by now."""
        self.nodes: list[ir.Node] = []
        self.joined: set[int] = set()
        self.specs: dict[str, str] = {}
        self.shares: defaultdict[ir.Value, dict[int, Sequence[int]]] = defaultdict(dict)

    def graph(self) -> ir.Graph:
        inputs = [self._value(port.value) for port in self.manifest.inputs]
        within = [axis for axis in self.mesh.sizes if axis != PIPELINE_AXIS]
        for stage, device in enumerate(self.mesh.group(0, [PIPELINE_AXIS])):
            start = len(self.nodes)
            self.known = {n: v for n, v in self.known.items() if v.const_value is None}
            self._follow(self.manifest.devices[device].steps, device)
            for node in self.nodes[start:] if PIPELINE_AXIS in self.mesh.sizes else ():
                node.meta[STAGE] = stage
            for other in self.mesh.group(device, within)[1:]:
                self._measure_shares(other)
        outputs = [self._value(port.value) for port in self.manifest.outputs]
        weights = {value.name: value for value in self.shares if value.producer() is None}
        return ir.Graph(inputs, outputs, nodes=self.nodes, initializers=list(weights.values()))

    def _value(self, name: str) -> ir.Value:
        return self.known[name] if name in self.known else self._define(name)

    def _define(self, name: str) -> ir.Value:
        value = self.known[name] = ir.Value(name=name)
        self.values.append(value)
        return value

    def _add(self, domain: str, op: str, inputs: Iterable[str], outputs: Iterable[str]) -> ir.Node:
        operands = [self._value(name) for name in inputs if name]
        node = ir.Node(domain, op, operands, outputs=[self._define(n) for n in outputs if n])
        self.nodes.append(node)
        return node

    def _follow(self, steps: Sequence[mf.Step], device: int) -> None:
        for step in steps:
            if isinstance(step, mf.Segment):
                self._add_segment(device, step)
            elif isinstance(step, mf.Branch):
                self._follow((*step.then.steps, *step.otherwise.steps), device)
                ends = (*step.then.outputs, *step.otherwise.outputs)
                self._add("", "If", (step.condition, *ends), step.outputs)
            elif isinstance(step, mf.Loop):
                self._add("", "Loop", (step.trips, step.condition, *step.initial), step.body.inputs)
                self._follow(step.body.steps, device)
                self._add("", "End of Loop", step.body.outputs, step.outputs)
            elif step.index not in self.joined:
                self.joined.add(step.index)
                move = self.manifest.collectives[step.index]
                self._add(COLLECTIVES, move.kind, [move.operand], [move.result])

    def _read(self, device: int, step: mf.Segment) -> ir.Model:
        path = mf.device_folder(self.folder, device) / step.file
        if not path.is_file():
            raise ShardwrightError(f"{path} is missing. The page needs every device's folder.")
        model = read_onnx(path)
        try:
            written = model.metadata_props.get(mf.SHARDINGS_KEY, "{}")
            self.specs |= msgspec.json.decode(written, type=dict[str, str])
        except msgspec.DecodeError:
            raise ShardwrightError(f"{path} is damaged. Partition the model again.") from None
        return model

    def _add_segment(self, device: int, step: mf.Segment) -> None:
        graph = self._read(device, step).graph
        for name, weight in graph.initializers.items():
            if (tensor := weight.const_value) is not None:
                value = self._value(name)
                value.const_value, value.dtype, value.shape = tensor, tensor.dtype, weight.shape
                self.shares[value][device] = tensor.shape.numpy()
        for node in graph:
            names = ([value.name or "" for value in side] for side in (reads(node), node.outputs))
            added = self._add(node.domain, node.op_type, next(names), next(names))
            added.name, added.version = node.name, node.version
            added.metadata_props.update(node.metadata_props)
            added.attributes.update({} if bodies(node) else node.attributes)

    def _measure_shares(self, device: int) -> None:
        """Note another device's shares of the split weights, which tell their whole shapes."""
        for step in mf.flattened(self.manifest.devices[device].steps):
            graph = self._read(device, step).graph if isinstance(step, mf.Segment) else None
            for name, weight in graph.initializers.items() if graph is not None else ():
                value, tensor = self.known.get(name), weight.const_value
                if value is not None and tensor is not None and name in self.specs:
                    self.shares[value][device] = tensor.shape.numpy()

    def describe(self, value: ir.Value) -> None:
        name, value.shape = value.name or "", None
        tensor = self.manifest.values.get(name)
        spec = value.meta[SPEC] = tensor.spec if tensor else self.specs.get(name, "")
        known = self.source.get(name)
        if tensor is not None and (dtype := dtype_of(tensor.type)) is not None:
            value.dtype = ir.DataType.from_numpy(dtype)
        elif known is not None and value.type is None:
            value.type = known.type
        options: Iterator[Dims | None] = iter([dims(known)])
        if tensor is not None:
            options = iter([None if tensor.shape is None else tensor.sizes()])
        elif value in self.shares:
            options = self._whole_shapes(self.shares[value])
        for sizes in options:
            if sizes is not None and self._fits(value, spec, sizes):
                value.shape = shape_of(sizes)
                return
        for rank in range(1, spec.count(",") + 2):  # It can still be drawn, though not to scale.
            if spec and self._fits(value, spec, tuple(sz.symbol(f"size{i}") for i in range(rank))):
                return

    def _whole_shapes(self, shares: dict[int, Sequence[int]]) -> Iterator[Dims]:
        """The shapes that a weight could have: its shares, end to end along some mesh axes."""
        first, names = min(shares), list(self.mesh.sizes)
        subsets = [c for n in range(len(names) + 1) for c in itertools.combinations(names, n)]
        groups = [[d for d in self.mesh.group(first, axes) if d in shares] for axes in subsets]
        totals = (
            sorted({sum(shares[device][axis] for device in group) for group in groups})
            for axis in range(len(shares[first]))
        )
        return itertools.product(*totals)

    def _fits(self, value: ir.Value, spec: str, sizes: Dims) -> bool:
        try:
            sharding = parse_spec(spec, sizes, self.mesh) if spec else None
        except ShardwrightError:
            return False
        for device, held in self.shares.get(value, {}).items():
            local = sharding.local_shape(sizes, self.mesh.place(device)) if sharding else sizes
            if tuple(local) != tuple(held):
                return False
        if sharding is not None:
            value.meta[SHARDING] = sharding
        return True
