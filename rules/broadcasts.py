"""Making every implicit broadcast an explicit Expand."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from shardwright.graph.builder import Builder
from shardwright.graph.nodes import producer
from shardwright.graph.shapes.sizes import BROADCASTING_OPS, broadcast_shapes
from shardwright.graph.values import Dims, dims, ranked
from shardwright.rewriting.passes import rule_set
from shardwright.rewriting.rule import Replacement, decline, rule
from shardwright.rules.stablehlo.broadcasts import broadcast_operands, broadcast_scalars


def _is_static(sizes: Dims | None) -> bool:
    return sizes is not None and all(isinstance(size, int) for size in sizes)


def _shape(value: ir.Value, op: Builder) -> Dims | ir.Value:
    return ranked(value) if _is_static(dims(value)) else op.Shape(value)


def _sources(value: ir.Value) -> frozenset[ir.Value]:
    """The values whose shapes, broadcast together, are this one's, even where none is known."""
    found, seen, pending = set(), set(), [value]
    while pending:
        if (value := pending.pop()) in seen:
            continue
        seen.add(value)
        expand = producer(value, "Expand")
        shape = expand and producer(expand.inputs[1], "Shape")
        if expand and shape and not shape.attributes:
            pending += filter(None, [expand.inputs[0], shape.inputs[0]])
        elif dims(value) != ():
            found.add(value)
    return frozenset(found)


def _agree(a: ir.Value, b: ir.Value) -> bool:
    """Whether two values provably have the same shape."""
    return (dims(a) is not None and dims(a) == dims(b)) or _sources(a) == _sources(b)


def _expand_all(operands: Sequence[ir.Value], op: Builder) -> list[ir.Value]:
    """The operands at their common shape, which is read at run time where it is symbolic."""
    shapes = [sizes for value in operands if (sizes := dims(value)) is not None]
    common = broadcast_shapes(shapes) if len(shapes) == len(operands) else None
    if _is_static(common):
        return [x if dims(x) == common else op.Expand(x, common) for x in operands]
    # Expand broadcasts both ways, so one operand can gather the sizes of all the others.
    first = next((x for x in operands if common is not None and dims(x) == common), None)
    widest = first
    if widest is None:
        first, *others = sorted(operands, key=lambda x: dims(x) == ())
        widest = first
        for other in others:
            if dims(other) != () and not _agree(other, first):
                widest = op.Expand(widest, op.Shape(other))
    shape = op.Shape(widest)
    return [
        widest if x is first else x if _agree(x, widest) else op.Expand(x, shape) for x in operands
    ]


@rule(*BROADCASTING_OPS, once=True)
def expand_operands(node: ir.Node, op: Builder) -> Replacement:
    """Every operand of an elementwise op gets the shape of the result."""
    operands = list(dict.fromkeys(filter(None, node.inputs)))
    if all(_agree(value, operands[0]) for value in operands[1:]):
        return None
    expanded = dict(zip(operands, _expand_all(operands, op), strict=True))
    return op.copy(node, [value and expanded[value] for value in node.inputs]).outputs


@rule("PRelu", once=True)
def expand_slope(node: ir.Node, op: Builder) -> Replacement:
    """The slope gets the shape of the input, which is never broadcast itself."""
    x, slope = filter(None, node.inputs)
    if _agree(x, slope) or _sources(x) < _sources(slope) != {slope}:
        return None
    return op.PRelu(x, op.Expand(slope, _shape(x, op)))


@rule("MatMul", "MatMulInteger", "QLinearMatMul", once=True)
def expand_batch_dims(node: ir.Node, op: Builder) -> Replacement:
    """Both sides of a matrix product get the same batch dimensions."""
    inputs = list(node.inputs)
    second = 3 if node.op_type == "QLinearMatMul" else 1
    a, b = inputs[0], inputs[second]
    left, right = dims(a), dims(b)
    if a is None or b is None or left is None or right is None:
        return decline("the rank of an operand is not known")
    if left[:-2] == right[:-2]:
        return None
    scales = (x for index, x in enumerate(inputs) if x is not None and index not in (0, second))
    if any(dims(scale) not in ((), (1,)) for scale in scales):
        return decline("its scales or zero points are given for each row or column")
    # A vector has no place for batch dimensions until it is a matrix of one row or column.
    a = op.Unsqueeze(a, axes=[0]) if len(left) == 1 else a
    b = op.Unsqueeze(b, axes=[1]) if len(right) == 1 else b
    batch = broadcast_shapes([left[:-2], right[:-2]])
    inputs[0] = a if left[:-2] == batch else _expand_batch(a, b, batch, op)
    inputs[second] = b if right[:-2] == batch else _expand_batch(b, a, batch, op)
    (product,) = op.copy(node, inputs).outputs
    if 1 in (len(left), len(right)):
        return op.Squeeze(product, axes=[len(batch) + (len(right) == 1)])
    return product


def _expand_batch(matrix: ir.Value, other: ir.Value, batch: Dims, op: Builder) -> ir.Value:
    own = ranked(matrix)[-2:]
    tail = own if _is_static(own) else (1, 1)
    if _is_static(batch):
        return op.Expand(matrix, batch + tail)
    leading = op.Slice(op.Shape(other), starts=[0], ends=[len(ranked(other)) - 2])
    return op.Expand(matrix, op.Concat(leading, tail, axis=0))


BROADCAST_RULES = (expand_operands, expand_slope, expand_batch_dims)

legalize_broadcast = rule_set(
    "legalize-broadcast",
    "Make every implicit broadcast an explicit Expand or broadcast_in_dim. "
    "Weights are stored as they were.",
    (*BROADCAST_RULES, broadcast_operands, broadcast_scalars),
)
