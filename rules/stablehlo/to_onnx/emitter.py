"""A builder that emits only what onnxruntime's CPU build has kernels for."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from shardwright.formats.stablehlo.dialects import OPSET
from shardwright.graph.builder import Builder
from shardwright.graph.internals import is_value
from shardwright.graph.nodes import producer
from shardwright.graph.values import constant, sharding_of, stored
from shardwright.sharding.sizes import Size

BOOL, F16, BF16 = ir.DataType.BOOL, ir.DataType.FLOAT16, ir.DataType.BFLOAT16
F32, F64 = ir.DataType.FLOAT, ir.DataType.DOUBLE
I8, I16, I32, I64 = (ir.DataType[f"INT{bits}"] for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (ir.DataType[f"UINT{bits}"] for bits in (8, 16, 32, 64))

_FLOATS = {F32, F64}
_INTEGERS = {I8, I16, I32, I64, U8, U16, U32, U64}
_ORDINARY = {BOOL, F16, BF16, *_FLOATS, *_INTEGERS}

_KERNELS = {
    op_type: frozenset(dtypes)
    for op_types, dtypes in {
        "Abs Add Sub Mul Div Sign Less LessOrEqual Greater GreaterOrEqual": _FLOATS | _INTEGERS,
        "Equal": {BOOL, *_FLOATS, *_INTEGERS},
        "Neg": {*_FLOATS, I8, I16, I32, I64},
        "Max Min Clip": _FLOATS | _INTEGERS - {I16, U16},
        "Pad": {BOOL, *_FLOATS, *_INTEGERS} - {I16, U16},
        "Where": {*_FLOATS, I8, I32, I64, U8, U32},
        "Expand": _ORDINARY - {BF16},
        "MatMul Einsum CumSum Trilu": {*_FLOATS, I32, I64},
        "Ceil Floor Round Mod Pow Sqrt Reciprocal Exp Log Tanh Sin Cos Relu": _FLOATS,
    }.items()
    for op_type in op_types.split()
}
_ANY_TYPE = ("Cast", "BitCast", "Identity", "If", "Loop")

# Each type's values are among the next one's, except that a uint64 becomes an int64 of the same
# bits. That serves to move and to wrap around. Ops that compare go through `ordered`.
_WIDER = {BOOL: U8, I8: I32, U8: I32, I16: I32, U16: I32, U32: I64, U64: I64}

_FOLDED: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Neg": np.negative,
    "Sqrt": np.sqrt,
    "Greater": np.greater,
}


def dtype_of(value: ir.Value) -> ir.DataType:
    """The element type of a value that is known to be a tensor."""
    assert value.dtype is not None, value
    return value.dtype


def is_float(value: ir.Value) -> bool:
    """Whether a tensor's elements are floating-point numbers."""
    return dtype_of(value).is_floating_point()


def wider(dtype: ir.DataType) -> ir.DataType:
    """The next type to try where one has no kernel."""
    if dtype.is_floating_point():
        return F32
    return _WIDER.get(dtype) or (I8 if dtype.is_signed() else U8)


def limits(dtype: ir.DataType) -> tuple[Any, Any]:
    """The least and the greatest value of a type; the infinities, for floats."""
    if dtype.is_floating_point():
        return -np.inf, np.inf
    return (False, True) if dtype == BOOL else (int(dtype.min), int(dtype.max))


def made_by(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """`producer`, unless looking past the value would lose a sharding that it is annotated with."""
    return None if value is None or sharding_of(value) else producer(value, *op_types)


def operands(node: ir.Node) -> list[ir.Value]:
    """The inputs of a node that leaves none out."""
    return [value for value in node.inputs if value is not None]


def parts_of(value: ir.Value | None, op_type: str) -> list[ir.Value]:
    """The operands from which that op makes a value; none if it is made otherwise."""
    node = made_by(value, op_type)
    return operands(node) if node else []


def uniform(value: ir.Value) -> Any | None:
    """The number that every element of a constant is, if there is one."""
    while node := producer(value, "Expand", "Reshape", "Unsqueeze", "Squeeze", "Identity"):
        value = operands(node)[0]
    array = constant(value)
    if array is None or not array.size or len({x.tobytes() for x in array.flat}) > 1:
        return None
    return array.flat[0].item()


class Emitter(Builder):
    """Widens the operands of an op that lacks a kernel for their type, and narrows its result."""

    def __init__(self, outer: Builder, *, nested: bool = False) -> None:
        """Add to the nodes of `outer` or, if `nested`, start those of a subgraph."""
        super().__init__({}, outer.names)
        # The lowering settles the opset at the end: all that it emits means the same in later ones.
        self.opsets = {"": OPSET}
        self.nodes = [] if nested else outer.nodes
        self._numbers = outer._numbers
        self.lowered: dict[ir.Value, ir.Value] = outer.lowered if isinstance(outer, Emitter) else {}
        """What the values of the regions in hand have become."""
        self.sources: dict[Size, tuple[ir.Value, int | None]] = (
            dict(outer.sources) if isinstance(outer, Emitter) else {}
        )
        """Where a size can be had cheaply: from an axis of a value, or as the value itself."""

    def node(
        self,
        op_type: str,
        inputs: Sequence[Any],
        settings: Mapping[str, Any] | None = None,
        *,
        outputs: int | None = None,
        domain: str = "",
    ) -> ir.Node:
        first = int(op_type == "Where")
        dtype = next((x.dtype for x in inputs[first:] if is_value(x)), None)
        if dtype is None or op_type in _ANY_TYPE:
            return super().node(op_type, inputs, settings, outputs=outputs, domain=domain)
        if dtype in _FLOATS and (folded := _fold(op_type, inputs)) is not None:
            return _node_of(self.constant(folded))
        wide = dtype
        while wide not in _KERNELS.get(op_type, _ORDINARY):
            assert wide not in (I32, I64), (op_type, dtype)
            wide = wider(wide)
        widened = [
            self.cast(x, wide) if i >= first and is_value(x) and x.dtype == dtype else x
            for i, x in enumerate(inputs)
        ]
        made = super().node(op_type, widened, settings, outputs=outputs, domain=domain)
        if wide == dtype or made.outputs[0].dtype != wide:
            return made
        return _node_of(self.cast(made.outputs[0], dtype))

    def cast(self, x: ir.Value, dtype: ir.DataType) -> ir.Value:
        """Convert, with integers wrapping around. A float must be in the range of an integer."""
        if x.dtype == dtype:
            return x
        if stored(x) is not None and (array := constant(x)) is not None:
            with np.errstate(all="ignore"):
                plain = (
                    array.astype(wider(dtype_of(x)).numpy()) if array.dtype.kind == "V" else array
                )
                return self.constant(plain, dtype=dtype)
        is_float8 = dtype.is_floating_point() and dtype.bitwidth == 8
        return self.Cast(x, to=int(dtype), saturate=0 if is_float8 else None)

    def widened(self, x: ir.Value) -> ir.Value:
        """A float of fewer than 32 bits as a float32, for a formula of several steps."""
        return self.cast(x, F32) if is_float(x) and x.dtype != F64 else x

    def ordered(self, x: ir.Value) -> ir.Value:
        """Values in the same order, of a type that ArgMax, ReduceMax and TopK take."""
        if x.dtype == U64:
            return self.BitwiseXor(self.cast(x, I64), limits(I64)[0])
        while x.dtype not in (*_FLOATS, I8, U8, I32, I64):
            x = self.cast(x, wider(dtype_of(x)))
        return x

    def unordered(self, x: ir.Value, dtype: ir.DataType) -> ir.Value:
        """The inverse of `ordered`."""
        return self.cast(self.BitwiseXor(x, limits(I64)[0]) if dtype == U64 else x, dtype)

    def where(self, condition: ir.Value, x: Any, y: Any) -> ir.Value:
        """`Where`. onnxruntime keeps the sign of a zero only if it comes from `y`."""
        if is_value(x) and x.dtype == BOOL:
            return self.Or(self.And(condition, x), self.And(self.Not(condition), y))
        return self.Where(condition, x, y)

    def graph(self, inputs: Sequence[ir.Value], results: Sequence[ir.Value]) -> ir.Graph:
        """This emitter's nodes as a subgraph, which must make each of its outputs itself."""
        unreturned = {value for node in self.nodes for value in node.outputs}
        outputs = []
        for value in results:
            outputs.append(value if value in unreturned else _copy(self, value))
            unreturned.discard(value)
        return ir.Graph(inputs, outputs, nodes=self.nodes, name=self.names.fresh("body"))


def _copy(op: Emitter, value: ir.Value) -> ir.Value:
    copy = op.Identity(value)
    copy.shape = value.shape
    return copy


def _node_of(value: ir.Value) -> ir.Node:
    node = value.producer()
    assert node is not None
    return node


def _fold(op_type: str, inputs: Sequence[Any]) -> NDArray[Any] | None:
    """The result of arithmetic on scalar constants, such as JAX leaves around `mean` and `var`."""
    if op_type not in _FOLDED or not all(is_value(x) for x in inputs):
        return None
    arrays = [constant(x, most=8) for x in inputs]
    if any(array is None for array in arrays):
        return None
    with np.errstate(all="ignore"):
        return np.asarray(_FOLDED[op_type](*arrays))
