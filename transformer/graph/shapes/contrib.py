"""The sizes of attention and of onnxruntime's own ops, and the types of the latter."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from shardwright.graph.nodes import NotConstant, operand, setting
from shardwright.graph.shapes.sizes import broadcast_shapes, needed, result_sizes
from shardwright.graph.shapes.windows import slidings
from shardwright.graph.values import Dims, contents, shape_of
from shardwright.sharding import sizes as sz
from shardwright.sharding.sizes import Size

MICROSOFT = "com.microsoft"

GELUS = ("Gelu", "FastGelu", "BiasGelu", "QuickGelu")

_FLOAT, _INT32, _UINT8 = ir.DataType.FLOAT, ir.DataType.INT32, ir.DataType.UINT8

_TYPES: dict[str, tuple[tuple[int | None, ir.DataType | None], ...]] = {
    "GatherBlockQuantized": ((2, None),),
    "MatMulIntegerToFloat": ((2, None),),
    "DequantizeLinear": ((1, None),),
    "QuantizeLinear": ((2, _UINT8),),
    "QGemm": ((8, _FLOAT),),
    "QLinearWhere": ((1, None),),
    "QAttention": ((2, None), (2, None)),
    "EmbedLayerNormalization": ((2, None), (None, _INT32), (2, None)),
    "QEmbedLayerNormalization": ((8, None), (None, _INT32)),
    "SkipLayerNormalization": ((0, None), (None, _FLOAT), (None, _FLOAT), (0, None)),
    "SkipSimplifiedLayerNormalization": ((0, None), (None, _FLOAT), (None, _FLOAT), (0, None)),
}
"""For each result: the operand whose type it has, and its type where that one is absent."""


def result_types(node: ir.Node) -> list[ir.TypeProtocol | None]:
    """The types of the results of an op of onnxruntime's. Most have their first operand's."""
    if node.domain != MICROSOFT:
        return []
    first = node.inputs[0].dtype if node.inputs[0] is not None else None
    sources = _TYPES.get(node.op_type, ((0, None),) * len(node.outputs))
    if node.op_type == "GroupQueryAttention":  # Its caches may be quantized.
        sources = ((0, None), (3, first), (4, first), (0, None))
    found: list[ir.TypeProtocol | None] = []
    for index, otherwise in sources:
        like = None if index is None else operand(node, index)
        dtype = otherwise if like is None else like.dtype
        found.append(None if dtype is None else ir.TensorType(dtype))
    return found


@result_sizes(*GELUS, "RotaryEmbedding", "MoE", "QMoE", domain=MICROSOFT)
@result_sizes("QuantizeLinear", "DequantizeLinear", domain=MICROSOFT)
@result_sizes("QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax", domain=MICROSOFT)
def _unchanged(node: ir.Node) -> list[Dims]:
    return [needed(node.inputs[0])]


@result_sizes("QLinearAdd", "QLinearMul", "QLinearWhere", domain=MICROSOFT)
def _broadcast(node: ir.Node) -> list[Dims]:
    data = (0, 1, 4) if node.op_type == "QLinearWhere" else (0, 3)
    return [broadcast_shapes(needed(node.inputs[index]) for index in data)]


@result_sizes("QLinearGlobalAveragePool", domain=MICROSOFT)
def _pooled_to_one(node: ir.Node) -> list[Dims]:
    source = needed(node.inputs[0])
    channels = len(source) - 1 if setting(node, "channels_last", 0) else 1
    return [tuple(size if index in (0, channels) else 1 for index, size in enumerate(source))]


@result_sizes("QLinearAveragePool", domain=MICROSOFT)
def _pooled(node: ir.Node) -> list[Dims]:
    (batch, *rest), last = needed(node.inputs[0]), setting(node, "channels_last", 0)
    channels = rest.pop(-1 if last else 0)
    like = ir.val("x", _FLOAT, shape_of([batch, channels, *rest]))
    window = [a for name, a in node.attributes.items() if name != "channels_last"]
    space = [path.count for path in slidings(ir.Node("", "AveragePool", [like], window))]
    return [(batch, *space, channels) if last else (batch, channels, *space)]


@result_sizes("FusedConv", domain=MICROSOFT)
def _convolved(node: ir.Node) -> list[Dims]:
    batch, filters = (needed(value)[0] for value in node.inputs[:2])
    return [(batch, filters, *(path.count for path in slidings(node)))]


@result_sizes("SimplifiedLayerNormalization")
def _simplified_norm(node: ir.Node) -> list[Dims]:
    source = needed(node.inputs[0])
    kept = source[: setting(node, "axis", -1)]
    return [source, kept + (1,) * (len(source) - len(kept))]


@result_sizes("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def _skip_norm(node: ir.Node) -> list[Dims]:
    source = needed(node.inputs[0])
    return [source, (*source[:-1], 1), (*source[:-1], 1), source]


@result_sizes("EmbedLayerNormalization", "QEmbedLayerNormalization", domain=MICROSOFT)
def _embedding_norm(node: ir.Node) -> list[Dims]:
    (batch, length), (_, width) = needed(node.inputs[0]), needed(node.inputs[2])
    return [(batch, length, width), (batch,), (batch, length, width)]


def _product(a: Dims, b: Dims) -> Dims:
    return broadcast_shapes([a[:-2], b[:-2]]) + a[-2:-1] + b[1:][-1:]


@result_sizes("MatMulIntegerToFloat", "DynamicQuantizeMatMul", domain=MICROSOFT)
def _integer_product(node: ir.Node) -> list[Dims]:
    return [_product(needed(node.inputs[0]), needed(node.inputs[1]))]


def fused_order(node: ir.Node, index: int) -> list[int]:
    """The order in which FusedMatMul reads the dimensions of one operand."""
    order, name = list(range(len(needed(node.inputs[index])))), "AB"[index]
    if setting(node, f"transBatch{name}", 0) and len(order) > 2:
        order = [*order[1:-1], 0, order[-1]]
    if setting(node, f"trans{name}", 0):
        order[-2:] = order[-2:][::-1]
    return order


@result_sizes("FusedMatMul", "TransposeMatMul", domain=MICROSOFT)
def _fused_product(node: ir.Node) -> list[Dims]:
    a, b = (tuple(needed(node.inputs[i])[at] for at in fused_order(node, i)) for i in (0, 1))
    return [_product(a, b)]


@result_sizes("FusedGemm", "QGemm", domain=MICROSOFT)
def _gemm(node: ir.Node) -> list[Dims]:
    a, b = needed(node.inputs[0]), needed(node.inputs[3 if node.op_type == "QGemm" else 1])
    return [(a[bool(setting(node, "transA", 0))], b[not setting(node, "transB", 0)])]


@result_sizes("MatMulNBits", "MatMulBnb4", domain=MICROSOFT)
def _packed_product(node: ir.Node) -> list[Dims]:
    columns = setting(node, "N" if setting(node, "transB", 1) else "K")
    return [(*needed(node.inputs[0])[:-1], columns)]


def per_byte(node: ir.Node, value: ir.Value | None) -> int:
    """How many numbers each element holds, in an operand that a block-quantized op may pack."""
    packed = value is not None and value.dtype == ir.DataType.UINT8
    return 8 // int(setting(node, "bits", 4)) if packed else 1


@result_sizes("GatherBlockQuantized", domain=MICROSOFT)
def _packed_lookup(node: ir.Node) -> list[Dims]:
    *data, last = needed(node.inputs[0])
    data.append(last * per_byte(node, node.inputs[0]))
    along = setting(node, "gather_axis", 0) % len(data)
    return [(*data[:along], *needed(node.inputs[1]), *data[along + 1 :])]


@dataclass(frozen=True)
class Heads:
    """An attention node's counts of query and KV heads, and the width of a key and of a value."""

    query: int
    kv: int
    key: Size
    value: Size


def _width(value: ir.Value | None, heads: int) -> Size:
    """Of one head, in a tensor that either has a dimension for the heads or folds them in."""
    sizes = needed(value)
    return sizes[-1] if len(sizes) > 3 else sizes[-1] // heads


def heads_of(node: ir.Node) -> Heads:
    """The heads of any attention op. Raises `NotConstant` if their number is not known."""
    q, k, v = (operand(node, index) for index in range(3))
    if node.domain:
        query = setting(node, "num_heads")
        kv = setting(node, "kv_num_heads", query)
    elif len(needed(q)) == 4:
        query, kv = needed(q)[1], needed(k)[1]
    else:
        query, kv = setting(node, "q_num_heads"), setting(node, "kv_num_heads")
    if not (isinstance(query, int) and isinstance(kv, int) and 0 < kv <= query and query % kv == 0):
        raise NotConstant
    if node.domain and node.op_type in ("Attention", "QAttention"):
        key, _, value = setting(node, "qkv_hidden_sizes") or [needed(k)[1] // 3] * 3
        return Heads(query, kv, key // query, value // query)
    key = _width(q, query + 2 * kv if k is None else query)
    return Heads(query, kv, key, key if v is None else _width(v, kv))


def _cached(past: ir.Value | None) -> Size:
    return 0 if past is None else needed(past)[-2]


def _length(value: ir.Value | None) -> Size:
    sizes = needed(value)
    return sizes[2 if len(sizes) == 4 else 1]


def _attended(node: ir.Node, heads: Heads, total: Size) -> list[Dims]:
    """The output, the present keys and values, and the scores."""
    source, length = needed(node.inputs[0]), _length(node.inputs[0])
    folded = (length, heads.query * heads.value)
    return [
        (source[0], *((heads.query, length, heads.value) if len(source) == 4 else folded)),
        (source[0], heads.kv, total, heads.key),
        (source[0], heads.kv, total, heads.value),
        (source[0], heads.query, length, total),
    ]


@result_sizes("Attention")
def _attention(node: ir.Node) -> list[Dims]:
    return _attended(node, heads_of(node), _cached(operand(node, 4)) + _length(node.inputs[1]))


@result_sizes("MultiHeadAttention", domain=MICROSOFT)
def _multi_head_attention(node: ir.Node) -> list[Dims]:
    total = _cached(operand(node, 6)) + _length(operand(node, 1) or node.inputs[0])
    shares_its_buffer = operand(node, 8) is not None
    return _attended(node, heads_of(node), sz.unknown() if shares_its_buffer else total)


@result_sizes("GroupQueryAttention", domain=MICROSOFT)
def _group_query_attention(node: ir.Node) -> list[Dims]:
    """A cache grows to the total length, unless it is a longer buffer or a sliding window."""
    given, past = contents(node.inputs[6]), operand(node, 3)
    total = sz.unknown() if given is None else given.flat[0]
    output, keys, values, scores = _attended(node, heads_of(node), total)
    windowed = setting(node, "sliding_window_cache", 0)
    length = _cached(past) if windowed else sz.maximum(_cached(past), total)
    packs = past is not None and setting(node, "kv_cache_bit_width", 8) == 4
    caches = [(*c[:2], length, needed(past)[3] if packs else c[3]) for c in (keys, values)]
    return [output, *caches, scores]


@result_sizes("DecoderMaskedMultiHeadAttention", "SparseAttention", domain=MICROSOFT)
def _other_attention(node: ir.Node) -> list[Dims]:
    """The library overlooks that the first operand may hold Q, K and V."""
    source = needed(node.inputs[0])
    return [(*source[:2], sz.unknown()) if operand(node, 1) is None else source]


@result_sizes("LinearAttention")
@result_sizes("LinearAttention", domain=MICROSOFT)
def _linear_attention(node: ir.Node) -> list[Dims | None]:
    batch, length, query = needed(node.inputs[0])
    queries, states = setting(node, "q_num_heads"), setting(node, "kv_num_heads")
    states = setting(node, "v_num_heads", 0) or states
    state = (states, query // queries, needed(node.inputs[2])[2] // states)
    present = None if setting(node, "state_window", 0) else (batch, *state)
    return [(batch, length, max(queries, states) * state[2]), present, (batch, length, *state)]


@result_sizes("Attention", "QAttention", domain=MICROSOFT)
def _projecting_attention(node: ir.Node) -> list[Dims]:
    total = _cached(operand(node, 8 if node.op_type == "QAttention" else 4))
    if not setting(node, "past_present_share_buffer", 0):
        total += _length(node.inputs[0])
    output, keys, _, _ = _attended(node, heads_of(node), total)
    return [output, (2, *keys)]
