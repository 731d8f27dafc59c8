"""Layout ops that do nothing, or that two in a row could do as one."""

from __future__ import annotations

import onnx_ir as ir

from shardwright.formats.stablehlo.dialects import STABLEHLO, TYPE
from shardwright.graph.builder import Builder
from shardwright.graph.internals import use_count
from shardwright.graph.nodes import axis, operand, permutation, producer, setting
from shardwright.graph.values import Dims, constant, contents, dims, ranked, sharding_of
from shardwright.rewriting.rule import Replacement, rule

RESHAPES = ("Reshape", "Squeeze", "Unsqueeze", "Flatten")

_MOST_NESTED = 8
"""Operands of a Concat that joins the next. Without a limit, a long chain takes quadratic time."""


def inner(node: ir.Node, *op_types: str) -> ir.Node | None:
    """The node that makes the first operand, unless merging the two would lose a sharding."""
    found = producer(node.inputs[0], *op_types)
    return found if found is not None and sharding_of(found.outputs[0]) is None else None


def _keeps_shape(node: ir.Node) -> bool:
    return (sizes := dims(node.inputs[0])) is not None and sizes == dims(node.outputs[0])


@rule("Identity", "Concat", "Split", "Sum", "Mean", "Max", "Min")
def drop_copy(node: ir.Node, op: Builder) -> Replacement:
    """One operand in, the same one out."""
    alone = len(node.outputs) == 1 and (len(node.inputs) == 1 or node.op_type == "Split")
    return node.inputs[0] if alone else None


@rule(*RESHAPES, "Expand", "Tile", "Slice")
def drop_same_shape(node: ir.Node, op: Builder) -> Replacement:
    """A change of shape that leaves the shape as it was."""
    if not _keeps_shape(node):
        return None
    reverses = node.op_type == "Slice" and min(setting(node, "steps") or [1]) < 0
    return None if reverses else node.inputs[0]


@rule("reshape", "convert", "transpose", "broadcast_in_dim", domain=STABLEHLO)
def drop_same_type(node: ir.Node, op: Builder) -> Replacement:
    """The same, for StableHLO."""
    x, order = node.inputs[0], setting(node, "permutation", setting(node, "broadcast_dimensions"))
    in_order = order is None or (isinstance(order, list) and order == sorted(order))
    if x is None or x.dtype is None or x.dtype != node.outputs[0].dtype:
        return None
    plain = TYPE not in x.meta and TYPE not in node.outputs[0].meta
    unannotated = len(node.attributes) == (order is not None)
    return x if in_order and plain and unannotated and _keeps_shape(node) else None


@rule("Pad")
def drop_empty_padding(node: ir.Node, op: Builder) -> Replacement:
    """Padding by nothing."""
    pads = setting(node, "pads")
    return node.inputs[0] if pads is not None and not any(pads) else None


@rule("Concat")
def flatten_concat(node: ir.Node, op: Builder) -> Replacement:
    """Empty operands go, and a Concat that only this one reads gives its operands to it."""
    if dims(node.inputs[0]) is None:
        return None
    along, operands = axis(node), list[ir.Value | None]()
    for value in filter(None, node.inputs):
        sizes, nested = dims(value), producer(value, "Concat")
        if sizes is not None and sizes[along:][:1] == (0,):
            continue
        private = use_count(value) == 1 and not value.is_graph_output()
        if nested is None or not private or sharding_of(value) or dims(nested.inputs[0]) is None:
            operands.append(value)
        else:
            joins = axis(nested) == along and len(nested.inputs) <= _MOST_NESTED
            operands += nested.inputs if joins else [value]
    if not operands or operands == list(node.inputs):
        return None
    return op.Concat(*operands, axis=along)


@rule("Transpose")
def merge_transposes(node: ir.Node, op: Builder) -> Replacement:
    """Two transposes in a row become one, and one that moves nothing goes."""
    first = inner(node, "Transpose")
    if any(n and "perm" not in n.attributes and dims(n.inputs[0]) is None for n in (node, first)):
        return None
    order = permutation(node)
    if first is not None:
        order = [permutation(first)[index] for index in order]
    source = (first or node).inputs[0]
    if order == sorted(order):
        return source
    return None if first is None else op.Transpose(source, perm=order)


def _constant_target(source: Dims | None, result: Dims | None) -> list[int] | None:
    """A Reshape's target that is right for all sizes: 0 copies a size, and -1 takes the rest."""
    if result is None or 0 in result:
        return None
    target = [
        size if isinstance(size, int) else 0 if (source or ())[i : i + 1] == (size,) else -1
        for i, size in enumerate(result)
    ]
    # The rest cannot be worked out beside a size that may be 0.
    return target if -1 not in target or (target.count(-1) == 1 and 0 not in target) else None


@rule("Reshape")
def fix_target(node: ir.Node, op: Builder) -> Replacement:
    """A computed target becomes a constant one, where 0 and -1 can stand for its symbolic sizes."""
    x, target = node.inputs[0], operand(node, 1)
    if target is None or constant(target) is not None:
        return None
    fixed = _constant_target(dims(x), dims(node.outputs[0]))
    return None if fixed is None else op.Reshape(x, fixed)


@rule(*RESHAPES)
def merge_reshapes(node: ir.Node, op: Builder) -> Replacement:
    """Two changes of shape in a row become one, or none."""
    if (first := inner(node, *RESHAPES)) is None:
        return None
    x, result = first.inputs[0], dims(node.outputs[0])
    if result is not None and dims(x) == result:
        return x
    if node.op_type == first.op_type == "Unsqueeze" and result is not None:
        outer = {index % len(result) for index in setting(node, "axes")}
        kept = [index for index in range(len(result)) if index not in outer]
        return op.Unsqueeze(x, axes=sorted(outer | {kept[i] for i in setting(first, "axes")}))
    if (fixed := _constant_target(dims(x), result)) is not None:
        return op.Reshape(x, fixed)
    if node.op_type != "Reshape" or (target := operand(node, 1)) is None:
        return None
    known = contents(target)
    if known is not None and all(isinstance(size, int) and size for size in known.flat):
        return op.Reshape(x, target)
    return op.Reshape(x, target, allowzero=1) if setting(node, "allowzero") else None


@rule("Slice")
def merge_slices(node: ir.Node, op: Builder) -> Replacement:
    """Two slices in a row, along different axes, become one."""
    first = inner(node, "Slice")
    if first is None or dims(node.inputs[0]) is None or use_count(first.outputs[0]) > 1:
        return None
    rank, merged = len(ranked(node.inputs[0])), dict[str, list[int]]()
    for part in (first, node):
        count = len(setting(part, "starts"))
        defaults = {"starts": None, "ends": None, "axes": range(count), "steps": [1] * count}
        for name, default in defaults.items():
            merged.setdefault(name, []).extend(setting(part, name, default))
    merged["axes"] = [index % rank for index in merged["axes"]]
    if len(set(merged["axes"])) < len(merged["axes"]):
        return None
    if set(merged["steps"]) == {1}:
        del merged["steps"]
    return op.node("Slice", [first.inputs[0]], merged).outputs


RULES = (
    *(drop_copy, drop_same_shape, drop_same_type, drop_empty_padding, flatten_concat),
    *(merge_transposes, merge_reshapes, fix_target, merge_slices),
)
