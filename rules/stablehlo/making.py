"""What rules from StableHLO to StableHLO share. Importing this needs no jax."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from shardwright.formats.stablehlo import dialects
from shardwright.formats.stablehlo.dialects import STABLEHLO
from shardwright.graph.builder import Builder
from shardwright.graph.nodes import all_nodes
from shardwright.graph.values import sharding_of
from shardwright.sharding.sizes import Size

Origin = tuple[ir.Value, int] | ir.Value
"""Where a dynamic size is found at run time: a dimension of a value, or an int32 scalar."""

_INDEX = ir.DataType.INT32


def setting(node: ir.Node, name: str, default: Any = None) -> Any:
    """An attribute's value. Only a model that jax has read gets here."""
    from shardwright.formats.stablehlo.attributes import option

    return option(node, name, default)


def maker(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """The StableHLO op that makes a value, unless looking past it would lose a sharding."""
    node = None if value is None or sharding_of(value) else value.producer()
    return (
        node if node is not None and node.domain == STABLEHLO and node.op_type in op_types else None
    )


def like(
    op: Builder,
    name: str,
    operands: Sequence[ir.Value],
    typed: ir.Value,
    sizes: Sequence[Size],
    **attributes: Any,
) -> ir.Value:
    """An op with one result, of these sizes and of the element type of `typed`."""
    assert typed.dtype is not None
    return dialects.build(op, f"stablehlo.{name}", operands, [(typed.dtype, sizes)], attributes)[0]


def size_at(op: Builder, origin: Origin) -> ir.Value:
    """A size as an int32 scalar."""
    if isinstance(origin, ir.Value):
        return origin
    value, dimension = origin
    given = {"dimension": dimension}
    return dialects.build(op, "stablehlo.get_dimension_size", [value], [(_INDEX, ())], given)[0]


def _shape(op: Builder, sizes: Sequence[Size], origins: Sequence[Origin | None]) -> ir.Value | None:
    """The sizes as a tensor, unless they are all static."""
    if all(isinstance(size, int) for size in sizes):
        return None
    pieces = []
    for index, size in enumerate(sizes):
        if isinstance(size, int):
            pieces.append(op.constant(np.array([size], np.int32)))
        else:
            origin = origins[index]
            assert origin is not None
            scalar = size_at(op, origin)
            pieces.append(like(op, "reshape", [scalar], scalar, [1]))
    return like(op, "concatenate", pieces, pieces[0], [len(sizes)], dimension=0)


def broadcast(
    op: Builder,
    x: ir.Value,
    placed: Iterable[int],
    sizes: Sequence[Size],
    origins: Sequence[Origin | None],
) -> ir.Value:
    """A value at these sizes, with its own dimensions at `placed`."""
    along = list(placed)
    if (shape := _shape(op, sizes, origins)) is None:
        return like(op, "broadcast_in_dim", [x], x, sizes, broadcast_dimensions=along)
    return like(op, "dynamic_broadcast_in_dim", [x, shape], x, sizes, broadcast_dimensions=along)


def iota(
    op: Builder, typed: ir.Value, sizes: Sequence[Size], along: int, origins: Sequence[Origin]
) -> ir.Value:
    """A tensor that counts along one dimension."""
    if (shape := _shape(op, sizes, origins)) is None:
        return like(op, "iota", [], typed, sizes, iota_dimension=along)
    return like(op, "dynamic_iota", [shape], typed, sizes, iota_dimension=along)


def standardize_constants(model: ir.Model) -> None:
    """Make standard Constants of a program's own, so that they count as weights, not as ops.

    The writer turns them back.
    """
    for node in all_nodes(model):
        is_plain = (node.domain, node.op_type, len(node.attributes)) == (STABLEHLO, "constant", 1)
        if is_plain and node.attributes["value"].type == ir.AttributeType.TENSOR:
            node.domain, node.op_type, node.version = "", "Constant", dialects.OPSET
