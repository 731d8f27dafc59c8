"""Ops that name axes or shapes, restated for examples that are stacked on a new first dimension."""

from __future__ import annotations

import string
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from shardwright.graph.nodes import NotConstant, axis, operand, permutation, setting
from shardwright.graph.values import ranked
from shardwright.ops.reduction import reduced_axes
from shardwright.rules.batching.deriving import default_of
from shardwright.rules.batching.examples import Examples, Held
from shardwright.rules.batching_dims import with_ranges
from shardwright.rules.lengths import Length, lengths, multiplied, reshape, vector

Results = Held | ir.Value | Sequence[ir.Value] | None
Form = Callable[[ir.Node, Examples], Results]

_FORMS: dict[str, tuple[Form, bool]] = {}


def _form(*op_types: str, any_operand: bool = False) -> Callable[[Form], Form]:
    """Register a form. Unless `any_operand`, all operands but the first must be shared."""

    def register(form: Form) -> Form:
        _FORMS.update(dict.fromkeys(op_types, (form, any_operand)))
        return form

    return register


def restated(node: ir.Node, examples: Examples) -> list[Held] | None:
    """A node's results for all examples, if the op has a form here that fits."""
    if node.domain or node.op_type not in _FORMS:
        return None
    form, any_operand = _FORMS[node.op_type]
    if not any_operand and any(value in examples for value in node.inputs[1:]):
        return None
    try:
        results = form(node, examples)
    except NotConstant:
        return None
    if results is None or isinstance(results, Held):
        return results and [results]
    return [Held(results)] if isinstance(results, ir.Value) else list(map(Held, results))


def _again(
    node: ir.Node, examples: Examples, *leading: ir.Value, **settings: Any
) -> Sequence[ir.Value]:
    """The op with its first operands replaced, by default the first by its stack."""
    leading = leading or (examples.stacked(node.inputs[0]),)
    inputs = [*leading, *node.inputs[len(leading) :]]
    given = {**node.attributes, **settings}
    return examples.op.node(node.op_type, inputs, given, outputs=len(node.outputs)).outputs


def _shifted(axes: Sequence[int]) -> list[int]:
    return [index + 1 if index >= 0 else index for index in axes]


def _next_axis(node: ir.Node) -> int:
    given = setting(node, "axis", default_of(node, "axis"))
    if given is None:
        raise NotConstant("axis")
    return _shifted(given if isinstance(given, list) else [given])[0]


@_form("Softmax", "LogSoftmax", "Hardmax", "LayerNormalization", "RMSNormalization")
@_form("LpNormalization", "ArgMax", "ArgMin", "TopK", "Split", "CumSum", "CumProd", "Compress")
@_form("OneHot")
def _along_an_axis(node: ir.Node, examples: Examples) -> Results:
    return _again(node, examples, axis=_next_axis(node))


@_form("SimplifiedLayerNormalization")
def _along_the_last_axes(node: ir.Node, examples: Examples) -> Results:
    return _again(node, examples, axis=axis(node, default=-1) + 1)


@_form("QuantizeLinear", "DequantizeLinear")
def _by_shared_scales(node: ir.Node, examples: Examples) -> Results:
    return None if setting(node, "block_size", 0) else _along_an_axis(node, examples)


@_form("Trilu", "Det")
def _on_the_last_axes(node: ir.Node, examples: Examples) -> Results:
    return _again(node, examples)


@_form("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceSumSquare")
@_form("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp")
def _reduce(node: ir.Node, examples: Examples) -> Results:
    if axes := reduced_axes(node):
        return _again(node, examples, axes=_shifted(axes))
    column = examples.op.Unsqueeze(examples.stacked(node.inputs[0]), axes=[-1])
    return _again(node, examples, column, axes=[-1], keepdims=0)


@_form("Concat", "GatherElements", "ScatterElements", any_operand=True)
def _all_along_an_axis(node: ir.Node, examples: Examples) -> Results:
    return _again(node, examples, *map(examples.stacked, node.inputs), axis=_next_axis(node))


@_form("CastLike", any_operand=True)
def _cast_like(node: ir.Node, examples: Examples) -> Results:
    dtype = node.outputs[0].dtype
    return examples.op.Cast(examples.stacked(node.inputs[0]), to=dtype) if dtype else None


@_form("Transpose")
def _transpose(node: ir.Node, examples: Examples) -> Results:
    return _again(node, examples, perm=[0, *_shifted(permutation(node))])


@_form("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def _reshape(node: ir.Node, examples: Examples) -> Results:
    op, source, sizes = examples.op, node.inputs[0], ranked(node.outputs[0])
    assert source is not None
    target: list[Length] = [size for size in sizes if isinstance(size, int)]
    static = len(target) == len(sizes)
    # End to end along the first axis, the examples lie in memory as they do when stacked.
    if static and target and examples[source].axis == 0:
        target[0] = multiplied(op, [examples.count, target[0]])
        return Held(reshape(op, examples[source].tensor, target), 0)
    stacked = examples.stacked(source)
    if node.op_type in ("Squeeze", "Unsqueeze") and (axes := setting(node, "axes")) is not None:
        return (
            _again(node, examples, axes=_shifted(np.ravel(axes).tolist())) if axes != [] else None
        )
    if static:
        return reshape(op, stacked, [examples.count, *target])
    if node.op_type == "Reshape":
        return _again(node, examples, stacked, op.Concat(examples.count, node.inputs[1], axis=0))
    if node.op_type == "Squeeze":
        return None
    own, cut = examples.lengths(source), axis(node, default=1)
    halves = (multiplied(op, half) for half in (own[:cut], own[cut:]))
    return reshape(op, stacked, [examples.count, *halves])


@_form("Expand")
def _expand(node: ir.Node, examples: Examples) -> Results:
    assert node.inputs[0] is not None
    return _again(node, examples, examples.aligned(node.inputs[0], len(ranked(node.outputs[0]))))


@_form("Tile")
def _tile(node: ir.Node, examples: Examples) -> Results:
    return _again(node, examples, repeats=examples.op.Concat([1], node.inputs[1], axis=0))


@_form("Slice")
def _slice(node: ir.Node, examples: Examples) -> Results:
    if (axes := setting(node, "axes")) is None:
        (count,) = ranked(node.inputs[1])
        if not isinstance(count, int):
            return None
        axes = range(count)
    return _again(node, examples, axes=_shifted(axes))


@_form("Pad")
def _pad(node: ir.Node, examples: Examples) -> Results:
    if (axes := setting(node, "axes")) is not None:
        return _again(node, examples, axes=_shifted(axes))
    op = examples.op
    sides = op.Pad(op.Reshape(node.inputs[1], [2, -1]), [0, 1, 0, 0])
    return _again(node, examples, pads=op.Reshape(sides, [-1]))


@_form("Resize")
def _resize(node: ir.Node, examples: Examples) -> Results:
    """onnxruntime resizes only tensors of certain ranks, so the examples share the first axis."""
    op, source, sizes = examples.op, node.inputs[0], operand(node, 3)
    assert source is not None
    crops = setting(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
    if sizes is None or crops or "axes" in node.attributes:
        return None
    if ranked(source)[0] != ranked(node.outputs[0])[0] or setting(node, "mode") == "cubic":
        return None
    if setting(node, "keep_aspect_ratio_policy", "stretch") != "stretch":
        return None
    merged = examples.merged(source, 0)
    target = vector(op, [lengths(op, merged)[0], op.Slice(sizes, [1], [len(ranked(source))])])
    return Held(_again(node, examples, merged, sizes=target)[0], 0)


@_form("MatMul", any_operand=True)
def _matmul(node: ir.Node, examples: Examples) -> Results:
    op, (a, b) = examples.op, filter(None, node.inputs)
    if b not in examples and len(ranked(b)) <= 2:
        return _again(node, examples)
    rank = max(len(ranked(a)), len(ranked(b)), 2)
    # A vector is a matrix of one row on the left, and of one column on the right.
    row, column = len(ranked(a)) == 1, len(ranked(b)) == 1
    left, right = examples.aligned(a, rank), examples.aligned(b, rank - column)
    left = op.Unsqueeze(left, axes=[0]) if row and a not in examples else left
    product = op.MatMul(left, op.Unsqueeze(right, axes=[-1]) if column else right)
    added = [-2] * row + [-1] * column
    return op.Squeeze(product, axes=added) if added else product


@_form("Einsum", any_operand=True)
def _einsum(node: ir.Node, examples: Examples) -> Results:
    equation = setting(node, "equation")
    given, arrow, result = equation.partition("->")
    new = next((letter for letter in string.ascii_letters if letter not in equation), None)
    if new is None or not arrow:
        return None
    operands, terms = list(filter(None, node.inputs)), given.split(",")
    terms = [new * (x in examples) + term for x, term in zip(operands, terms, strict=True)]
    inputs = (examples.stacked(x) if x in examples else x for x in operands)
    return _again(node, examples, *inputs, equation=f"{','.join(terms)}->{new}{result}")


@_form("Gather", any_operand=True)
def _gather(node: ir.Node, examples: Examples) -> Results:
    op, (data, indices), along = examples.op, filter(None, node.inputs), axis(node)
    if indices not in examples:
        return _again(node, examples, axis=along + 1)
    if data not in examples:
        return examples.moved(_again(node, examples, data, examples.stacked(indices))[0], along, 0)
    vectors = op.Unsqueeze(examples.stacked(indices), axes=[-1])
    if vectors.dtype != ir.DataType.INT64:
        vectors = op.Cast(vectors, to=ir.DataType.INT64)
    rows = op.GatherND(examples.moved(examples.stacked(data), along + 1, 1), vectors, batch_dims=1)
    if not along or not (count := len(ranked(indices))):
        return rows
    first, rest = 1 + count, range(1 + count + along, len(ranked(rows)))
    return op.Transpose(rows, perm=[0, *range(first, first + along), *range(1, first), *rest])


@_form("GatherND", any_operand=True)
def _gather_nd(node: ir.Node, examples: Examples) -> Results:
    (data, indices), batch = filter(None, node.inputs), setting(node, "batch_dims", 0)
    if data not in examples and not batch:
        return _again(node, examples, data, examples.stacked(indices))
    return _again(node, examples, *map(examples.stacked, node.inputs), batch_dims=batch + 1)


@_form("ScatterND", any_operand=True)
def _scatter_nd(node: ir.Node, examples: Examples) -> Results:
    """ScatterND has no `batch_dims`, so here the batching dimension has to be a range."""
    data, indices, updates = map(examples.stacked, node.inputs)
    return _again(node, examples, data, with_ranges(indices, 1, examples.op), updates)
