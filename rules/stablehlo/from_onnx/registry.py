"""The table of the ONNX ops that can be raised, and the checks that all of them share."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from shardwright.graph.builder import Builder
from shardwright.graph.editing import is_used
from shardwright.graph.values import describe, dims
from shardwright.rules.opsets.form import Blocked
from shardwright.rules.stablehlo.from_onnx.emitter import FLOAT, Hlo, dtype, shape

Build = Callable[..., ir.Value | Sequence[ir.Value]]
"""Takes the node, an `Hlo`, and the node's operands, of which absent ones are None."""

_HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_TYPES = frozenset(
    (
        *(ir.DataType.BOOL, *_HALVES, FLOAT, ir.DataType.DOUBLE),
        *(ir.DataType[f"{sign}INT{bits}"] for sign in ("", "U") for bits in (8, 16, 32, 64)),
    )
)


@dataclass(frozen=True)
class Raising:
    """How an op becomes StableHLO, and the manual's words for that."""

    build: Build
    doc: str
    wide: bool = False
    """Whether 16-bit floats are computed in float32, as a long sum or a chain of steps needs."""


RAISINGS: dict[str, Raising] = {}


def raises(*op_types: str, wide: bool = False) -> Callable[[Build], Build]:
    """Register the function that raises these ops. Its docstring is their row in the manual."""

    def register(build: Build) -> Build:
        raising = Raising(build, (inspect.getdoc(build) or "").removesuffix("."), wide)
        RAISINGS.update(dict.fromkeys(op_types, raising))
        return build

    return register


def result_shape(node: ir.Node) -> tuple[int, ...]:
    """The inferred sizes of a node's first result."""
    return shape(node.outputs[0])


def is_static(value: ir.Value) -> bool:
    """Whether a value is a tensor whose type and sizes are all known."""
    sizes = dims(value)
    return value.dtype is not None and sizes is not None and all(type(n) is int for n in sizes)


def type_problem(value: ir.Value) -> str | None:
    """Why a value's type cannot be raised, if it is known and cannot."""
    if value.type is not None and not isinstance(value.type, ir.TensorType):
        return "sequences and optionals are not supported"
    if value.dtype is not None and value.dtype not in _TYPES:
        return f"{value.dtype.name.lower()} tensors are not supported"
    return None


def raise_node(node: ir.Node, op: Builder) -> list[ir.Value | None] | None:
    """A node's results in StableHLO. None if an earlier node is in the way. Raises `Blocked`."""
    operands = [value for value in node.inputs if value is not None]
    wanted = [value for value in node.outputs if is_used(value)]
    if problem := next(filter(None, map(type_problem, [*operands, *wanted])), None):
        raise Blocked(problem)
    if not all(map(is_static, operands)):
        return None
    if not all(map(is_static, [value for value in node.outputs[:1] if value.name] + wanted)):
        raise Blocked("the size of its result is not known before run time")
    raising, h = RAISINGS[node.op_type], Hlo(op)
    given = [
        h.convert(x, FLOAT) if raising.wide and x is not None and x.dtype in _HALVES else x
        for x in node.inputs
    ]
    built = raising.build(node, h, *given)
    results = [built] if isinstance(built, ir.Value) else list(built)
    if any(map(is_used, node.outputs[len(results) :])):
        raise Blocked("only its first result is supported")
    pairs = zip(node.outputs, results, strict=False)
    return [_fitted(new, old, h) if old in wanted else None for old, new in pairs]


def _fitted(new: ir.Value, old: ir.Value, h: Hlo) -> ir.Value:
    if shape(new) != shape(old):
        raise Blocked(f"its result would be {describe(new)}, not {describe(old)}")
    return h.convert(new, dtype(old))
