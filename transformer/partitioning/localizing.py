"""One device's view of the program: local nodes, with its collectives between them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from functools import partial
from typing import Any

import msgspec
import numpy as np
import onnx_ir as ir

from shardwright.formats.weights import TensorShare
from shardwright.graph.builder import Builder
from shardwright.graph.nodes import bodies
from shardwright.graph.values import SMALL, MissingTensor, contents, dims, ranked, shape_of, stored
from shardwright.manifest import Collective
from shardwright.ops.local import Device, Local, identity
from shardwright.ops.registry import local_form_of
from shardwright.ops.viewpoint import Viewpoint
from shardwright.partitioning.control import localize_control
from shardwright.partitioning.describing import Tables, tensor
from shardwright.partitioning.items import Block, Item, Joins, LocalProgram
from shardwright.partitioning.steps import Compute, Move, Placed, Program, Slice, Step
from shardwright.sharding.layout import Layout, even
from shardwright.sharding.mesh import PIPELINE_AXIS, Axis, Place, places
from shardwright.sharding.reshard import CollectiveKind
from shardwright.sharding.sizes import Size
from shardwright.sharding.tensor import Combiner, Sharding


def localize(program: Program, place: Viewpoint, tables: Tables) -> LocalProgram:
    """The program of one device, and of all that its `place` then agrees with.

    The values and collectives that it meets are entered in `tables`.
    """
    return _Localizer(program, place, tables).build()


class _Localizer(Device):
    def __init__(self, program: Program, place: Viewpoint, tables: Tables) -> None:
        self.program, self.place, self.tables = program, place, tables
        self.stage = self.place.get(PIPELINE_AXIS, 0)
        self.op = Builder(program.model.opset_imports, program.names.copy())
        self.local = LocalProgram()
        self.current, self.in_loop = self.local.main, False
        self.values: dict[Placed, ir.Value] = {}
        self.sized: dict[Size | tuple[Size, ...], ir.Value] = {}
        self.shapes: dict[tuple[Sharding, tuple[Size, ...]], ir.Shape] = {}
        self.step: Compute | None = None
        self.exchanges = 0

    def build(self) -> LocalProgram:
        self.follow(self.program.steps)
        outputs = [placed for placed in self.program.outputs if placed.stage == self.stage]
        self.current.outputs = [self._named(placed) for placed in outputs]
        self._flush()
        assert self.op.opset == self.program.model.opset_imports.get("", 1)
        return self.local

    def follow(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if isinstance(step, Move):
                self._move(step)
            elif (step.result if isinstance(step, Slice) else step).stage != self.stage:
                continue
            elif isinstance(step, Compute):
                self._compute(step)
            elif isinstance(step, Slice):
                self._slice(step)
            else:
                localize_control(self, step)

    def block(self, inputs: Sequence[ir.Value], build: Callable[[], Sequence[ir.Value]]) -> Block:
        self._flush()
        outer, inner = (self.current, self.in_loop), Block(inputs=list(inputs))
        self.current, self.in_loop = inner, self.in_loop or bool(inputs)
        inner.outputs = [self.op.Identity(value) for value in build()]
        self._flush()
        self.current, self.in_loop = outer
        return inner

    def append(self, item: Item) -> None:
        self._flush()
        self.current.items.append(item)

    def _flush(self) -> None:
        self.current.items += self.op.nodes
        self.op.nodes.clear()

    def _enter(self, key: Hashable, collective: Collective) -> None:
        self.tables.add(key, msgspec.structs.replace(collective, in_loop=self.in_loop))

    def size(self, size: Size) -> ir.Value:
        return self._sized(size)

    def sizes(self, sizes: Sequence[Size]) -> ir.Value:
        return self._sized(tuple(sizes))

    def offset(self, layout: Layout) -> ir.Value:
        if not all(factor.static for factor in layout.factors):
            return super().offset(layout)
        value = ir.val(self.op.names.fresh("offset"), ir.DataType.INT64, [])
        return self._own(value, lambda place: ir.Tensor(np.array(layout.offset(place), np.int64)))

    def _own(self, value: ir.Value, tensor: Callable[[Place], ir.TensorProtocol]) -> ir.Value:
        """A stored value whose elements nothing here can read, and so come to depend on."""
        self.local.own[value] = tensor
        value.const_value = MissingTensor(value, "each device has its own elements")
        return value

    def _sized(self, key: Size | tuple[Size, ...]) -> ir.Value:
        if key not in self.sized:
            listed = key if isinstance(key, tuple) else (key,)
            shape = [len(key)] if isinstance(key, tuple) else []
            value = ir.val(self.op.names.fresh("sizes"), ir.DataType.INT64, shape)
            if all(isinstance(size, int) for size in listed):
                value.const_value = ir.Tensor(np.array(key, np.int64))
            else:
                self.local.sizes[value] = key
            self.sized[key] = value
        return self.sized[key]

    def declare(self, value: ir.Value, placed: Placed) -> ir.Value:
        """Make a local value this device's share of a placed one."""
        value.name, value.type, value.shape = placed.name, placed.value.type, placed.value.shape
        if not placed.sharding.is_whole:
            self.local.shardings[placed.name] = placed.sharding
        if (sizes := dims(placed.value)) is not None:
            if (key := (placed.sharding, sizes)) not in self.shapes:
                self.shapes[key] = shape_of(self.place.ask(Sharding.local_shape, *key))
            value.shape = self.shapes[key]
        self.values[placed] = value
        return value

    def value(self, placed: Placed) -> ir.Value:
        if placed in self.values:
            return self.values[placed]
        if placed.value.is_graph_input():
            return self.declare(ir.Value(), placed)
        if stored(placed.value) is not None:
            return self._share(placed)
        known = contents(placed.value)
        assert known is not None
        value = self.size(known.item()) if known.ndim == 0 else self.sizes(list(known.flat))
        if known.ndim > 1:
            value = self.op.Reshape(value, list(known.shape))
        if placed.value.dtype != ir.DataType.INT64:
            value = self.op.Cast(value, to=placed.value.dtype)
        return value

    def _share(self, placed: Placed) -> ir.Value:
        value, whole = self.declare(ir.Value(), placed), stored(placed.value)
        assert whole is not None
        if any(placed.sharding.dims):
            return self._own(value, partial(_share_of, whole, placed.sharding))
        value.const_value = whole
        return value

    def _named(self, placed: Placed) -> ir.Value:
        """The value under the name by which the manifest knows it."""
        value = self.value(placed)
        return value if value.name == placed.name else self.declare(self.op.Identity(value), placed)

    def _slice(self, step: Slice) -> None:
        source = step.operand.value
        tensor = stored(source)
        # onnxruntime can neither slice types below a byte, nor prepack what it has sliced.
        if tensor is not None and (
            len(source.uses()) == 1 or tensor.size <= SMALL or tensor.dtype.bitwidth <= 8
        ):
            self._share(step.result)
            return
        value = first = self.value(step.operand)
        pairs = zip(step.result.sharding.dims, step.operand.sharding.dims, strict=True)
        for axis, ((inner, outer), size) in enumerate(zip(pairs, ranked(source), strict=True)):
            value = self.take(value, axis, inner, outer, size)
        self.declare(self.op.Identity(value) if value is first else value, step.result)

    def _move(self, step: Move) -> None:
        sends, receives = step.operand.stage == self.stage, step.result.stage == self.stage
        if step not in self.tables.index:
            stages = None
            if step.kind == "send":
                across = step.operand.stage != step.result.stage
                stages = (step.operand.stage, step.result.stage) if across else (0, None)
            names = self.tables.describe(step.operand), self.tables.describe(step.result)
            self._enter(step, Collective(step.kind, self._names(step.axes), *names, stages))
        if sends or receives:
            operand = self._named(step.operand) if sends else None
            self.append(Joins(self.tables.index[step], operand))
        if receives:
            self.declare(ir.Value(), step.result)

    def _names(self, axes: Collection[Axis]) -> tuple[str, ...]:
        return tuple(axis.name for axis in self.program.mesh.axes if axis in axes)

    def all_reduce(self, value: ir.Value, axes: Collection[Axis], combiner: Combiner) -> ir.Value:
        whole = Sharding.whole(len(ranked(value))).dims
        before = Sharding(whole, frozenset(), frozenset(axes), combiner)
        return self._exchange("all_reduce", value, axes, before, ranked(value))

    def all_gather(self, value: ir.Value, axes: Collection[Axis]) -> ir.Value:
        count, sizes = len(places(axes)), ranked(value)
        before = Sharding((even(count, *sorted(axes)), *Sharding.whole(len(sizes)).dims))
        stacked = self.op.Unsqueeze(value, axes=[0])
        return self._exchange("all_gather", stacked, axes, before, (count, *sizes))

    def _exchange(
        self,
        kind: CollectiveKind,
        value: ir.Value,
        axes: Collection[Axis],
        before: Sharding,
        sizes: Sequence[Size],
    ) -> ir.Value:
        """A collective of a local form. The manifest gives the first device's sizes for it."""
        assert self.step is not None
        self.exchanges += 1
        if (key := (self.step, self.exchanges)) not in self.tables.index:
            source = self.step.results[0].name
            names = [self.program.names.fresh(f"{source}.{x}") for x in ("statistic", kind)]
            for name, sharding in zip(names, (before, Sharding.whole(len(sizes))), strict=True):
                self.tables.values[name] = tensor(name, value.type, sizes, sharding)
            self._enter(key, Collective(kind, self._names(axes), names[0], names[1]))
        collective = self.tables.collectives[self.tables.index[key]]
        operand = self.op.Identity(value)
        operand.name = collective.operand
        self.append(Joins(self.tables.index[key], operand))
        return ir.Value(name=collective.result, type=value.type, shape=shape_of(sizes))

    def copy(
        self, node: ir.Node, inputs: Sequence[ir.Value | None], **attributes: Any
    ) -> Sequence[ir.Value]:
        kept = [a for name, a in node.attributes.items() if name not in attributes]
        kept += ir.convenience.convert_attributes(attributes)
        # The commonest local form by far is Reshape's, whose result is declared straight after.
        infer = node.op_type != "Reshape"
        made = self.op.add(node.domain, node.op_type, inputs, kept, len(node.outputs), infer=infer)
        for new, old in zip(made.outputs, node.outputs, strict=True):
            new.type = new.type or old.type
            if not old.name:
                new.name = ""
        return made.outputs

    def _compute(self, step: Compute) -> None:
        node, choice = step.node, step.choice
        inputs = [None if placed is None else self.value(placed) for placed in step.operands]
        for index in choice.once:
            axes = frozenset(axis for operand in choice.operands for axis in operand.unreduced)
            if (value := inputs[index]) is not None and not self.place.ask(_is_first, axes):
                inputs[index] = self.full(self.op.Shape(value), 0, value.dtype or ir.DataType.FLOAT)
        form = local_form_of(node) if choice.layouts else None
        local = Local(
            self, node, choice.rule, choice.layouts, inputs, choice.operands, choice.results
        )
        first = len(self.op.nodes)
        self.step, self.exchanges = step, 0
        made: Sequence[ir.Value | None]
        if (choice.layouts and _is_idle(local)) or _expands_to_nothing(node):
            made = [self._made_up(local, i) if p.name else None for i, p in enumerate(step.results)]
        elif form is None and not choice.rule.reduced & choice.layouts.keys():
            self._as_it_is(step, inputs)
            return
        else:
            result = form(local) if form else local.copy()
            made = [result] if isinstance(result, ir.Value) else result
            rule = choice.rule
            made = [v and local.counted_once(v, rule.reduced, rule.combiner) for v in made]
        fresh = {v for n in self.op.nodes[0 if self.exchanges else first :] for v in n.outputs}
        for value, placed in zip(made, step.results, strict=False):
            if value is not None and placed.name:
                self.declare(value if value in fresh else self.op.Identity(value), placed)
                fresh.discard(value)
        self.op.nodes[-1].name = node.name

    def _as_it_is(self, step: Compute, inputs: Sequence[ir.Value | None]) -> None:
        node = step.node
        attributes = list(node.attributes.values())
        if bodies(node):
            attributes = [self._with_local_captures(attribute, step) for attribute in attributes]
        outputs = [self.declare(ir.Value(), placed) for placed in step.results]
        self.op.nodes.append(
            ir.Node(node.domain, node.op_type, inputs, attributes, outputs=outputs, name=node.name)
        )

    def _with_local_captures(self, attribute: ir.Attr, step: Compute) -> ir.Attr:
        if attribute.type != ir.AttributeType.GRAPH:
            return attribute
        body = attribute.as_graph().clone(allow_outer_scope_values=True)
        for inner in body.all_nodes():
            for index, value in enumerate(inner.inputs):
                if value is not None and value in step.captures:
                    inner.replace_input_with(index, self.value(step.captures[value]))
        return ir.AttrGraph(attribute.name, body)

    def _made_up(self, local: Local, index: int) -> ir.Value:
        dtype = local.node.outputs[index].dtype
        assert dtype is not None
        fill = identity(local.results[index].combiner, dtype)
        return self.full(self.sizes(local.shape(index)), fill, dtype)


def _share_of(whole: ir.TensorProtocol, sharding: Sharding, place: Place) -> TensorShare:
    pairs = zip(sharding.dims, whole.shape.numpy(), strict=True)
    return TensorShare(whole, [layout.indices(n, place) if layout else None for layout, n in pairs])


def _is_first(axes: Collection[Axis], place: Place) -> bool:
    return not any(place[axis.name] for axis in axes)


def _is_idle(local: Local) -> bool:
    """Whether a device has nothing of a node to compute. onnxruntime refuses many such nodes."""
    empty = {label for label in local.layouts if local.length(label) == 0}
    if not empty or local.node.op_type in ("Shape", "Size"):
        return False
    named = [index for index, value in enumerate(local.node.outputs) if value.name]
    return bool(empty & local.rule.reduced) or all(0 in local.shape(index) for index in named)


def _expands_to_nothing(node: ir.Node) -> bool:
    """onnxruntime's optimizer drops an Expand from size 1 to size 0, as if it changed nothing."""
    sizes = dims(node.outputs[0]) if node.op_type == "Expand" else None
    return sizes is not None and 0 in sizes and all(isinstance(size, int) for size in sizes)
