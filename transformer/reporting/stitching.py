"""A partition folder as one graph to draw: each stage's segments, with the collectives between."""

from __future__ import annotations

import itertools
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import onnx_ir as ir

from shardwright import manifest as mf
from shardwright.errors import ShardwrightError
from shardwright.formats.onnx_reader import read_onnx
from shardwright.graph.nodes import bodies, reads
from shardwright.graph.values import SHARDING, STAGE, Dims, dims, shape_of
from shardwright.runtime.feeds import dtype_of
from shardwright.sharding import sizes as sz
from shardwright.sharding.mesh import PIPELINE_AXIS, Mesh
from shardwright.sharding.spec import parse_spec

COLLECTIVES = "shardwright"
"""The domain of the nodes that stand for collectives."""
SPEC = "shardwright.spec"
"""In `meta`: a value's spec, which is known even where its sizes are not."""


def stitch(folder: Path, manifest: mf.Manifest, source: Mapping[str, ir.Value]) -> ir.Graph:
    """The graph, with whole shapes where the folder or the `source` model's values tell them."""
    return _Stitcher(folder, manifest, source).graph()


class _Stitcher:
    def __init__(self, folder: Path, manifest: mf.Manifest, source: Mapping[str, ir.Value]) -> None:
        self.folder, self.manifest, self.source = folder, manifest, source
        self.mesh = Mesh.of(manifest.mesh)
        self.values: dict[str, ir.Value] = {}
        self.nodes: list[ir.Node] = []
        self.specs: dict[str, str] = {}
        self.shares: defaultdict[str, dict[int, Sequence[int]]] = defaultdict(dict)

    def graph(self) -> ir.Graph:
        for device, program in enumerate(self.manifest.devices):
            for step in mf.flattened(program.steps):
                if isinstance(step, mf.Segment):
                    self._add_segment(device, step)
                elif isinstance(step, mf.Exchange):
                    move = self.manifest.collectives[step.index]
                    self._add(COLLECTIVES, move.kind, [move.operand], [move.result], device)
                elif isinstance(step, mf.Branch | mf.Loop):
                    read = [step.condition, *(step.initial if isinstance(step, mf.Loop) else ())]
                    self._add("", type(step).__name__, read, step.outputs, device)
        ports = (self.manifest.inputs, self.manifest.outputs)
        inputs, outputs = ([self._value(port.value) for port in side] for side in ports)
        for name, value in self.values.items():
            self._describe(name, value)
        weights = [
            v for v in self.values.values() if v.const_value is not None and not v.producer()
        ]
        graph = ir.Graph(inputs, outputs, nodes=self.nodes, initializers=weights)
        graph.sort()
        return graph

    def _value(self, name: str) -> ir.Value:
        if name not in self.values:
            self.values[name] = ir.Value(name=name)
        return self.values[name]

    def _add(
        self, domain: str, op: str, inputs: Sequence[str], outputs: Sequence[str], device: int
    ) -> ir.Node | None:
        """Add a node, unless an earlier device had it."""
        results = [self._value(name) for name in outputs if name]
        if not results or any(value.producer() for value in results):
            return None
        node = ir.Node(domain, op, map(self._value, inputs), outputs=results)
        if PIPELINE_AXIS in self.mesh.sizes:
            node.meta[STAGE] = self.mesh.place(device)[PIPELINE_AXIS]
        self.nodes.append(node)
        return node

    def _add_segment(self, device: int, step: mf.Segment) -> None:
        path = mf.device_folder(self.folder, device) / step.file
        if not path.is_file():
            raise ShardwrightError(f"{path} is missing. The page needs every device's folder.")
        model = read_onnx(path)
        self.specs |= json.loads(model.metadata_props.get(mf.SHARDINGS_KEY, "{}"))
        for name, weight in model.graph.initializers.items():
            if (tensor := weight.const_value) is not None:
                self._value(name).const_value = tensor
                self._value(name).dtype = tensor.dtype
                self.shares[name][device] = tensor.shape.numpy()
        for node in model.graph:
            names = (
                [value.name or "" for value in reads(node)],
                [v.name or "" for v in node.outputs],
            )
            if (added := self._add(node.domain, node.op_type, *names, device)) is not None:
                added.name, added.version = node.name, node.version
                added.metadata_props.update(node.metadata_props)
                added.attributes.update({} if bodies(node) else node.attributes)

    def _describe(self, name: str, value: ir.Value) -> None:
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
        elif name in self.shares:
            options = self._whole_shapes(self.shares[name])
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
        for device, held in self.shares.get(value.name or "", {}).items():
            local = sharding.local_shape(sizes, self.mesh.place(device)) if sharding else sizes
            if tuple(local) != tuple(held):
                return False
        if sharding is not None:
            value.meta[SHARDING] = sharding
        return True
