"""The op builder: `op.Add(x, 1)` makes the nodes, at the model's opset, with shapes inferred."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, Protocol, cast, overload

import numpy as np
import onnx
import onnx_ir as ir

from shardwright.errors import ShardwrightError, nearest
from shardwright.graph.names import Names
from shardwright.graph.nodes import input_names, schema
from shardwright.graph.shapes.inference import infer_node
from shardwright.graph.values import constant


class Op(Protocol):
    """Builds one op. It returns the first result, or as many as `outputs` asks for."""

    @overload
    def __call__(self, *inputs: Any, outputs: int, **settings: Any) -> Sequence[ir.Value]: ...
    @overload
    def __call__(self, *inputs: Any, **settings: Any) -> ir.Value: ...


class Builder:
    """Collects new nodes in `nodes`, in order, for the caller to put into a graph.

    Python numbers and lists become constants of the type that the op expects. A setting such as
    `axes` becomes an attribute or an input, as the opset has it. `domain=` names another domain.
    """

    def __init__(self, opsets: Mapping[str, int], names: Names, *, infer: bool = True) -> None:
        self.opsets = dict(opsets)
        """The versions in use. One is raised, or added, when an op needs that."""
        self.names = names
        self.nodes: list[ir.Node] = []
        self._infer = infer

    @property
    def opset(self) -> int:
        """The version of the standard domain."""
        return self.opsets.get("", 1)

    def __getattr__(self, op_type: str) -> Op:
        if not op_type[:1].isupper():
            raise AttributeError(op_type)

        def build(*inputs: Any, outputs: int | None = None, domain: str = "", **rest: Any) -> Any:
            results = self.node(op_type, inputs, rest, outputs=outputs, domain=domain).outputs
            return results[0] if outputs is None else results

        return cast(Op, build)

    def constant(
        self, value: Any, *, like: ir.Value | None = None, dtype: ir.DataType | None = None
    ) -> ir.Value:
        """A constant of that type, or of the type of `like`. Python floats default to float32."""
        dtype = dtype or (like.dtype if like is not None else None)
        if isinstance(value, ir.TensorProtocol):
            tensor = value
        elif dtype is not None:
            tensor = ir.Tensor(np.asarray(value).astype(dtype.numpy()), dtype)
        else:
            array = np.asarray(value)
            plain_floats = array.dtype == np.float64 and not hasattr(value, "dtype")
            tensor = ir.Tensor(array.astype(np.float32) if plain_floats else array)
        made = self.add("", "Constant", [], [ir.AttrTensor("value", tensor)]).outputs[0]
        made.type, made.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
        if dtype is None and like is not None:
            return self.CastLike(made, like)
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
        given = {name: value for name, value in (settings or {}).items() if value is not None}
        version = self._version(op_type, domain, frozenset(given))
        definition, formals = (
            schema(op_type, version, domain),
            input_names(op_type, version, domain),
        )
        operands, attributes = list(inputs), []
        for name, value in given.items():
            if name in formals and name not in _attribute_types(definition):
                index = formals.index(name)
                operands += [None] * (index + 1 - len(operands))
                operands[index] = value
            else:
                attributes.append(_attribute(name, value, definition))
        count = outputs or (max(definition.min_output, 1) if definition else 1)
        return self.add(domain, op_type, self._values(operands, definition), attributes, count)

    def add(
        self,
        domain: str,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        attributes: Sequence[ir.Attr],
        outputs: int = 1,
    ) -> ir.Node:
        """Add a node exactly as given."""
        results = [ir.Value(name=self.names.fresh(op_type.lower())) for _ in range(outputs)]
        name, version = self.names.fresh(op_type), self.opsets.setdefault(domain, 1)
        node = ir.Node(
            domain, op_type, inputs, attributes, outputs=results, name=name, version=version
        )
        self.nodes.append(node)
        if self._infer:
            infer_node(node)
        return node

    def _version(self, op_type: str, domain: str, settings: frozenset[str]) -> int:
        if not domain:
            self.opsets[""] = _first_opset(op_type, self.opset, settings)
        return self.opsets.get(domain, 1)

    def _values(
        self, operands: Sequence[Any], definition: onnx.defs.OpSchema | None
    ) -> list[ir.Value | None]:
        if all(x is None or isinstance(x, ir.Value) for x in operands):
            return list(operands)
        formals = _formal_types(definition) or [("", None)]
        kinds = [formals[min(index, len(formals) - 1)] for index in range(len(operands))]
        pairs = list(zip(kinds, operands, strict=True))
        peers = {kind: x for (kind, _), x in pairs if kind and isinstance(x, ir.Value)}
        return [
            x
            if x is None or isinstance(x, ir.Value)
            else self.constant(x, like=peers.get(kind), dtype=only)
            for (kind, only), x in pairs
        ]


@cache
def _first_opset(op_type: str, current: int, settings: frozenset[str]) -> int:
    for version in range(current, max(onnx.defs.onnx_opset_version(), current) + 1):
        found = schema(op_type, version)
        if found and settings <= {*found.attributes, *input_names(op_type, version)}:
            return version
    if found is None:
        ops = (known.name for known in onnx.defs.get_all_schemas())
        raise ShardwrightError(f"ONNX has no op {op_type!r}. {nearest(op_type, ops)}")
    known = [*found.attributes, *input_names(op_type, version)]
    wrong = min(settings - set(known), default=min(settings))
    raise ShardwrightError(f"{op_type} has no setting {wrong!r}. {nearest(wrong, known)}")


@cache
def _formal_types(definition: onnx.defs.OpSchema | None) -> list[tuple[str, ir.DataType | None]]:
    """Each input's type variable, and its type if only one is allowed."""
    found = []
    for formal in definition.inputs if definition else ():
        (first, *others) = formal.types
        name = first.removeprefix("tensor(").removesuffix(")").upper()
        found.append((formal.type_str, None if others else ir.DataType.__members__.get(name)))
    return found


@cache
def _attribute_types(definition: onnx.defs.OpSchema | None) -> dict[str, ir.AttributeType]:
    attributes = definition.attributes if definition else {}
    return {name: ir.AttributeType(a.type.value) for name, a in attributes.items()}


def _attribute(name: str, value: Any, definition: onnx.defs.OpSchema | None) -> ir.Attr:
    kind = _attribute_types(definition).get(name)
    if isinstance(value, ir.Value) and (value := constant(value)) is None:
        raise ShardwrightError(f"{name!r} is an attribute at this opset: give a constant.")
    if isinstance(value, np.ndarray | np.generic):
        value = ir.Tensor(np.asarray(value)) if kind == ir.AttributeType.TENSOR else value.tolist()
    if kind == ir.AttributeType.FLOAT and isinstance(value, int):
        value = float(value)
    return ir.convenience.convert_attribute(name, value, kind)
