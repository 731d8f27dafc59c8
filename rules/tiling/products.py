"""Products over axes that are (count, size) pairs. A contraction is summed over both."""

from __future__ import annotations

import string
from collections import defaultdict
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from shardwright.errors import ShardwrightError
from shardwright.graph.builder import Builder
from shardwright.graph.nodes import operand, setting
from shardwright.graph.values import SHARDING, ranked, sharding_of
from shardwright.ops.factors import Label
from shardwright.rewriting.rule import Replacement, Rule, rule
from shardwright.rules.lengths import Length, lengths, multiplied, reshape
from shardwright.rules.tiling.choosing import PRODUCTS, Product, Tiled
from shardwright.sharding import regrouping
from shardwright.sharding.layout import Layout
from shardwright.sharding.tensor import Sharding

Tiles = Mapping[Label, int]
"""The size of a tile, for each factor that becomes a pair."""

_SUMMABLE = {ir.DataType[n] for n in ("FLOAT", "FLOAT16", "BFLOAT16", "DOUBLE", "INT32", "INT64")}
"""The types in which onnxruntime can run an Einsum."""


def tiling_rule(weights: Sequence[Tiled]) -> Rule:
    """The rule that tiles each product that reads one of these weights."""
    plans: dict[ir.Node, tuple[Product, dict[Label, int]]] = {}
    for weight in weights:
        for product, _, labels in weight.readings:
            node = product.node
            if node.outputs[0].dtype not in _SUMMABLE:
                raise ShardwrightError(
                    f"onnxruntime has no Einsum for the type of {weight.value.name}. Leave it out."
                )
            _, tiles = plans.setdefault(node, (product, {}))
            for axis, label in enumerate(labels):
                size, before = weight.tile[axis], tiles.get(label, 1)
                if 1 not in (size, before) and size != before:
                    raise ShardwrightError(
                        f"{node.name or node.outputs[0].name} contracts an axis with tiles of "
                        f"{before} on one side and {size} on the other. Give both one size."
                    )
                if not product.is_batch(label):
                    tiles[label] = max(size, before)

    @rule(*PRODUCTS, once=True)
    def tile_product(node: ir.Node, op: Builder) -> Replacement:
        return _finish(node, _tiled(*plans[node], op), op) if node in plans else None

    return tile_product


def _tiled(product: Product, tiles: Tiles, op: Builder) -> ir.Value:
    letters = iter(string.ascii_letters)
    counts, sizes = (defaultdict[Label, str](lambda: next(letters)) for _ in range(2))

    def spelled(label: Label) -> str:
        return counts[label] + (sizes[label] if label in tiles else "")

    result = product.node.outputs[0]
    wide = {label for label, n in zip(product.result, ranked(result), strict=True) if n != 1}
    operands, terms = [], []
    for value, labels in zip(filter(None, product.node.inputs), product.operands, strict=False):
        operands.append(_in_tiles(value, labels, tiles, op))
        # Einsum does not broadcast a named dimension: one of size 1 is summed away instead.
        pairs = zip(labels, ranked(value), strict=True)
        terms.append(
            "".join(next(letters) if n == 1 and f in wide else spelled(f) for f, n in pairs)
        )
    equation = f"{','.join(terms)}->{''.join(map(spelled, product.result))}"
    summed = op.Einsum(*operands, equation=equation)
    if not tiles.keys() & set(product.result):
        return summed
    found = iter(lengths(op, summed))
    joined = [
        multiplied(op, [next(found), next(found) if f in tiles else 1]) for f in product.result
    ]
    return reshape(op, summed, joined)


def _in_tiles(value: ir.Value, labels: Sequence[Label], tiles: Tiles, op: Builder) -> ir.Value:
    if not tiles.keys() & set(labels):
        return value
    target: list[Length] = []
    for label, length in zip(labels, lengths(op, value), strict=True):
        if (size := tiles.get(label)) is None:
            target.append(length)
        else:
            target += [length // size if isinstance(length, int) else op.Div(length, size), size]
    tiled = reshape(op, value, target)
    if (sharding := _carried(value, labels, tiles)) is not None:
        tiled.meta[SHARDING] = sharding
    return tiled


def _carried(value: ir.Value, labels: Sequence[Label], tiles: Tiles) -> Sharding | None:
    """A value's sharding once it is in tiles: a split axis is split on its count."""
    if (sharding := sharding_of(value)) is None or sharding.open or sharding.unreduced:
        return None
    layouts: list[Layout] = []
    for label, layout, length in zip(labels, sharding.dims, ranked(value), strict=True):
        sizes = (length // tiles[label], tiles[label]) if label in tiles else (length,)
        if (pieces := regrouping.divide(layout, sizes)) is None:
            return None
        layouts += pieces
    return Sharding(tuple(layouts))


def _finish(node: ir.Node, product: ir.Value, op: Builder) -> ir.Value:
    """What a Gemm does after its product."""
    alpha, beta, bias = setting(node, "alpha", 1), setting(node, "beta", 1), operand(node, 2)
    if alpha != 1:
        product = op.Mul(product, op.constant(alpha, like=product))
    if bias is None or beta == 0:
        return product
    return op.Add(product, bias if beta == 1 else op.Mul(bias, op.constant(beta, like=bias)))
