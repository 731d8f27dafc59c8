"""Inferring nodes that are alike only once, as those of repeated layers are.

So a size rule may read a node's attributes, and its operands' types, sizes and small contents, but
nothing else.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import onnx_ir as ir

from shardwright.graph.internals import forget, notes
from shardwright.graph.shapes.library import Inferred, attribute_key
from shardwright.graph.values import (
    CONTENTS,
    SMALL,
    WITH_CONTENTS,
    contents,
    dims,
    ranked,
    readable,
)
from shardwright.sharding import sizes as sz

_STRING = ir.DataType.STRING
_PLAIN_ATTRIBUTES = frozenset(ir.AttributeType[n] for n in ("INT", "INTS", "FLOAT", "STRING"))
_MOST_REMEMBERED = 20_000
_remembered: dict[Hashable, tuple[list[tuple[ir.DataType, ir.Shape]], object]] = {}


def node_key(node: ir.Node) -> Hashable:
    """Equal for nodes whose results must be alike; None where that is not cheap to tell."""
    key: list[Hashable] = [node._domain, node._op_type, node._version, len(node._outputs)]
    for name, attribute in node._attributes.data.items():
        if attribute._type not in _PLAIN_ATTRIBUTES or attribute._ref_attr_name is not None:
            return None
        key += name, attribute._value
    for value in node._inputs:
        if value is None:
            key.append(None)
            continue
        if (sizes := dims(value)) is None or (kind := value._type) is None:
            return None
        if (dtype := kind.dtype) is _STRING:
            return None
        data: Hashable = None
        if dtype in WITH_CONTENTS and (known := notes(value).get(CONTENTS)) is not None:
            data = tuple(known.flat)
        elif (tensor := readable(value)) is not None and tensor.nbytes <= SMALL:
            data = (tensor.numpy() if type(tensor) is ir.Tensor else tensor).tobytes()
        key.append((dtype, sizes, data))
    return tuple(key)


def recall(key: Hashable, node: ir.Node) -> bool:
    """Give a node's results what those of an earlier one got, if there was one."""
    if (remembered := _remembered.get(key)) is None:
        return False
    outputs, elements = remembered
    for index, value in enumerate(node._outputs):
        dtype, shape = outputs[index]
        value._type, value._shape = ir.TensorType(dtype), shape
        if dtype in WITH_CONTENTS:
            forget(value, CONTENTS)
    if elements is not None:
        node.outputs[0].meta[CONTENTS] = elements
    return True


def remember(key: Hashable, node: ir.Node, results: Sequence[Inferred]) -> None:
    """Keep a node's results for the next like it, unless they hold an unknown size of their own."""
    elements = notes(node.outputs[0]).get(CONTENTS) if node.outputs else None
    outputs, sizes = [], [] if elements is None else list(elements.flat)
    for value, (kind, _) in zip(node.outputs, results, strict=False):
        if type(kind) is ir.TensorType and value.shape is not None and dims(value) is not None:
            outputs.append((kind.dtype, value.shape.copy(frozen=True)))
            sizes += ranked(value)
    given = {size for value in node.inputs for size in dims(value) or ()}
    if len(outputs) == len(node.outputs) and all(s in given or sz.is_known(s) for s in sizes):
        if len(_remembered) > _MOST_REMEMBERED:
            _remembered.clear()
        _remembered[key] = outputs, elements


def call_key(node: ir.Node) -> Hashable:
    """Equal for calls of one model's function whose results must be alike."""

    def of_attribute(attribute: ir.Attr) -> Hashable:
        # The function may make a shape of a tensor's elements.
        tensor = attribute.value if attribute.type == ir.AttributeType.TENSOR else None
        if tensor is None or tensor.dtype == ir.DataType.STRING or tensor.nbytes > SMALL:
            return attribute_key(attribute)
        return attribute_key(attribute), tensor.tobytes()

    def of_operand(value: ir.Value) -> Hashable:
        known = contents(value)
        return repr(value.type), dims(value), None if known is None else tuple(known.flat)

    operands = [None if value is None else of_operand(value) for value in node.inputs]
    return node.op_identifier(), *operands, *map(of_attribute, node.attributes.values())
