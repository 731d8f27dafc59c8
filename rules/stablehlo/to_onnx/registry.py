"""The table of lowerings, and applying it to a node or to a region."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

import onnx_ir as ir

from shardwright.errors import ShardwrightError
from shardwright.formats.stablehlo.dialects import TYPE, full_name
from shardwright.graph.internals import is_value, notes
from shardwright.graph.values import SHARDING, dims, ranked, shape_of, sharding_of, stored
from shardwright.rules.stablehlo.to_onnx.arrays import expand, rank, unexpanded
from shardwright.rules.stablehlo.to_onnx.emitter import (
    Emitter,
    dtype_of,
    made_by,
    operands,
    uniform,
)
from shardwright.rules.stablehlo.to_onnx.lengths import lengths
from shardwright.sharding import sizes as sz
from shardwright.sharding.hints import HINTS, SOURCE

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Lowering:
    """`function(node, op, *operands)` gives the results of a node, from its lowered operands."""

    function: Callable[..., Any]
    doc: str
    is_elementwise: Callable[[ir.Node], bool]


LOWERINGS: dict[str, Lowering] = {}

_RESHAPES = ("broadcast_in_dim", "broadcast", "reshape", "transpose", "optimization_barrier")
_COLLECTIVES = (
    *("all_gather", "all_reduce", "all_to_all", "collective_broadcast", "collective_permute"),
    *("cross-replica-sum", "reduce_scatter", "manual_computation", "partition_id", "replica_id"),
)


def lowers(
    *names: str,
    doc: str | None = None,
    is_elementwise: Callable[[ir.Node], bool] = lambda node: False,
) -> Callable[[Function], Function]:
    """Register a lowering; a bare name is StableHLO's. Its docstring is its line in the manual."""

    def register(function: Function) -> Function:
        text = doc or (inspect.getdoc(function) or "").split("\n\n")[0].replace("\n", " ")
        for name in names:
            full = name if "." in name else f"stablehlo.{name}"
            LOWERINGS[full] = Lowering(function, text, is_elementwise)
        return function

    return register


def elementwise(*names: str, doc: str | None = None) -> Callable[[Function], Function]:
    """`lowers`, for a function whose operands may broadcast and whose result may be too wide."""
    return lowers(*names, doc=doc, is_elementwise=lambda node: True)


def refuse(node: ir.Node, reason: str) -> NoReturn:
    """Give up on a node. The reason completes a sentence about it."""
    where = f" (at {node.outputs[0].name!r})" if node.outputs else ""
    raise ShardwrightError(f"cannot convert to ONNX: {full_name(node)}{where} {reason}")


def unsupported_type(value: ir.Value) -> str | None:
    """Why a value cannot exist in ONNX, if so."""
    if value.dtype in (ir.DataType.COMPLEX64, ir.DataType.COMPLEX128):
        return (
            "has complex numbers, which onnxruntime lacks. "
            "Keep the real and imaginary parts in two real tensors."
        )
    if value.dtype is None or value.shape is None:
        return f"has the type {value.meta.get(TYPE)}. Use tensors of floats, integers or booleans."
    return None


def result_type(node: ir.Node) -> ir.DataType:
    """The element type that a node declares for its first result."""
    return dtype_of(node.outputs[0])


def lower_node(node: ir.Node, op: Emitter, inputs: Sequence[ir.Value]) -> list[ir.Value]:
    """A node's results in ONNX, with all that the node declares of their shapes."""
    if not node.domain:
        return _standard(node, op, inputs)
    lowering = _lowering(node, inputs)
    shapes = [ranked(value) for value in node.outputs]
    if shapes and all(0 in shape and all(isinstance(n, int) for n in shape) for shape in shapes):
        # onnxruntime refuses empty tensors in many ops.
        zeros = [op.constant(0, like=value) for value in node.outputs]
        return [op.Expand(zero, list(shape)) for zero, shape in zip(zeros, shapes, strict=True)]
    results = _results(lowering, node, op, inputs)
    for result, declared in zip(results, shapes, strict=True):
        inferred = dims(result) or [sz.unknown() for _ in declared]
        pairs = zip(declared, inferred, strict=True)
        result.shape = shape_of(d if isinstance(d, int) else size for d, size in pairs)
    return results


def _standard(node: ir.Node, op: Emitter, inputs: Sequence[ir.Value]) -> list[ir.Value]:
    """An Identity or a Constant, which are all that generic rewrites put in a program."""
    return list(inputs) or [op.constant(stored(node.outputs[0]))]


def _lowering(node: ir.Node, inputs: Sequence[ir.Value]) -> Lowering:
    for value in (*inputs, *node.outputs):
        if problem := unsupported_type(value):
            refuse(node, problem)
    if node.op_type in _COLLECTIVES:
        refuse(
            node,
            "is part of a program for one of several devices. Export the whole computation with "
            "jit and shardings in place of shard_map or pmap.",
        )
    if (lowering := LOWERINGS.get(full_name(node))) is None:
        refuse(node, "has no counterpart there. Export the program without it.")
    return lowering


def _results(
    lowering: Lowering, node: ir.Node, op: Emitter, inputs: Sequence[ir.Value]
) -> list[ir.Value]:
    if not lowering.is_elementwise(node):
        results = lowering.function(node, op, *inputs)
        return [results] if is_value(results) else list(results)
    # ONNX broadcasts by itself, so compute on what was broadcast and expand the result if need be.
    result = op.cast(lowering.function(node, op, *map(unexpanded, inputs)), result_type(node))
    widest = max(inputs, key=lambda x: (rank(x), made_by(x, "Expand") is None))
    if dims(result) == dims(widest):
        return [result]
    if broadcast := made_by(widest, "Expand"):
        return [op.Expand(unexpanded(result), operands(broadcast)[1])]
    sizes = dims(result)
    if sizes is None or (len(sizes) == rank(widest) and 1 not in sizes):
        result.shape = widest.shape  # The same sizes, under other names.
        return [result]
    return [expand(op, result, lengths(op, widest))]


def lowered(op: Emitter, value: ir.Value) -> ir.Value:
    """What a value has become. One from the main graph has been replaced where it is used."""
    return op.lowered.get(value, value)


def annotated(op: Emitter, result: ir.Value, value: ir.Value) -> ir.Value:
    """What a value of a region has become, with that value's annotations."""
    if (sharding := sharding_of(value)) not in (None, sharding_of(result)):
        result = op.Identity(result)
        result.meta[SHARDING] = sharding
    for key in (HINTS, SOURCE):
        if key in notes(value):
            result.meta.setdefault(key, value.meta[key])
    return result


def evaluate(op: Emitter, region: ir.Graph, arguments: Sequence[ir.Value]) -> list[ir.Value]:
    """Lower a region's nodes into the graph in hand, and return its results."""
    op.lowered.update(zip(region.inputs, arguments, strict=True))
    for node in region:
        results = lower_node(node, op, [lowered(op, value) for value in operands(node)])
        for value, result in zip(node.outputs, results, strict=True):
            op.lowered[value] = annotated(op, result, value)
    return [lowered(op, value) for value in region.outputs]


def apply(op: Emitter, region: ir.Graph, arguments: Sequence[ir.Value]) -> list[ir.Value]:
    """Apply a region on scalars to each element of tensors of one shape, or scalars."""
    op.lowered.update(zip(region.inputs, arguments, strict=True))
    for node in region:
        inputs = [lowered(op, value) for value in operands(node)]
        if not node.domain or all(
            dims(x) == dims(v) for x, v in zip(inputs, node.inputs, strict=True)
        ):
            results = lower_node(node, op, inputs)
        elif any(map(dims, (*node.inputs, *node.outputs))):
            refuse(
                node, "makes or reads a tensor in a region on scalars. Use elementwise ops there."
            )
        elif node.op_type in _RESHAPES:
            results = inputs
        elif (lowering := _lowering(node, inputs)).is_elementwise(node):
            results = _results(lowering, node, op, inputs)
        else:
            refuse(node, "stands in a region that is applied to each element. Use select there.")
        op.lowered.update(zip(node.outputs, results, strict=True))
    widest = max(arguments, key=rank)
    results = [lowered(op, value) for value in region.outputs]
    return [x if rank(x) == rank(widest) else expand(op, x, lengths(op, widest)) for x in results]


def source(value: ir.Value) -> ir.Value:
    """The value that one in a region is another name for."""
    while alias := made_by(value, "Identity"):
        value = operands(alias)[0]
    return value


def defined_by(value: ir.Value, *op_types: str) -> ir.Node | None:
    """The node of a region that makes a value, if it is one of these StableHLO ops."""
    node = source(value).producer()
    return node if node is not None and node.domain and node.op_type in op_types else None


def literal(op: Emitter, value: ir.Value) -> Any | None:
    """The number in a scalar constant that a region makes or captures."""
    if node := defined_by(value, "constant"):
        return node.attributes["value"].as_tensor().numpy().flat[0].item()
    return uniform(lowered(op, source(value)))
