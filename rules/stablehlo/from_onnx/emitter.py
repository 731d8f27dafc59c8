"""Building StableHLO ops of static shapes, with NumPy's broadcasting."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, cast

import numpy as np
import onnx_ir as ir

from shardwright.formats.stablehlo import dialects
from shardwright.graph.builder import Builder
from shardwright.graph.values import ranked

Shape = tuple[int, ...]
Type = tuple[ir.DataType, Shape]
Operand = ir.Value | float
BOOL, INT64, FLOAT = ir.DataType.BOOL, ir.DataType.INT64, ir.DataType.FLOAT


def shape(x: ir.Value) -> Shape:
    """The sizes of a value that is known to be static."""
    return cast(Shape, ranked(x))


def rank(x: ir.Value) -> int:
    """The number of a value's dimensions."""
    return len(shape(x))


def dtype(x: ir.Value) -> ir.DataType:
    """The element type of a value that is known to have one."""
    assert x.dtype is not None
    return x.dtype


def type_of(x: ir.Value) -> Type:
    """A static value's element type and sizes."""
    return dtype(x), shape(x)


def resized(sizes: Sequence[int], axis: int, size: int) -> Shape:
    """The sizes, with another along one axis."""
    return (*sizes[:axis], size, *sizes[axis + 1 :])


def record(kind: str, **fields: int | Iterable[int]) -> str:
    """The text of dimension numbers, such as `#stablehlo.dot<...>`."""
    texts = (f"{k} = {v if isinstance(v, int) else list(v)}" for k, v in fields.items())
    return f"#stablehlo.{kind}<{', '.join(texts)}>"


def _neutral(combiner: str, kind: ir.DataType) -> Any:
    if combiner in ("add", "multiply"):
        return int(combiner == "multiply")
    if kind == BOOL:
        return combiner == "minimum"
    low, high = (-np.inf, np.inf) if kind.is_floating_point() else (kind.min, kind.max)
    return high if combiner == "minimum" else low


class Hlo:
    """Adds ops to a rule's builder. `h.add(x, 1)`, and any other such name, is elementwise."""

    def __init__(self, op: Builder) -> None:
        self.op = op

    def __getattr__(self, name: str) -> Callable[..., ir.Value]:
        return partial(self.each, name.removesuffix("_"))

    def emit(
        self,
        name: str,
        operands: Sequence[ir.Value],
        sizes: Sequence[int],
        kind: ir.DataType | None = None,
        **attributes: Any,
    ) -> ir.Value:
        """An op with one result, by default of its first operand's element type."""
        full_name = name if "." in name else f"stablehlo.{name}"
        result = (kind or dtype(operands[0]), sizes)
        return dialects.build(self.op, full_name, operands, [result], attributes)[0]

    def constant(self, value: Any, kind: ir.DataType) -> ir.Value:
        """A number or an array."""
        return self.op.constant(value, dtype=kind)

    def full(self, value: float, kind: ir.DataType, sizes: Sequence[int]) -> ir.Value:
        """One number, repeated."""
        return self.broadcast(self.constant(value, kind), sizes)

    def iota(self, sizes: Sequence[int], axis: int, kind: ir.DataType = INT64) -> ir.Value:
        """Each element's position along an axis."""
        return self.emit("iota", [], sizes, kind, iota_dimension=axis)

    def each(self, name: str, *operands: Operand) -> ir.Value:
        """An elementwise op."""
        aligned = self._aligned(operands)
        return self.emit(name, aligned, shape(aligned[0]))

    def compare(self, x: Operand, direction: str, y: Operand) -> ir.Value:
        """An elementwise comparison: EQ, NE, LT, LE, GT or GE."""
        aligned = self._aligned([x, y])
        text = f"#stablehlo<comparison_direction {direction}>"
        return self.emit("compare", aligned, shape(aligned[0]), BOOL, comparison_direction=text)

    def select(self, condition: ir.Value, x: Operand, y: Operand) -> ir.Value:
        """`x` where the condition holds, and else `y`."""
        *choices, condition = self._aligned([x, y, condition])
        return self.emit("select", [condition, *choices], shape(condition), dtype(choices[0]))

    def _aligned(self, operands: Sequence[Operand]) -> list[ir.Value]:
        values = [x for x in operands if isinstance(x, ir.Value)]
        sizes, kind = np.broadcast_shapes(*map(shape, values)), dtype(values[0])
        return [
            self.broadcast(x, sizes) if isinstance(x, ir.Value) else self.full(x, kind, sizes)
            for x in operands
        ]

    def convert(self, x: ir.Value, kind: ir.DataType) -> ir.Value:
        """The same numbers in another type."""
        if x.dtype == kind:
            return x
        return (
            self.compare(x, "NE", 0) if kind == BOOL else self.emit("convert", [x], shape(x), kind)
        )

    def broadcast(
        self, x: ir.Value, sizes: Sequence[int], axes: Iterable[int] | None = None
    ) -> ir.Value:
        """`x` repeated to these sizes. Its dimensions go to `axes`, in order, or to the last."""
        if shape(x) == tuple(sizes):
            return x
        axes = range(len(sizes) - rank(x), len(sizes)) if axes is None else axes
        return self.emit("broadcast_in_dim", [x], sizes, broadcast_dimensions=axes)

    def reshape(self, x: ir.Value, sizes: Sequence[int]) -> ir.Value:
        """The same elements in another shape."""
        return x if shape(x) == tuple(sizes) else self.emit("reshape", [x], sizes)

    def transpose(self, x: ir.Value, order: Sequence[int]) -> ir.Value:
        """The dimensions in another order."""
        if list(order) == sorted(order):
            return x
        return self.emit("transpose", [x], [shape(x)[d] for d in order], permutation=order)

    def reverse(self, x: ir.Value, axes: Sequence[int]) -> ir.Value:
        """The elements in the opposite order along these axes."""
        return self.emit("reverse", [x], shape(x), dimensions=axes) if axes else x

    def slice(self, x: ir.Value, parts: dict[int, range]) -> ir.Value:
        """The positions in an ascending range along each of some axes."""
        whole = [range(size) for size in shape(x)]
        ranges = [parts.get(axis, everything) or range(0) for axis, everything in enumerate(whole)]
        if ranges == whole:
            return x
        return self.emit(
            "slice",
            [x],
            [len(part) for part in ranges],
            start_indices=[part.start for part in ranges],
            limit_indices=[part[-1] + 1 if part else 0 for part in ranges],
            strides=[part.step if len(part) > 1 else 1 for part in ranges],
        )

    def concatenate(self, parts: Sequence[ir.Value], axis: int) -> ir.Value:
        """The parts, joined along an axis."""
        sizes = resized(shape(parts[0]), axis, sum(shape(part)[axis] for part in parts))
        return self.emit("concatenate", parts, sizes, dimension=axis)

    def take(self, x: ir.Value, axis: int, positions: Any) -> ir.Value:
        """The elements at a constant list of positions along an axis."""
        numbers = record(
            "gather",
            offset_dims=[d for d in range(rank(x)) if d != axis],
            collapsed_slice_dims=[axis],
            start_index_map=[axis],
            index_vector_dim=1,
        )
        return self.emit(
            "gather",
            [x, self.constant(positions, INT64)],
            resized(shape(x), axis, len(positions)),
            dimension_numbers=numbers,
            slice_sizes=resized(shape(x), axis, 1),
        )

    def region(self, types: Sequence[Type], body: Callable[..., Sequence[ir.Value]]) -> ir.Graph:
        """The region that `body(h, *arguments)` builds on arguments of these types."""
        names = self.op.names
        arguments = [ir.val(names.fresh("argument"), kind, ir.Shape(n)) for kind, n in types]
        inner = Builder(self.op.opsets, names, infer=False)
        results = body(Hlo(inner), *arguments)
        return ir.Graph(arguments, results, nodes=inner.nodes, name=names.fresh("region"))

    def combiner(self, name: str, kind: ir.DataType) -> ir.Graph:
        """The region that applies one binary op."""
        return self.region([(kind, ())] * 2, lambda h, a, b: [h.each(name, a, b)])

    def reduce(self, combiner: str, x: ir.Value, axes: Sequence[int]) -> ir.Value:
        """`x` without these axes, combined by `add`, `multiply`, `maximum` or `minimum`."""
        if not axes:
            return x
        return self.emit(
            "reduce",
            [x, self.constant(_neutral(combiner, dtype(x)), dtype(x))],
            [size for axis, size in enumerate(shape(x)) if axis not in axes],
            dimensions=sorted(axes),
            regions=[self.combiner(combiner, dtype(x))],
        )

    def restore(self, reduced: ir.Value, like: ir.Value, axes: Sequence[int]) -> ir.Value:
        """The result of a reduction of `like`, repeated along the axes that it lost."""
        return self.broadcast(reduced, shape(like), [d for d in range(rank(like)) if d not in axes])

    def reduce_window(
        self,
        combiner: str,
        x: ir.Value,
        window: Sequence[int],
        padding: Sequence[tuple[int, int]],
        strides: Sequence[int] | None = None,
        dilations: Sequence[int] | None = None,
    ) -> ir.Value:
        """Combine the elements in each window. Padding takes no part."""
        strides, dilations = strides or [1] * rank(x), dilations or [1] * rank(x)
        paths = zip(shape(x), padding, window, strides, dilations, strict=True)
        return self.emit(
            "reduce_window",
            [x, self.constant(_neutral(combiner, dtype(x)), dtype(x))],
            [max((n + sum(pads) - (k - 1) * d - 1) // s + 1, 0) for n, pads, k, s, d in paths],
            window_dimensions=window,
            window_strides=strides,
            window_dilations=dilations,
            padding=np.array(padding, np.int64),
            regions=[self.combiner(combiner, dtype(x))],
        )

    def dot(
        self,
        a: ir.Value,
        b: ir.Value,
        contracted: tuple[Sequence[int], Sequence[int]],
        batch: tuple[Sequence[int], Sequence[int]] = ((), ()),
    ) -> ir.Value:
        """A product, whose dimensions are the batch, the rest of `a` and the rest of `b`."""
        sizes = [shape(a)[d] for d in batch[0]]
        for side, x in enumerate((a, b)):
            sizes += [
                n for d, n in enumerate(shape(x)) if d not in (*contracted[side], *batch[side])
            ]
        numbers = record(
            "dot",
            lhs_batching_dimensions=batch[0],
            rhs_batching_dimensions=batch[1],
            lhs_contracting_dimensions=contracted[0],
            rhs_contracting_dimensions=contracted[1],
        )
        return self.emit("dot_general", [a, b], sizes, dot_dimension_numbers=numbers)
