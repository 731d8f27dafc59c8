"""Fused attention and rotary embeddings, the standard's and onnxruntime's.

Query heads are the factors `kv` × `group`. A device so holds whole groups, or part of one group
with a copy of its KV head, and never a share that straddles groups.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from shardwright.graph.nodes import operand, setting
from shardwright.graph.shapes.contrib import MICROSOFT, heads_of
from shardwright.graph.values import dims, ranked
from shardwright.ops.factors import Entry, FactorRule, Label, Layouts, Parts, signature
from shardwright.ops.local import Local
from shardwright.ops.registry import factors, local_form
from shardwright.sharding import sizes as sz
from shardwright.sharding.coverage import axes_of
from shardwright.sharding.layout import WHOLE
from shardwright.sharding.mesh import places
from shardwright.sharding.sizes import Size

Axes = Sequence[Entry] | None

_HEADS = ("kv", "group")
_QUERIES, _KEYS, _VALUES = (*_HEADS, "key"), ("kv", "key"), ("kv", "value")
_PACKED = Parts.of([_QUERIES, _KEYS, _VALUES])
_OUTPUT: Axes = ("batch", "seq", (*_HEADS, "value"))
_CACHE: Axes = ("batch", "kv", None, None)
_SCORES: tuple[Entry, ...] = ("batch", _HEADS, "seq", None)


def _rank(node: ir.Node, index: int) -> int:
    return len(dims(operand(node, index)) or ())


def _by_row(node: ir.Node, index: int) -> Axes:
    """A mask or a list of lengths. Forms that hold several lists make the batch whole."""
    rank = _rank(node, index)
    return ("batch", "seq", None) if rank == 3 else ("batch", None, None, None)[:rank]


def _attends_wherever_it_has_keys(layouts: Layouts) -> bool:
    kv, group, value = (layouts.get(label, WHOLE) for label in ("kv", "group", "value"))
    return all(
        kv.length(1, place) == 0 or 0 not in (group.length(1, place), value.length(1, place))
        for place in places(axes_of([kv, group, value]))
    )


def _attention_rule(
    node: ir.Node, operands: Sequence[Axes], results: Sequence[Axes], whole: Sequence[Label]
) -> FactorRule:
    heads = heads_of(node)
    group = heads.query // heads.kv
    # A device that only adds to a cache would need the op with no queries, which does not run.
    more = [value.name for value in node.outputs[1:]]
    # Only the standard's op lets values be narrower than keys in all of its forms.
    widths = ["key", "value"] if node.domain else ["key"]
    return signature(
        node,
        operands,
        results,
        sizes={"kv": heads.kv, "group": group, "key": heads.key, "value": heads.value},
        whole=[*widths, *whole, *(["seq"] if any(more[:2]) else [])],
        accepts=_attends_wherever_it_has_keys if any(more) else None,
    )


@factors("Attention")
def attention(node: ir.Node) -> FactorRule:
    values: Axes = ("batch", "kv", None, "value")
    operands: list[Axes] = [_SCORES, _CACHE, values]
    output: Axes = ("batch", _HEADS, "seq", "value")
    if _rank(node, 0) == 3:
        operands = [("batch", "seq", _QUERIES), ("batch", None, _KEYS), ("batch", None, _VALUES)]
        output = _OUTPUT
    operands += [_SCORES[4 - _rank(node, 3) :], _CACHE, values, ["batch"]]
    windowed = any(setting(node, f"{side}_window_size", -1) >= 0 for side in ("left", "right"))
    whole = ["seq"] if windowed or setting(node, "is_causal", 0) else []
    return _attention_rule(node, operands, [output, _CACHE, values, _SCORES], whole)


@factors("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(node: ir.Node) -> FactorRule | None:
    def scale(index: int) -> Axes:
        if sz.product(dims(operand(node, index)) or ()) == 1:
            return None
        return _CACHE if _rank(node, index) == 4 else [_KEYS]

    operands: list[Axes] = [("batch", "seq", _PACKED if operand(node, 1) is None else _QUERIES)]
    operands += [("batch", None, _KEYS), ("batch", None, _VALUES), _CACHE, _CACHE]
    operands += [_by_row(node, 5), None, None, None, None, _SCORES, [_HEADS], scale(12), scale(13)]
    operands += [None, None, _by_row(node, 16)]
    if len(node.inputs) > len(operands):
        return None
    # On a first prompt the kernel takes every row's positions from the first row's.
    whole = ["seq"] if operand(node, 9) is None else ["seq", "batch"]
    return _attention_rule(node, operands, [_OUTPUT, _CACHE, _CACHE, _SCORES], whole)


@factors("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(node: ir.Node) -> FactorRule | None:
    def projected(index: int, length: Entry, folded: Entry) -> Axes:
        forms: dict[int, Axes] = {3: ("batch", length, folded), 4: _CACHE}
        return forms.get(_rank(node, index), ("batch", length, "kv", None, None))

    if operand(node, 9) is not None:  # beams read each other's rows
        return None
    operands = [projected(0, "seq", _QUERIES), projected(1, None, _KEYS)]
    operands += [projected(2, None, _VALUES), [_PACKED], _by_row(node, 4), _SCORES, _CACHE, _CACHE]
    ordered = setting(node, "unidirectional", 0) or _rank(node, 0) == 5 or _rank(node, 6)
    results = [_OUTPUT, _CACHE, _CACHE, _SCORES]
    return _attention_rule(node, operands, results, ["seq"] if ordered else [])


@factors("Attention", "QAttention", domain=MICROSOFT)
def attention_with_its_projection(node: ir.Node) -> FactorRule:
    def per_column(index: int) -> Axes:
        return [_PACKED] if _rank(node, index) else None

    cache = (None, "batch", "kv", None, None)
    operands: list[Axes] = [("batch", "seq", None), (None, _PACKED), [_PACKED]]
    if node.op_type == "Attention":
        operands += [_by_row(node, 3), cache, _SCORES]
    else:
        operands += [None, per_column(4), _by_row(node, 5), None, per_column(7), cache]
    return _attention_rule(node, operands, [_OUTPUT, cache], ["seq"])


@local_form("Attention")
@local_form("Attention", "QAttention", domain=MICROSOFT)
@local_form("GroupQueryAttention", "MultiHeadAttention", domain=MICROSOFT)
def attend_with_own_heads(local: Local) -> Sequence[ir.Value]:
    kv = local.length("kv")
    query = kv * local.length("group")
    key, value = (kv * local.length(width) for width in ("key", "value"))
    counts = {"num_heads": query, "q_num_heads": query, "kv_num_heads": kv}
    changed: dict[str, Any] = {**counts, "qkv_hidden_sizes": [key, key, value]}
    return local.copy(**{name: changed[name] for name in changed if name in local.node.attributes})


_HEAD_COUNTS = ("q_num_heads", "kv_num_heads", "v_num_heads")


@factors("LinearAttention")
@factors("LinearAttention", domain=MICROSOFT)
def linear_attention(node: ir.Node) -> FactorRule | None:
    """It splits into `sets` of heads that share no key, value or state."""
    query, key = (ranked(value)[-1] for value in node.inputs[:2])
    counts = [setting(node, name, 0) for name in _HEAD_COUNTS]
    if not isinstance(query, int) or not isinstance(key, int) or setting(node, "state_window", 0):
        return None
    sizes: dict[Label, Size] = {"sets": math.gcd(*counts, key * counts[0] // query)}

    def by_set(value: ir.Value | None, along: int) -> Axes:
        if (shape := dims(value)) is None:
            return None
        sizes[rest := len(sizes)] = shape[along] // sizes["sets"]
        return ["batch", *(("sets", rest) if i == along else None for i in range(1, len(shape)))]

    operands = [by_set(value, 1 if i == 3 else 2) for i, value in enumerate(node.inputs)]
    results = [by_set(value, 1 if i == 1 else 2) for i, value in enumerate(node.outputs)]
    return signature(node, operands, results, sizes=sizes, whole=range(len(sizes)))


@local_form("LinearAttention")
@local_form("LinearAttention", domain=MICROSOFT)
def recur_with_own_heads(local: Local) -> Sequence[ir.Value]:
    own, sets = local.length("sets"), local.rule.size("sets")
    given = (name for name in _HEAD_COUNTS if name in local.node.attributes)
    return local.copy(**{name: setting(local.node, name) // sets * own for name in given})


def _rotary_rule(node: ir.Node, heads: int, tables: Sequence[Axes], ordered: bool) -> FactorRule:
    shape, whole = ranked(node.inputs[0]), ["width", *(["seq"] if ordered else [])]
    if len(shape) == 4:
        x: Axes = ("batch", "heads", "seq", None)
        return signature(node, [x, *tables], [x], whole=whole)
    x = ("batch", "seq", ("heads", "width"))
    width = shape[2] // heads
    return signature(node, [x, *tables], [x], sizes={"heads": heads, "width": width}, whole=whole)


@factors("RotaryEmbedding")
def rotary_embedding(node: ir.Node) -> FactorRule:
    table = ("batch", "seq", None) if operand(node, 3) is None else None
    heads = setting(node, "num_heads", 0) or 1
    return _rotary_rule(node, heads, [table, table, ("batch", "seq")], ordered=False)


@factors("RotaryEmbedding", domain=MICROSOFT)
def rotary_embedding_with_positions_first(node: ir.Node) -> FactorRule | None:
    heads = setting(node, "num_heads", 0)
    if not setting(node, "rotary_embedding_dim", 0):  # The kernel then goes by the tables' width.
        heads = ranked(node.inputs[0])[-1] // (2 * ranked(node.inputs[2])[-1])
    if setting(node, "is_packed_batching", 0) or not isinstance(heads, int):
        return None
    counts_on = _rank(node, 1) < 2  # from one given position
    return _rotary_rule(node, heads or 1, [None if counts_on else ("batch", "seq")], counts_on)


@local_form("RotaryEmbedding")
@local_form("RotaryEmbedding", domain=MICROSOFT)
def rotate_own_heads(local: Local) -> Sequence[ir.Value]:
    if local.layout("heads") and setting(local.node, "num_heads", 0):
        return local.copy(num_heads=local.length("heads"))
    return local.copy()
