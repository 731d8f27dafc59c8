"""The op builder: `op.Add(x, 1)` makes the nodes, at the model's opset, with shapes inferred."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, lru_cache
from typing import Any, Protocol, cast, overload

import numpy as np
import onnx
import onnx_ir as ir

from shardwright.errors import ShardwrightError, nearest
from shardwright.graph.definitions import (
    ONNXRUNTIME_OPS,
    attribute_types,
    formals,
    newest_inputs,
    parameter_names,
)
from shardwright.graph.internals import detach_inputs, is_value
from shardwright.graph.names import Names
from shardwright.graph.nodes import bodies, input_names, schema
from shardwright.graph.promotion import common_type, is_tensor, natural_type
from shardwright.graph.shapes.inference import infer_node
from shardwright.graph.values import constant

DEFAULT_OPSET = 21
"""For a model that has no standard op yet."""

_NUMBERS = {int: ir.AttributeType.INT, float: ir.AttributeType.FLOAT}
_SHORT = 8
"""Lists of numbers up to this long, such as shapes, are made into tensors only once."""


class Op(Protocol):
    """Builds one op. It returns the first result, or as many as `outputs` asks for."""

    @overload
    def __call__(self, *inputs: Any, outputs: int, **settings: Any) -> Sequence[ir.Value]: ...
    @overload
    def __call__(self, *inputs: Any, **settings: Any) -> ir.Value: ...


class Builder:
    """Collects new nodes in `nodes`, in order, for the caller to put into a graph.

    Python numbers and lists become constants of the type that the op expects, and operands that
    must agree in type are cast to a common one. A setting such as `axes` becomes an attribute or an
    input, as the opset has it. `domain=` names another domain.
    """

    def __init__(self, opsets: Mapping[str, int], names: Names, *, infer: bool = True) -> None:
        self.opsets = dict(opsets)
        """The versions in use. One is raised, or added, when an op needs that."""
        self.names = names
        self.nodes: list[ir.Node] = []
        self._infer = infer
        self._settled = dict(opsets)
        self._numbers: dict[object, ir.Attr] = {}

    @property
    def opset(self) -> int:
        """The version of the standard domain."""
        return self.opsets.get("", DEFAULT_OPSET)

    def __getattr__(self, op_type: str) -> Op:
        if op_type.startswith("_"):
            raise AttributeError(op_type)
        name = op_type.removesuffix("_")  # StableHLO's `add` and `and` are `add_` and `and_`

        def build(*inputs: Any, outputs: int | None = None, domain: str = "", **rest: Any) -> Any:
            results = self.node(name, inputs, rest, outputs=outputs, domain=domain).outputs
            return results[0] if outputs is None else results

        vars(self)[op_type] = build
        return cast(Op, build)

    def constant(
        self, value: Any, *, like: ir.Value | None = None, dtype: ir.DataType | None = None
    ) -> ir.Value:
        """A constant of that type, or of the type of `like`. Python floats default to float32."""
        dtype = dtype or (like.dtype if like is not None else None)
        if dtype is None and like is not None:
            # `like` may turn out to be float64: lose no digits before the cast.
            wide = ir.DataType.DOUBLE if natural_type(value) == ir.DataType.FLOAT else None
            return self.CastLike(self.constant(value, dtype=wide), like)
        numbers = value if type(value) is list and len(value) <= _SHORT else [value]
        key = (repr(value), dtype) if _NUMBERS.keys() >= set(map(type, numbers)) else None
        if (attribute := self._numbers.get(key)) is None:
            attribute = ir.AttrTensor("value", _tensor(value, dtype or natural_type(value)))
            if key is not None:
                self._numbers[key] = attribute
        made, tensor = self._append("", "Constant", [], [attribute], 1).outputs[0], attribute.value
        made.type, made.shape = ir.TensorType(tensor.dtype), _static_shape(tensor.shape.numpy())
        return made

    def copy(self, node: ir.Node, inputs: Sequence[ir.Value | None] | None = None) -> ir.Node:
        """A node like this one, on the same operands or on others."""
        attributes = [copy_attribute(attribute) for attribute in node.attributes.values()]
        operands = node.inputs if inputs is None else inputs
        made = self.add(node.domain, node.op_type, operands, attributes, len(node.outputs))
        made.overload = node.overload
        return made

    def node(
        self,
        op_type: str,
        inputs: Sequence[Any],
        settings: Mapping[str, Any] | None = None,
        *,
        outputs: int | None = None,
        domain: str = "",
    ) -> ir.Node:
        """Build an op by name. Settings that are None are left out."""
        given = {k: x for k, x in settings.items() if x is not None} if settings else {}
        operands = list(inputs)
        version = self.opsets.get(domain, 1) if domain else self._version(op_type, operands, given)
        definition = schema(op_type, version, domain)
        names, attributes = input_names(op_type, version, domain), []
        for name, value in given.items():
            if name in names and name not in attribute_types(definition):
                index = names.index(name)
                operands += [None] * (index + 1 - len(operands))
                operands[index] = value
            else:
                attributes.append(_attribute(name, value, definition))
        count = outputs or (max(definition.min_output, 1) if definition else 1)
        return self.add(domain, op_type, self._legalize(operands, definition), attributes, count)

    def add(
        self,
        domain: str,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        attributes: Sequence[ir.Attr],
        outputs: int = 1,
        *,
        infer: bool = True,
    ) -> ir.Node:
        """Add a node exactly as given."""
        node = self._append(domain, op_type, inputs, attributes, outputs)
        if infer and self._infer:
            infer_node(node)
        return node

    def take(self) -> list[ir.Node]:
        """The nodes so far, which the caller has put into a graph. The builder starts afresh."""
        nodes, self.nodes, self._settled = self.nodes, [], dict(self.opsets)
        return nodes

    def discard(self) -> None:
        """Drop the nodes built since `take`, as if they had never been."""
        while self.nodes:
            detach(self.nodes.pop())
        if self.opsets != self._settled:
            self.opsets = dict(self._settled)

    def _append(
        self,
        domain: str,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        attributes: Sequence[ir.Attr],
        outputs: int,
    ) -> ir.Node:
        version = self.opsets.setdefault(domain, 1 if domain else DEFAULT_OPSET)
        fresh = self.names.fresh
        made = [ir.Value(name=fresh(op_type.lower())) for _ in range(outputs)]
        name = fresh(op_type)
        node = ir.Node(
            domain, op_type, inputs, attributes, outputs=made, version=version, name=name
        )
        self.nodes.append(node)
        return node

    def _version(self, op_type: str, operands: list[Any], given: dict[str, Any]) -> int:
        """Settle a standard op's opset. Operands that are attributes there move to `given`."""
        if op_type in ONNXRUNTIME_OPS:
            return self.opset
        latest, definition = newest_inputs(op_type), schema(op_type, self.opset)
        while definition and definition.max_input < len(operands) <= len(latest):
            if (last := operands.pop()) is not None:
                given[latest[len(operands)]] = last
        computed = [n for n, x in given.items() if is_value(x) and constant(x) is None]
        types = tuple([x.dtype if is_value(x) else None for x in operands])
        version = _first_opset(op_type, self.opset, frozenset(given), frozenset(computed), types)
        self.opsets[""] = version
        return version

    def _legalize(
        self, operands: list[Any], definition: onnx.defs.OpSchema | None
    ) -> list[ir.Value | None]:
        """Make constants of literals, and give one type to operands that must share one."""
        if _of_one_type(operands):
            return operands
        asked = formals(definition, len(operands))
        groups: dict[str | int, list[int]] = {}
        for index, x in enumerate(operands):
            if x is not None:
                groups.setdefault(asked[index].group or index, []).append(index)
        for members in groups.values():
            if len(members) == 1 and is_value(operands[members[0]]):
                continue
            values = [operands[i] for i in members if is_value(operands[i])]
            literals = [operands[i] for i in members if not is_value(operands[i])]
            types = dict.fromkeys(v.dtype for v in values if type(v.type) is ir.TensorType)
            if not literals and len(types) < 2:
                continue
            allowed = asked[members[0]].types
            dtype = next(iter(allowed)) if len(allowed) == 1 else None
            if dtype is None and (types or not values):
                dtype = common_type(filter(None, types), literals)
                if not values and ir.DataType.FLOAT in allowed and dtype not in allowed:
                    dtype = ir.DataType.FLOAT
            for index in members:
                if not is_value(x := operands[index]):
                    operands[index] = self.constant(x, like=next(iter(values), None), dtype=dtype)
                elif x.dtype not in (None, dtype):
                    operands[index] = self.Cast(x, to=dtype)
        return operands


def _of_one_type(operands: Sequence[Any]) -> bool:
    """Whether all are values, and have the same element type if any."""
    dtypes = set()
    for x in operands:
        if type(x) is not ir.Value:
            return False
        dtypes.add(x._type and x._type.dtype)
    return len(dtypes) < 2


def detach(node: ir.Node) -> None:
    """Make a node, and its subgraphs, no longer count as users of anything."""
    detach_inputs(node)
    for body in bodies(node):
        for inner in body:
            detach(inner)
            inner.graph = None


def copy_attribute(attribute: ir.Attr) -> ir.Attr:
    """An attribute for another node. Only subgraphs cannot be shared."""
    if attribute.is_ref():
        return attribute
    if attribute.type == ir.AttributeType.GRAPH:
        return ir.AttrGraph(attribute.name, attribute.value.clone(allow_outer_scope_values=True))
    if attribute.type == ir.AttributeType.GRAPHS:
        graphs = [graph.clone(allow_outer_scope_values=True) for graph in attribute.value]
        return ir.AttrGraphs(attribute.name, graphs)
    return attribute


def _tensor(value: Any, dtype: ir.DataType) -> ir.TensorProtocol:
    if is_tensor(value):
        return value
    if dtype == ir.DataType.STRING:
        array = np.asarray(value)
        return ir.StringTensor(np.char.encode(array, "utf-8") if array.dtype.kind == "U" else array)
    array = np.asarray(value).astype(dtype.numpy())
    return ir.Tensor(array, dtype, shape=_static_shape(array.shape))


@lru_cache(maxsize=1024)
def _static_shape(sizes: tuple[int, ...]) -> ir.Shape:
    return ir.Shape(sizes, frozen=True)


@cache
def _first_opset(
    op_type: str,
    current: int,
    settings: frozenset[str],
    computed: frozenset[str],
    types: tuple[ir.DataType | None, ...],
) -> int:
    """The first opset with these settings, the `computed` ones as inputs, and if any, the types."""
    possible = []
    for version in range(current, max(onnx.defs.onnx_opset_version(), current) + 1):
        found, inputs = schema(op_type, version), set(input_names(op_type, version))
        if found and settings <= {*found.attributes, *inputs} and computed <= inputs:
            pairs = zip(types, formals(found, len(types)), strict=True)
            if all(dtype is None or not f.types or dtype in f.types for dtype, f in pairs):
                return version
            possible.append(version)
    if possible:
        return possible[0]
    known = parameter_names(op_type)
    if unknown := settings - set(known):
        wrong = min(unknown)
        raise ShardwrightError(f"{op_type} has no setting {wrong!r}. {nearest(wrong, known)}")
    if fixed := computed - inputs:
        raise ShardwrightError(f"{min(fixed)!r} is an attribute of {op_type}: give a constant.")
    raise ShardwrightError(
        f"no {op_type} from opset {current} on has all of {', '.join(sorted(settings))}."
    )


def _attribute(name: str, value: Any, definition: onnx.defs.OpSchema | None) -> ir.Attr:
    kind = attribute_types(definition).get(name)
    if type(value) in _NUMBERS and kind in (None, _NUMBERS[type(value)]):
        return ir.Attr(name, _NUMBERS[type(value)], value)
    if isinstance(value, ir.Attr):
        return ir.Attr(name, value.type, value.value, value.ref_attr_name)
    if is_value(value) and (value := constant(value)) is None:
        raise ShardwrightError(f"{name!r} is an attribute at this opset: give a constant.")
    if isinstance(value, np.ndarray | np.generic):
        value = ir.Tensor(np.asarray(value)) if kind == ir.AttributeType.TENSOR else value.tolist()
    if kind in (ir.AttributeType.INT, ir.AttributeType.FLOAT):
        return ir.Attr(name, kind, np.asarray(value).item())
    if kind in (ir.AttributeType.INTS, ir.AttributeType.FLOATS):
        return ir.Attr(name, kind, [value] if isinstance(value, int | float) else value)
    return ir.convenience.convert_attribute(name, value, kind)


_active: ContextVar[Builder] = ContextVar("builder")


class _Operators:
    """Passes `x + y` on values to the builder of the rule that this thread is running."""

    def __getattr__(self, op_type: str) -> Op:
        if op_type.startswith("_") or (builder := _active.get(None)) is None:
            raise AttributeError(f"{op_type}: operators on values work only inside a rule")
        return cast(Op, getattr(builder, op_type))


_OPERATORS: Any = _Operators()


@contextmanager
def with_operators(builder: Builder) -> Iterator[None]:
    """Let `+`, `-`, `*` and `/` on values build their nodes with this builder."""
    token, previous = _active.set(builder), ir.set_value_magic_handler(_OPERATORS)
    try:
        yield
    finally:
        _active.reset(token)
        if previous is not None:  # Otherwise ours stays: another thread may be using it.
            ir.set_value_magic_handler(previous)
