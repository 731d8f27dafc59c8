"""Matrix products."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from shardwright.graph.nodes import setting
from shardwright.rules.stablehlo.from_onnx.emitter import Hlo, dtype, rank, shape
from shardwright.rules.stablehlo.from_onnx.registry import raises


@raises("MatMul")
def matmul(node: ir.Node, h: Hlo, a: ir.Value, b: ir.Value) -> ir.Value:
    """`dot_general`."""
    if rank(a) == 1 or rank(b) <= 2:
        return h.dot(a, b, ([rank(a) - 1], [max(rank(b) - 2, 0)]))
    batch = np.broadcast_shapes(shape(a)[:-2], shape(b)[:-2])
    a, b = (h.broadcast(x, (*batch, *shape(x)[-2:])) for x in (a, b))
    leading = range(len(batch))
    return h.dot(a, b, ([len(batch) + 1], [len(batch)]), (leading, leading))


@raises("Gemm")
def gemm(node: ir.Node, h: Hlo, a: ir.Value, b: ir.Value, c: ir.Value | None = None) -> ir.Value:
    """`dot_general`."""

    def scaled(x: ir.Value, name: str) -> ir.Value:
        if (factor := setting(node, name, 1.0)) == 1:
            return x
        return h.multiply(h.convert(x, ir.DataType.DOUBLE) if dtype(x).is_integer() else x, factor)

    inner = [0 if setting(node, "transA", 0) else 1], [1 if setting(node, "transB", 0) else 0]
    product = scaled(h.dot(a, b, inner), "alpha")
    if c is None or setting(node, "beta", 1.0) == 0:
        return product
    bias = scaled(c, "beta")
    kind = dtype(bias) if dtype(product).is_integer() else dtype(product)
    return h.add(h.convert(product, kind), h.convert(bias, kind))


Term = tuple[ir.Value, list[str]]
"""An operand of an Einsum, with a label for each dimension."""


def _labels(text: str, count: int) -> list[str]:
    """The labels of `count` dimensions. Those of an ellipsis are numbers, counted from its end."""
    before, dots, after = text.partition("...")
    hidden = count - len(before) - len(after) if dots else 0
    return [*before, *map(str, reversed(range(hidden))), *after]


def _summed(h: Hlo, term: Term, needed: set[str]) -> Term:
    """A term without the labels that nothing else has, and with each of the others once."""
    x, labels = term
    repeats = [d for d, label in enumerate(labels) if labels.index(label) != d]
    for d in repeats:
        first = h.iota(shape(x), labels.index(labels[d]))
        x = h.select(h.compare(first, "EQ", h.iota(shape(x), d)), x, 0)
    gone = [d for d, label in enumerate(labels) if d in repeats or label not in needed]
    return h.reduce("add", x, gone), [label for d, label in enumerate(labels) if d not in gone]


def _product(h: Hlo, left: Term, right: Term, needed: set[str]) -> Term:
    (a, a_labels), (b, b_labels) = left, right
    shared = [label for label in a_labels if label in b_labels]
    batch = [label for label in shared if label in needed]

    def axes(labels: list[str]) -> tuple[list[int], list[int]]:
        return list(map(a_labels.index, labels)), list(map(b_labels.index, labels))

    result = h.dot(a, b, axes([label for label in shared if label not in needed]), axes(batch))
    return result, batch + [label for label in a_labels + b_labels if label not in shared]


@raises("Einsum")
def einsum(node: ir.Node, h: Hlo, *operands: ir.Value) -> ir.Value:
    """`dot_general` for each pair of operands, from the left."""
    given, arrow, wanted = setting(node, "equation").replace(" ", "").partition("->")
    if not arrow:
        wanted = "..." + "".join(sorted(c for c in given if c.isalpha() and given.count(c) == 1))
    output = _labels(wanted, rank(node.outputs[0]))
    terms = [(x, _labels(t, rank(x))) for x, t in zip(operands, given.split(","), strict=True)]
    sizes = {k: n for x, labels in terms for k, n in zip(labels, shape(x), strict=True) if n != 1}
    terms = [(h.broadcast(x, [sizes.get(k, 1) for k in labels]), labels) for x, labels in terms]
    result, *rest = terms
    while rest:
        other = rest.pop(0)
        later = {*output, *(label for _, labels in rest for label in labels)}
        left, right = (
            _summed(h, result, {*later, *other[1]}),
            _summed(h, other, {*later, *result[1]}),
        )
        result = _product(h, left, right, later)
    x, labels = _summed(h, result, set(output))
    return h.transpose(x, [labels.index(label) for label in output])
