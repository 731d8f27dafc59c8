"""Making the implicit broadcasts of StableHLO and CHLO explicit."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from shardwright.formats.stablehlo import dialects
from shardwright.formats.stablehlo.dialects import CHLO, STABLEHLO
from shardwright.graph.builder import Builder
from shardwright.graph.values import dims, ranked
from shardwright.rewriting.rule import Replacement, decline, rule
from shardwright.rules.stablehlo.making import Origin, broadcast, like, setting, size_at

_PLAIN = {
    **dict.fromkeys(("add", "subtract", "multiply", "divide", "remainder", "power"), STABLEHLO),
    **dict.fromkeys(("maximum", "minimum", "atan2", "and", "or", "xor", "complex"), STABLEHLO),
    **dict.fromkeys(("shift_left", "shift_right_arithmetic", "shift_right_logical"), STABLEHLO),
    **dict.fromkeys(("compare", "select"), STABLEHLO),
    **dict.fromkeys(("next_after", "polygamma", "zeta"), CHLO),
}
"""For each `chlo.broadcast_NAME`, the dialect of the op NAME that does not broadcast."""

_UNKNOWN = decline("the rank of an operand is not known")


@rule("select", "clamp", domain=STABLEHLO)
def broadcast_scalars(node: ir.Node, op: Builder) -> Replacement:
    """A scalar condition of `select`, or limit of `clamp`, gets the shape of the result."""
    operands = list(filter(None, node.inputs))
    if (sizes := dims(operands[1])) is None:
        return _UNKNOWN
    if not sizes or all(dims(x) != () for x in operands):
        return None
    origins = [(operands[1], d) for d in range(len(sizes))]
    full = [broadcast(op, x, [], sizes, origins) if dims(x) == () else x for x in operands]
    return like(op, node.op_type, full, node.outputs[0], ranked(node.outputs[0]))


@rule(*(f"broadcast_{name}" for name in _PLAIN), domain=CHLO)
def broadcast_operands(node: ir.Node, op: Builder) -> Replacement:
    """An op of CHLO that broadcasts becomes its plain form, on operands of the result's shape."""
    operands, (result,) = list(filter(None, node.inputs)), node.outputs
    if (sizes := dims(result)) is None or result.dtype is None or None in map(dims, operands):
        return _UNKNOWN
    rank, given = len(sizes), setting(node, "broadcast_dimensions")
    placed = [
        given if given is not None and len(ranked(x)) < rank else range(rank - len(ranked(x)), rank)
        for x in operands
    ]
    origins = [
        None if isinstance(size, int) else _origin(op, operands, placed, along)
        for along, size in enumerate(sizes)
    ]
    full = [
        x if dims(x) == sizes else broadcast(op, x, along, sizes, origins)
        for x, along in zip(operands, placed, strict=True)
    ]
    attributes = {
        key: f"#stablehlo<{kind} {setting(node, key)}>"
        for key, kind in (
            ("comparison_direction", "comparison_direction"),
            ("compare_type", "comparison_type"),
        )
        if key in node.attributes
    }
    name = node.op_type.removeprefix("broadcast_")
    return dialects.build(op, f"{_PLAIN[name]}.{name}", full, [(result.dtype, sizes)], attributes)


def _origin(
    op: Builder, operands: Sequence[ir.Value], placed: Sequence[Sequence[int]], along: int
) -> Origin:
    """A dynamic size of the result: the first of the operands' that is not 1 at run time."""
    own = [(x, list(p).index(along)) for x, p in zip(operands, placed, strict=True) if along in p]
    found: Origin
    found, *others = [(x, d) for x, d in own if ranked(x)[d] != 1] or own[:1]
    for other in others:
        size, one = size_at(op, found), op.constant(np.array(1, np.int32))
        equal = {"comparison_direction": "#stablehlo<comparison_direction EQ>"}
        kind = [(ir.DataType.BOOL, ())]
        (is_one,) = dialects.build(op, "stablehlo.compare", [size, one], kind, equal)
        found = like(op, "select", [is_one, size_at(op, other), size], size, ())
    return found
