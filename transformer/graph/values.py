"""What is known about a value: its sizes, its contents, and the annotations that it carries."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NoReturn

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from shardwright.errors import ShardwrightError
from shardwright.graph.internals import forget, notes
from shardwright.sharding import sizes as sz
from shardwright.sharding.hints import IMPLIED
from shardwright.sharding.mesh import Mesh
from shardwright.sharding.sizes import Bindings, Size
from shardwright.sharding.tensor import Sharding

Dims = tuple[Size, ...]

SMALL = 1024
"""Bytes up to which a constant is read freely, copied freely, and stored inside the model file."""

DEFAULT_SIZE = 8
"""What a symbolic size counts as in costs, where `--dim` does not say."""

ANY_STAGE = -1
"""The stage of a node that is computed again on each stage that needs it."""

# Keys in `meta`, which survives cloning and reaches a file only through formats/annotations.
CONTENTS = "shardwright.contents"
DECLARED = "shardwright.declared"  # the shape that an output declares, where none can be inferred
SHARDING = "shardwright.sharding"
REASON = "shardwright.reason"  # the name of the node from which a derived sharding came
STAGE = "shardwright.stage"
MESH = "shardwright.mesh"

WITH_CONTENTS = frozenset({ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL})
"""The element types of the values that can have `contents`."""
_CONSTANT_TYPES = {"value_int": np.int64, "value_float": np.float32, "value_string": np.bytes_}


class MissingTensor(ir.LazyTensor):
    """A weight that cannot be read, as when its file is missing. Most work needs no bytes."""

    def __init__(self, like: ir.TensorProtocol | ir.Value, problem: str) -> None:
        assert like.dtype is not None and like.shape is not None

        def refuse() -> NoReturn:
            raise ShardwrightError(problem)

        super().__init__(refuse, like.dtype, ir.Shape(like.shape.numpy()), name=like.name)
        self.problem = problem


class Dim(ir.SymbolicDim):
    """A dimension of an `ir.Shape` whose size has been inferred. Files get only its label."""

    __slots__ = ("size",)

    def __init__(self, size: Size, label: str | None) -> None:
        super().__init__(label)
        self.size = size

    def __eq__(self, other: object) -> bool:
        return self.size == other.size if isinstance(other, Dim) else super().__eq__(other)

    __hash__ = ir.SymbolicDim.__hash__


@lru_cache(maxsize=4096)
def _dim(size: Size) -> int | Dim:
    if isinstance(size, int):
        return size
    return Dim(size, sz.symbol_name(size) or (str(size) if sz.is_known(size) else None))


class _Sized(ir.Shape):
    """A shape that remembers its sizes, which are read far more often than they are made."""

    __slots__ = ("sizes",)

    def __init__(self, sizes: Dims) -> None:
        self._dims = list(map(_dim, sizes))
        self._denotations, self._frozen = [None] * len(sizes), False
        self.sizes = sizes

    def __setitem__(self, index: int, value: Any) -> None:
        super().__setitem__(index, value)
        self.sizes = tuple([d if isinstance(d, int) else _size(d) for d in self])

    def copy(self, frozen: bool = False) -> ir.Shape:
        copy = _Sized.__new__(_Sized)
        copy._dims, copy._denotations = list(self._dims), list(self._denotations)
        copy._frozen, copy.sizes = frozen, self.sizes
        return copy


def shape_of(sizes: Iterable[Size]) -> ir.Shape:
    """An IR shape that `dims` reads back."""
    return _Sized(tuple(sizes))


def _size(dim: ir.SymbolicDim) -> Size:
    if isinstance(dim, Dim):
        return dim.size
    return sz.symbol(dim.value) if dim.value else sz.unknown()


def dims(value: ir.Value | None) -> Dims | None:
    """A tensor's sizes; None for an absent operand, an unknown rank, a sequence or an optional."""
    if value is None or (shape := value._shape) is None:
        return None
    if (kind := value._type) is not None and type(kind) is not ir.TensorType:
        return None
    if type(shape) is _Sized:
        return shape.sizes
    return tuple([d if isinstance(d, int) else _size(d) for d in shape._dims])


def ranked(value: ir.Value | None) -> Dims:
    """The sizes of a tensor whose rank the caller knows to be known."""
    sizes = dims(value)
    assert sizes is not None, value
    return sizes


def nbytes(value: ir.Value, bindings: Bindings | None = None) -> int:
    """The size of the whole value. Sizes that are not bound count as `DEFAULT_SIZE`."""
    return _bytes(dims(value) or (), value.dtype, tuple(bindings.items()) if bindings else ())


@lru_cache(maxsize=4096)
def _bytes(sizes: Dims, dtype: ir.DataType | None, bindings: tuple[tuple[str, Size], ...]) -> int:
    count = sz.evaluate(sz.product(sizes), dict(bindings), DEFAULT_SIZE)
    return -(-max(count, 0) * bits(dtype) // 8)


def bits(dtype: ir.DataType | None) -> int:
    """The width of an element; a nominal one for strings and unknown types."""
    return 64 if dtype in (None, ir.DataType.STRING, ir.DataType.UNDEFINED) else dtype.bitwidth


def describe(value: ir.Value) -> str:
    """A value's type as people write it: `float32[batch, 384]`."""
    if value.dtype is None or not isinstance(value.type, ir.TensorType):
        return str(value.type or "unknown")
    name = "string" if value.dtype == ir.DataType.STRING else value.dtype.numpy().name
    if value.shape is None:
        return f"{name}[...]"
    labels = (d if isinstance(d, int) else d.value or "?" for d in value.shape)
    return f"{name}[{', '.join(map(str, labels))}]"


def type_text(kind: ir.TypeProtocol) -> str:
    """A type as the standard and onnxruntime write it: `seq(tensor(float))`."""
    if isinstance(kind, ir.SequenceType):
        return f"seq({type_text(kind.elem_type)})"
    if isinstance(kind, ir.OptionalType):
        return f"optional({type_text(kind.elem_type)})"
    return f"tensor({str(kind.dtype).lower()})"


def written_shape(value: ir.Value) -> list[int | str | None] | None:
    """A value's numbers and labels; those that it declares, if no shape can be inferred."""
    shape: ir.Shape | None = value.meta.get(DECLARED) if value.shape is None else value.shape
    return None if shape is None else [d if isinstance(d, int) else d.value for d in shape]


def stored(value: ir.Value | None) -> ir.TensorProtocol | None:
    """The tensor of an initializer or a Constant, unread. An input's default is not constant."""
    if value is None:
        return None
    if (node := value._producer) is None:
        return None if value._is_graph_input else value._const_value
    if node._op_type != "Constant" or node._domain or len(node._attributes.data) != 1:
        return None
    (attribute,) = node._attributes.data.values()
    if attribute._ref_attr_name is not None or attribute._name == "sparse_value":
        return None
    if attribute._name == "value":
        tensor: ir.TensorProtocol = attribute._value  # as_tensor() checks a protocol: 50 µs
        return tensor
    array = np.array(attribute.value, _CONSTANT_TYPES[attribute.name.removesuffix("s")])
    return ir.StringTensor(array) if array.dtype.kind == "S" else ir.Tensor(array)


def readable(value: ir.Value | None) -> ir.TensorProtocol | None:
    """`stored`, unless it is a `MissingTensor`: its file is gone, or devices differ in it."""
    tensor = stored(value)
    return None if type(tensor) is MissingTensor else tensor


def constant(value: ir.Value | None, most: int = SMALL) -> NDArray[Any] | None:
    """The numbers in a value that is the same on every call and has at most `most` bytes."""
    if (tensor := readable(value)) is not None:
        return tensor.numpy() if tensor.size * bits(tensor.dtype) <= most * 8 else None
    known = contents(value)
    if known is None or not all(isinstance(size, int) for size in known.flat):
        return None
    assert value is not None and value.dtype is not None
    return known.astype(value.dtype.numpy())


def contents(value: ir.Value | None) -> NDArray[Any] | None:
    """The elements, as sizes, of a small integer or boolean tensor made by shape arithmetic."""
    if value is None or value.dtype not in WITH_CONTENTS:
        return None
    known: NDArray[Any] | None = notes(value).get(CONTENTS)
    if known is None and (tensor := readable(value)) is not None and tensor.size * 8 <= SMALL:
        return tensor.numpy().astype(np.int64).astype(object)
    return known


def sharding_of(value: ir.Value) -> Sharding | None:
    """The sharding that a value is annotated with."""
    sharding: Sharding | None = notes(value).get(SHARDING)
    return sharding


def drop_implied_sharding(value: ir.Value) -> None:
    """Remove a sharding that still only follows from those of the value's neighbours."""
    if notes(value) and forget(value, IMPLIED) == sharding_of(value):
        forget(value, SHARDING)


def final_sharding(value: ir.Value | None, rank: int | None = None) -> Sharding:
    """The closed, reduced sharding in which a value waits for its readers."""
    if value is not None and (sharding := sharding_of(value)) is not None:
        return sharding.reduced()
    return Sharding.whole(len(dims(value) or ()) if rank is None else rank)


def stage_of(node: ir.Node) -> int | None:
    """The pipeline stage that a node is annotated with."""
    stage: int | None = notes(node).get(STAGE)
    return stage


def mesh_of(model: ir.Model) -> Mesh | None:
    """The mesh that a model's annotations refer to."""
    mesh: Mesh | None = model.graph.meta.get(MESH)
    return mesh
