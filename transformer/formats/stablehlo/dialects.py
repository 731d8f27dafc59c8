"""How an MLIR program looks in the IR.

The op `stablehlo.add` is a node of domain `stablehlo` and type `add`; `chlo` and `sdy` likewise.
A function is an `ir.Function` of domain `CALLS`, and a call is a node that names it. A standard
`Identity` stands where MLIR uses one value twice and the IR needs two; it is never written.

An `i64` attribute is an INT, an `array<i64>` is INTS, dense elements are a TENSOR, and any other
attribute is a STRING of its MLIR text. An op's regions are the GRAPHS attribute `REGIONS`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from shardwright.graph.builder import Builder
from shardwright.graph.promotion import is_tensor
from shardwright.graph.shapes.inference import DECLARED_DOMAINS
from shardwright.graph.values import shape_of
from shardwright.sharding.sizes import Size

STABLEHLO, CHLO, SDY, CALLS = "stablehlo", "chlo", "sdy", "func"
DECLARED_DOMAINS.update((STABLEHLO, CHLO, SDY, CALLS))

OPSET, IR_VERSION = 21, 10
"""The standard opset of a program in the IR, and of its lowering unless an op needs a later one."""

REGIONS = "regions"

# Keys in `meta`. Attributes there are dicts from names to MLIR text. Clones share them, so put a
# new dict in place of one that should change.
ATTRIBUTES = "mlir.attributes"  # of a function's graph, or of one of its arguments
RESULT_ATTRIBUTES = "mlir.result_attributes"  # of a function's graph: one dict for each result
MODULE_ATTRIBUTES = "mlir.module_attributes"  # of the main graph
DECLARATIONS = "mlir.declarations"  # of the main graph: the text of meshes and the like
TYPE = "mlir.type"  # of a value: its type's text, if that is more than a dtype and a shape

RESULT_NAME = "jax.result_info"


def is_stablehlo(model: ir.Model) -> bool:
    """Whether a model's nodes are StableHLO ops, as opposed to ONNX ones."""
    return STABLEHLO in model.opset_imports


def full_name(node: ir.Node) -> str:
    """An op's name as MLIR prints it."""
    return f"{node.domain}.{node.op_type}"


def result_name(label: str, index: int, count: int) -> str:
    """The name of a result whose `RESULT_NAME` is `label`. Older JAX wrote only `['logits']`."""
    if label:
        return f"result{label}" if label[0] == "[" else label
    return "result" if count == 1 else f"result[{index}]"


def attribute(name: str, value: Any) -> ir.Attr:
    """An attribute from an int, a bool, a list of ints, an array, graphs, or MLIR text."""
    if name == REGIONS:
        return ir.AttrGraphs(name, value)
    match value:
        case bool():
            return ir.AttrString(name, str(value).lower())
        case int():
            return ir.AttrInt64(name, value)
        case str():
            return ir.AttrString(name, value)
        case np.ndarray():
            return ir.AttrTensor(name, ir.Tensor(value))
        case _ if is_tensor(value):
            return ir.AttrTensor(name, value)
    return ir.AttrInt64s(name, [int(number) for number in value])


def build(
    op: Builder,
    name: str,
    operands: Sequence[ir.Value],
    results: Sequence[tuple[ir.DataType, Sequence[Size]]],
    attributes: Mapping[str, Any] | None = None,
) -> Sequence[ir.Value]:
    """Add an op such as `stablehlo.add`, given the dtype and sizes of each of its results."""
    domain, op_type = name.split(".", 1)
    given = [attribute(key, value) for key, value in (attributes or {}).items()]
    node = op.add(domain, op_type, operands, given, len(results))
    for value, (dtype, sizes) in zip(node.outputs, results, strict=True):
        value.type, value.shape = ir.TensorType(dtype), shape_of(sizes)
    return node.outputs
