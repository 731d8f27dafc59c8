"""A model's inputs: their types, their roles, and what ties their sizes together."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import onnx_ir as ir

from shardwright.errors import ShardwrightError
from shardwright.graph.nodes import all_values, operand
from shardwright.graph.values import Dims, dims
from shardwright.sharding import sizes as sz
from shardwright.sharding.sizes import Size
from shardwright.validation.excerpts import name_of
from shardwright.validation.roles import Role, role_of

_NO_NAMES = (None, "", "?", "None", "-1")


@dataclass(frozen=True)
class Input:
    """One input that a call must give."""

    name: str
    type: ir.TypeProtocol | None
    shape: tuple[int | str, ...] | None
    """A dimension without a name is `<input>_<axis>`, as it is for shape inference."""
    role: Role

    @property
    def symbols(self) -> list[str]:
        """The names of its symbolic dimensions."""
        return [size for size in self.shape or () if isinstance(size, str)]


def required_inputs(graph: ir.Graph) -> list[ir.Value]:
    """The inputs that have no default."""
    return [value for value in graph.inputs if not value.is_initializer()]


def labels_of(value: ir.Value) -> tuple[int | str, ...] | None:
    """An input's shape, with a name for every dimension that is not fixed."""

    def label(axis: int, dim: int | ir.SymbolicDim) -> int | str:
        if isinstance(dim, int) and dim >= 0:
            return dim
        text = None if isinstance(dim, int) else dim.value
        return f"{value.name}_{axis}" if text in _NO_NAMES else str(text)

    return None if value.shape is None else tuple(label(*each) for each in enumerate(value.shape))


class Signature:
    """All that is known about the calls that a model accepts."""

    def __init__(self, model: ir.Model, readable: ir.Model | None = None) -> None:
        """`readable` is the same model in standard ops, if it has others."""
        self._model = readable or model
        ports = zip(required_inputs(model.graph), required_inputs(self._model.graph), strict=True)
        self.inputs = [
            Input(
                name_of(port),
                port.type,
                labels_of(port),
                role_of(used, lambda v: self.shape_of(name_of(v))),
            )
            for port, used in ports
        ]
        labels = dict.fromkeys(label for port in self.inputs for label in port.symbols)
        self._written = {label: found for label in labels if (found := _expression(label))}
        inner = [name for each in self._written.values() for name in sorted(sz.symbols(each))]
        self.symbols = list(dict.fromkeys([*labels, *inner]))
        self.branches = any(node.op_type == "If" for node in self._model.graph.all_nodes())
        self.pasts = {
            size
            for port in self.inputs
            if port.shape and port.role.past_axis is not None
            if isinstance(size := port.shape[port.role.past_axis], str)
        }

    @cached_property
    def _inferred(self) -> ir.Graph:
        # Inference is slow to import and to run, and most models never need it.
        from shardwright.graph.shapes.inference import infer_shapes

        copy = self._model.clone()
        infer_shapes(copy)
        return copy.graph

    @cached_property
    def _shapes(self) -> dict[str | None, Dims | None]:
        graphs = [*self._inferred.subgraphs(), self._inferred]
        return {value.name: dims(value) for graph in graphs for value in all_values(graph)}

    def shape_of(self, name: str) -> Dims | None:
        """The symbolic sizes of any value."""
        return self._shapes.get(name)

    @cached_property
    def formulas(self) -> dict[str, Size]:
        """The symbols that follow from others: by their own text, or as a cache's total length."""
        formulas = dict(self._written)
        others = [p for p in self.inputs if not p.role.mask and p.role.past_axis is None]
        steps = [port.shape[1] for port in others if port.shape and len(port.shape) > 1]
        taken = {s for port in self.inputs if not port.role.mask for s in port.symbols}
        for port in self.inputs:
            total = port.shape[-1] if port.role.mask and port.shape else None
            if isinstance(total, str) and total not in taken and steps and self.past_length:
                formulas[total] = _size(self.past_length) + _size(steps[0])
        return formulas

    @property
    def past_length(self) -> int | str:
        """How many positions the model's cache holds; 0 if it has none."""
        caches = (p for p in self.inputs if p.shape and p.role.past_axis is not None)
        return next((p.shape[p.role.past_axis or 0] for p in caches if p.shape), 0)

    @cached_property
    def demands(self) -> dict[str, Size]:
        """The symbols that some op needs to equal a number, or another symbol."""
        found: dict[str, Size] = {}
        for node in self._inferred.all_nodes():
            for pair in _equal_sizes(node):
                for one, other in (pair, pair[::-1]):
                    one, other = _resolved(one, found), _resolved(other, found)
                    name = sz.symbol_name(one)
                    if name and sz.is_known(other) and name not in sz.symbols(other):
                        found = {n: _resolved(s, {name: other}) for n, s in found.items()}
                        found[name] = other
        return found


def _expression(label: str) -> Size | None:
    """The size that a label such as `2*n` or `past + 1` spells; `batch-size` is only a name."""
    try:
        size = 0 if label.isidentifier() else sz.parse_size(label)
    except (ShardwrightError, ValueError):
        return None
    return size if sz.symbols(size) - {label} and sz.non_negative(size) else None


def _resolved(size: Size, found: dict[str, Size]) -> Size:
    return found.get(sz.symbol_name(size) or "", size)


def _size(label: int | str) -> Size:
    return label if isinstance(label, int) else sz.symbol(label)


def _equal_sizes(node: ir.Node) -> Iterator[tuple[Size, Size]]:
    first, second = dims(operand(node, 0)), dims(operand(node, 1))
    number = node.attributes.get_int
    if node.op_type == "GroupQueryAttention" and (past := dims(operand(node, 3))):
        heads, kv_heads = number("num_heads", 1), number("kv_num_heads", 1)
        if width := _width(node.inputs[0]):
            yield past[-1], width // (heads + 2 * kv_heads * (operand(node, 1) is None))
    if not first:
        return
    match node.op_type:
        case "MatMul" | "MatMulInteger" if second:
            yield first[-1], second[-min(2, len(second))]
        case "Gemm" if second and len(first) == len(second) == 2:
            yield first[1 - number("transA", 0)], second[number("transB", 0)]
        case "MatMulNBits":
            yield first[-1], number("K", 0)
        case "Conv" | "ConvInteger" if second and len(first) == len(second) > 2:
            yield first[1], second[1] * number("group", 1)
        case "Concat":
            for other in filter(None, map(dims, node.inputs[1:])):
                pairs = enumerate(zip(first, other, strict=False))
                yield from (pair for i, pair in pairs if i != number("axis", 0) % len(first))
        case "Add" | "Sub" | "Mul" | "Div" | "LayerNormalization" if second:
            yield from (p for p in zip(first[::-1], second[::-1], strict=False) if 1 not in p)


def _width(value: ir.Value | None) -> Size | None:
    """The last size of a projection, even where nothing is known of what was projected."""
    if shape := dims(value):
        return shape[-1]
    if value is None or (node := value.producer()) is None:
        return None
    if node.op_type == "MatMulNBits":
        return node.attributes.get_int("N")
    return _width(node.inputs[1]) if node.op_type in ("MatMul", "Add") else None
