"""What a local form works with: one node, on one device."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from shardwright.graph.builder import Builder
from shardwright.graph.nodes import NotConstant
from shardwright.graph.values import Dims, ranked
from shardwright.ops.factors import FactorRule, Label, Layouts
from shardwright.ops.viewpoint import Viewpoint
from shardwright.sharding import sizes as sz
from shardwright.sharding.coverage import Window, axes_of, windows
from shardwright.sharding.layout import WHOLE, Layout
from shardwright.sharding.mesh import Axis, Place, places
from shardwright.sharding.sizes import Size
from shardwright.sharding.tensor import Combiner, Sharding


def identity(combiner: Combiner, dtype: ir.DataType) -> Any:
    """The element that a combiner ignores."""
    if combiner in ("sum", "product"):
        return int(combiner == "product")
    if dtype == ir.DataType.BOOL:
        return combiner == "min"
    if dtype.is_floating_point():
        return np.inf if combiner == "min" else -np.inf
    return dtype.max if combiner == "min" else dtype.min


def _leads(layouts: Collection[Layout], own: Place) -> bool:
    for place in places(sorted(axes_of(layouts))):
        if all(layout.length(1, place) != 0 for layout in layouts):
            return all(own[name] == at for name, at in place.items())
    return False


class Device(ABC):
    """One device's graph, under construction."""

    op: Builder
    place: Viewpoint

    @abstractmethod
    def size(self, size: Size) -> ir.Value:
        """A size as an int64 scalar. The executor supplies those that are symbolic."""

    @abstractmethod
    def sizes(self, sizes: Sequence[Size]) -> ir.Value:
        """Sizes as an int64 vector."""

    @abstractmethod
    def copy(
        self, node: ir.Node, inputs: Sequence[ir.Value | None], **attributes: Any
    ) -> Sequence[ir.Value]:
        """A node of the source on these inputs. An attribute given as None is left out."""

    @abstractmethod
    def all_reduce(self, value: ir.Value, axes: Collection[Axis], combiner: Combiner) -> ir.Value:
        """Combine a value of one shape over the devices along these axes."""

    @abstractmethod
    def all_gather(self, value: ir.Value, axes: Collection[Axis]) -> ir.Value:
        """Stack a value of one shape on a new first dimension, in the order of `places(sorted)`."""

    def offset(self, layout: Layout) -> ir.Value:
        """Where this device's range of a contiguous layout starts, as an int64 scalar."""
        return self.size(layout.offset(self.place))

    def full(self, shape: ir.Value, fill: Any, dtype: ir.DataType) -> ir.Value:
        """A tensor of that shape, filled with one element of any type."""
        if dtype == ir.DataType.STRING:
            return self.op.Expand(ir.StringTensor([b""], shape=ir.Shape([])), shape)
        if dtype.numpy().kind in "fiub":
            return self.op.ConstantOfShape(shape, value=np.array([fill], dtype.numpy()))
        return self.op.Cast(self.full(shape, fill, ir.DataType.FLOAT), to=dtype)

    def positions(self, parts: Sequence[Sequence[Window]]) -> ir.Value:
        """The int64 positions that windows select."""
        pieces = []
        offset: Size = 0
        for part in parts:
            held = self.sizes([offset])
            stride: Size = 1
            for length, start, stop in reversed(part):
                steps = self.op.Range(self.size(start), self.size(stop), self.size(1))
                column = self.op.Unsqueeze(self.op.Mul(steps, self.size(stride)), axes=[1])
                stride *= length
                held = self.op.Reshape(self.op.Add(column, held), [-1])
            pieces.append(held)
            offset += stride
        return pieces[0] if len(pieces) == 1 else self.op.Concat(*pieces, axis=0)

    def take(
        self, value: ir.Value, axis: int, inner: Layout, outer: Layout, size: Size
    ) -> ir.Value:
        """This device's share of `inner`, from a value that holds its share of `outer`."""
        if inner == outer:
            return value
        parts = windows(inner, outer, size, self.place)
        (_, start, stop), *minor = parts[0]
        if inner.length(size, self.place) == 0:
            return self.op.Slice(value, [0], [0], [axis])
        if len(parts) > 1 or any((low, high) != (0, length) for length, low, high in minor):
            return self._gather(value, self.positions(parts), axis)
        stride = sz.product(length for length, _, _ in minor)
        return self.op.Slice(
            value, self.sizes([start * stride]), self.sizes([stop * stride]), [axis]
        )

    def _gather(self, value: ir.Value, positions: ir.Value, axis: int) -> ir.Value:
        order = list(range(len(ranked(value))))
        if value.dtype != ir.DataType.STRING or axis == order[-1]:
            return self.op.Gather(value, positions, axis=axis)
        # onnxruntime's Gather copies only the first string of each slice.
        order[axis], order[-1] = order[-1], order[axis]
        gathered = self.op.Gather(self.op.Transpose(value, perm=order), positions, axis=-1)
        return self.op.Transpose(gathered, perm=order)


@dataclass
class Local:
    """A node of the source model, with at least one factor split, as one device sees it."""

    device: Device
    node: ir.Node
    rule: FactorRule
    layouts: Layouts
    inputs: list[ir.Value | None]
    """This device's shares of the operands."""
    operands: Sequence[Sharding]
    results: Sequence[Sharding]

    @property
    def op(self) -> Builder:
        """Builds the device's nodes."""
        return self.device.op

    def input(self, index: int) -> ir.Value:
        """An operand that is not optional."""
        if (value := self.inputs[index]) is None:
            raise NotConstant(index)
        return value

    def copy(
        self, inputs: Sequence[ir.Value | None] | None = None, **attributes: Any
    ) -> Sequence[ir.Value]:
        """The op itself, on the local operands or on others, with some attributes changed."""
        return self.device.copy(self.node, self.inputs if inputs is None else inputs, **attributes)

    def layout(self, label: Label) -> Layout:
        """A factor's layout, which is false if it is whole."""
        return self.layouts.get(label, WHOLE)

    def axes(self, labels: Collection[Label]) -> frozenset[Axis]:
        """The mesh axes that these factors are split over."""
        return axes_of(map(self.layout, labels))

    def length(self, label: Label) -> Size:
        """How much of a factor this device has."""
        return self.device.place.ask(Layout.length, self.layout(label), self.rule.size(label))

    def offset(self, label: Label) -> Size:
        """Where this device's range of a contiguous factor starts."""
        return self.layout(label).offset(self.device.place)

    def indices(self, label: Label) -> ir.Value:
        """The positions in a factor that this device has, as an int64 vector."""
        parts = windows(self.layout(label), WHOLE, self.rule.size(label), self.device.place)
        return self.device.positions(parts)

    def coordinates(self, along: int) -> ir.Value:
        """`indices` of factor `along`, shaped to broadcast along that dimension of operand 0."""
        after = len(self.operands[0].dims) - along - 1
        return self.op.Reshape(self.indices(along), [-1, *[1] * after])

    def shape(self, index: int = 0) -> Dims:
        """The sizes of this device's share of a result."""
        sizes = ranked(self.node.outputs[index])
        return self.device.place.ask(Sharding.local_shape, self.results[index], sizes)

    def target(self, shape: ir.Value) -> ir.Value:
        """In place of an operand that gives the result's last dimensions: the local ones."""
        sizes = self.shape()
        if all(map(sz.is_known, sizes)):
            return self.device.sizes(sizes)
        (count,) = ranked(self.node.inputs[self.inputs.index(shape)])
        sizes = sizes[len(sizes) - sz.evaluate(count, {}) :]
        return self.amended(shape, {i: size for i, size in enumerate(sizes) if sz.is_known(size)})

    def amended(self, vector: ir.Value, changes: Mapping[int, Size]) -> ir.Value:
        """An int64 vector, such as a shape, with some of its elements replaced."""
        if not changes:
            return vector
        return self.op.ScatterElements(
            vector, list(changes), self.device.sizes([*changes.values()])
        )

    @property
    def leads(self) -> bool:
        """Whether this is the one device, of those that hold partial sums, that adds a bias."""
        return self.device.place.ask(_leads, frozenset(map(self.layout, self.rule.reduced)))

    def counted_once(
        self, partial: ir.Value, labels: Collection[Label], combiner: Combiner
    ) -> ir.Value:
        """A partial result over these factors, or the identity where this device owns no rows."""
        factors = [factor for label in labels for factor in self.layout(label).factors]
        owned = sz.product(factor.owned(self.device.place) for factor in factors)
        if owned == 1:
            return partial
        assert partial.dtype is not None
        op, sizes = self.op, self.device.sizes
        nothing = self.device.full(
            op.Shape(partial), identity(combiner, partial.dtype), partial.dtype
        )
        both = op.Concat(op.Unsqueeze(nothing, axes=[0]), op.Unsqueeze(partial, axes=[0]), axis=0)
        return op.Squeeze(op.Slice(both, sizes([owned]), sizes([owned + 1]), [0]), axes=[0])

    def combine(self, partial: ir.Value, labels: Collection[Label], combiner: Combiner) -> ir.Value:
        """A statistic over all of these `exchanged` factors, from this device's part of it."""
        if not (axes := self.axes(labels)):
            return partial
        return self.device.all_reduce(self.counted_once(partial, labels, combiner), axes, combiner)


LocalForm = Callable[[Local], ir.Value | Sequence[ir.Value | None]]
