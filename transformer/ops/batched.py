"""Ops that need some dimensions whole, and treat each position in the others alike."""

from __future__ import annotations

import onnx_ir as ir

from shardwright.graph.nodes import axis, opset, setting
from shardwright.graph.values import dims, ranked
from shardwright.ops.elementwise import elementwise
from shardwright.ops.factors import FactorRule, signature
from shardwright.ops.registry import factors
from shardwright.ops.slicing import with_entry

_ML = "ai.onnx.ml"

elementwise("Binarizer", "LabelEncoder", "CategoryMapper", domain=_ML)


def _leading(node: ir.Node, count: int) -> FactorRule:
    """The rule in which the first operand and all results start with the same dimensions."""
    source, *results = (
        [*range(count), *[None] * (len(dims(value) or ()) - count)]
        for value in (node.inputs[0], *node.outputs)
    )
    return signature(node, [source], results)


def _all_but(node: ir.Node, along: int) -> FactorRule:
    entries = with_entry(len(ranked(node.inputs[0])), along, None)
    return signature(node, [entries], [entries])


@factors("Det")
def determinant(node: ir.Node) -> FactorRule:
    return _leading(node, len(ranked(node.outputs[0])))


@factors("STFT")
def short_time_fourier(node: ir.Node) -> FactorRule:
    return _leading(node, 1)


@factors("DFT")
def fourier(node: ir.Node) -> FactorRule:
    rank = len(ranked(node.inputs[0]))
    entries = with_entry(rank, axis(node, default=1 if opset(node) < 20 else -2), None)
    entries[-1] = None
    return signature(node, [entries], [entries])


@factors("Compress")
def compress(node: ir.Node) -> FactorRule | None:
    return None if setting(node, "axis") is None else _all_but(node, axis(node))


@factors("TfIdfVectorizer")
@factors("LinearClassifier", "LinearRegressor", "SVMClassifier", "SVMRegressor", domain=_ML)
@factors("TreeEnsemble", "TreeEnsembleClassifier", "TreeEnsembleRegressor", domain=_ML)
@factors("Scaler", "Imputer", "Normalizer", "ArrayFeatureExtractor", domain=_ML)
def row_by_row(node: ir.Node) -> FactorRule | None:
    """A vector is one sample, and a matrix has one in each row."""
    return _leading(node, 1) if len(ranked(node.inputs[0])) > 1 else None


@factors("OneHotEncoder", domain=_ML)
def one_hot_encoder(node: ir.Node) -> FactorRule:
    return _leading(node, len(ranked(node.inputs[0])))
