"""The values that differ from example to example, and the tensors that hold all of each."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from shardwright.graph.builder import Builder
from shardwright.graph.values import Dims, dims, ranked, shape_of
from shardwright.rules.lengths import Length, lengths, multiplied, reshape, vector
from shardwright.sharding.sizes import Size


class Held(NamedTuple):
    """All examples of a value: end to end along its `axis`, or stacked in front if that is None."""

    tensor: ir.Value
    axis: int | None = None


class Examples:
    """Keeps each batched value as it was made, and builds its other forms when they are needed."""

    def __init__(self, op: Builder, size: Size, count: ir.Value) -> None:
        self.op = op
        self.size = size
        """The number of examples."""
        self.count = count
        """The same, as an int64 vector of one element."""
        self._made: ChainMap[ir.Value, Held] = ChainMap()
        self._forms: ChainMap[tuple[ir.Value, int | None], ir.Value] = ChainMap()

    def inside(self) -> Examples:
        """The same for a subgraph, with a builder of its own. What it adds stays in there."""
        inner = Examples(Builder(self.op.opsets, self.op.names), self.size, self.count)
        inner._made, inner._forms = self._made.new_child(), self._forms.new_child()
        return inner

    def __contains__(self, value: object) -> bool:
        return value in self._made

    def __iter__(self) -> Iterator[tuple[ir.Value, Held]]:
        return iter(self._made.items())

    def __getitem__(self, value: ir.Value) -> Held:
        return self._made[value]

    def __setitem__(self, value: ir.Value, held: Held) -> None:
        self._made[value] = held
        self._remember(value, held)

    def sizes(self, value: ir.Value, axis: int | None) -> Dims:
        """The sizes of a tensor that holds all examples of a value."""
        if axis is None:
            return self.size, *ranked(value)
        return tuple(n * self.size if d == axis else n for d, n in enumerate(ranked(value)))

    def _remember(self, value: ir.Value, held: Held) -> None:
        """Inference may know less about a new tensor than follows from what it holds."""
        tensor, axis = held
        self._forms[value, axis], tensor.type = tensor, tensor.type or value.type
        if dims(value) is not None and tensor.producer() is not None:
            tensor.shape = shape_of(self.sizes(value, axis))

    def stacked(self, value: ir.Value | None) -> ir.Value:
        """The examples on a new first dimension. A value that they share is repeated."""
        assert value is not None
        if (value, None) not in self._forms:
            made = self._unmerged(value) if value in self else self._repeated(value)
            self._remember(value, Held(made))
        return self._forms[value, None]

    def merged(self, value: ir.Value, axis: int) -> ir.Value:
        """The examples end to end along one of the value's own axes."""
        if (value, axis) not in self._forms:
            self._remember(value, Held(self._merge(value, axis), axis))
        return self._forms[value, axis]

    def aligned(self, value: ir.Value, rank: int) -> ir.Value:
        """An operand that broadcasts, for a stacked result whose examples have that rank."""
        if value not in self:
            return value
        missing = list(range(1, 1 + rank - len(ranked(value))))
        return (
            self.op.Unsqueeze(self.stacked(value), axes=missing) if missing else self.stacked(value)
        )

    def lengths(self, value: ir.Value) -> list[Length]:
        """The sizes of one example."""
        sizes = ranked(value)
        static: list[Length] = [size for size in sizes if isinstance(size, int)]
        if len(static) == len(sizes):
            return static
        tensor, axis = self[value]
        found = lengths(self.op, tensor)
        if axis is None:
            return found[1:]
        size = sizes[axis]
        found[axis] = size if isinstance(size, int) else self.op.Div(found[axis], self.count)
        return found

    def moved(self, tensor: ir.Value, source: int, target: int) -> ir.Value:
        """A tensor with one dimension in another place."""
        perm = list(range(len(ranked(tensor))))
        perm.insert(target, perm.pop(source))
        return tensor if source == target else self.op.Transpose(tensor, perm=perm)

    def _repeated(self, value: ir.Value) -> ir.Value:
        shape = self.op.Concat(self.count, self.op.Shape(value), axis=0)
        return self.op.Expand(value, shape)

    def _unmerged(self, value: ir.Value) -> ir.Value:
        tensor, axis = self[value]
        assert axis is not None
        if ranked(value)[axis] == 1:
            return self.op.Unsqueeze(self.moved(tensor, axis, 0), axes=[axis + 1])
        sizes = self.lengths(value)
        sizes.insert(axis, self.count)
        return self.moved(reshape(self.op, tensor, sizes), axis, 0)

    def _merge(self, value: ir.Value, axis: int) -> ir.Value:
        op, sizes = self.op, ranked(value)
        if value not in self:
            return op.Tile(
                value, vector(op, [self.count if d == axis else 1 for d in range(len(sizes))])
            )
        if sizes[axis] == 1:
            return self.moved(op.Squeeze(self.stacked(value), axes=[axis + 1]), 0, axis)
        target = self.lengths(value)
        target[axis] = multiplied(op, [self.count, target[axis]])
        return reshape(op, self.moved(self.stacked(value), 0, axis), target)
