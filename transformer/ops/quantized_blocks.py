"""Weights that are quantized in blocks: they are cut between blocks, never inside one."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from shardwright.graph.nodes import axis, operand, setting
from shardwright.graph.shapes.contrib import MICROSOFT, per_byte
from shardwright.graph.values import dims, ranked, stored
from shardwright.ops.factors import Derived, Entry, FactorRule, Label, signature
from shardwright.ops.indexing import localize
from shardwright.ops.local import Local
from shardwright.ops.registry import factors, local_form
from shardwright.sharding import sizes as sz
from shardwright.sharding.layout import Layout, StaticRange, layout_of, tabulated
from shardwright.sharding.mesh import Place
from shardwright.sharding.sizes import Size

BLOCKS = "blocks"
"""The factor that counts the blocks."""

_ZERO_POINTS = 3


class Ragged(Derived, frozen=True):
    """A dimension of `length` elements in blocks, of which the last is short."""

    block: int
    length: int

    def from_factor(self, layout: Layout) -> Layout | None:
        return self._rescaled(layout, self.length, self.block, 1)

    def to_factor(self, layout: Layout) -> Layout | None:
        return self._rescaled(layout, -(-self.length // self.block), 1, self.block)

    @staticmethod
    def _rescaled(layout: Layout, size: int, times: int, over: int) -> Layout | None:
        if len(layout.factors) != 1:
            return None

        def share(place: Place) -> StaticRange:
            start, stop = (min(-(-e * times // over), size) for e in layout.factors[0].range(place))
            return start, stop

        return layout_of([[tabulated(size, layout.axes, share)]])


def in_blocks(length: Size, block: int, inner: Label = "inner") -> Entry:
    """A dimension as `BLOCKS` times `inner`, which the rule must keep whole."""
    if isinstance(length, int) and length % block:
        return Ragged(BLOCKS, block, length)
    return BLOCKS, inner


def _packs_zero_points(node: ir.Node) -> bool:
    return per_byte(node, operand(node, _ZERO_POINTS)) > 1


def _keeps_its_blocks(node: ir.Node) -> bool:
    """Packed zero points are cut when the partition is written, so they have to be stored."""
    return _packs_zero_points(node) and stored(node.inputs[_ZERO_POINTS]) is None


def _with_own_zero_points(local: Local) -> list[ir.Value | None]:
    """The operands, with the zero points of this device's blocks packed from the first bit on."""
    node, inputs, place = local.node, list(local.inputs), local.device.place
    if not (local.layout(BLOCKS) and _packs_zero_points(node)):
        return inputs
    source = stored(node.inputs[_ZERO_POINTS])
    assert source is not None
    pairs = zip(local.operands[_ZERO_POINTS].dims, source.shape.numpy(), strict=True)
    rows = [layout.indices(size, place) for layout, size in pairs]
    count, blocks = per_byte(node, node.inputs[_ZERO_POINTS]), local.rule.size(BLOCKS)
    assert isinstance(blocks, int)
    own, bits = local.layout(BLOCKS).indices(blocks, place), 8 // count
    before, after = -(-blocks // count), -(-len(own) // count)
    *outer, last = map(len, rows)
    shape = ir.Shape([*outer, last // before * after])

    def repacked() -> ir.TensorProtocol:
        planes = np.unpackbits(
            source.numpy()[np.ix_(*rows)].reshape(-1, before), axis=1, bitorder="little"
        )
        kept = planes.reshape(len(planes), -1, bits)[:, own].reshape(len(planes), -1)
        return ir.Tensor(np.packbits(kept, axis=1, bitorder="little").reshape(shape.numpy()))

    name = local.op.names.fresh(f"{local.input(_ZERO_POINTS).name}.repacked")
    tensor = ir.LazyTensor(repacked, source.dtype, shape, name=name)
    inputs[_ZERO_POINTS] = ir.val(name, source.dtype, shape, const_value=tensor)
    return inputs


def must_stay_stored(node: ir.Node, index: int) -> bool:
    """Whether an operand has to reach its node as an initializer, never by way of a reshard.

    onnxruntime packs MatMulNBits' weights when it loads them. If their scales or zero points only
    arrive later, it silently computes with others.
    """
    packed = node.op_type == "MatMulNBits" and 1 <= index <= _ZERO_POINTS
    return packed and stored(node.inputs[index]) is not None


@factors("MatMulNBits", domain=MICROSOFT)
def packed_product(node: ir.Node) -> FactorRule | None:
    block, length = setting(node, "block_size"), setting(node, "K")
    if setting(node, "weight_prepacked", 0):
        return None
    rows, blocks = list(range(len(ranked(node.inputs[0])) - 1)), -(-length // block)
    packed = _packs_zero_points(node)

    def table(index: int, per_row: Label) -> list[Entry]:
        flat = len(dims(operand(node, index)) or ()) == 1
        return [("n", per_row)] if flat else ["n", per_row]

    zero_points = table(_ZERO_POINTS, "bytes" if packed else BLOCKS)
    operands: list[list[Entry] | None] = [[*rows, in_blocks(length, block)], ["n", BLOCKS, None]]
    operands += [table(2, BLOCKS), zero_points, None, ["n"]]
    regrouped = operand(node, 4) is not None
    return signature(
        node,
        operands,
        [[*rows, "n"]],
        sizes={
            BLOCKS: blocks,
            "inner": block,
            "bytes": -(-blocks // per_byte(node, operand(node, _ZERO_POINTS))),
        },
        whole=["inner", "bytes", *([BLOCKS] if regrouped or _keeps_its_blocks(node) else [])],
        reduced=[BLOCKS],
    )


@local_form("MatMulNBits", "MatMulBnb4", domain=MICROSOFT)
def multiply_by_own_blocks(local: Local) -> Sequence[ir.Value]:
    inputs = _with_own_zero_points(local)
    depth = local.device.place.ask(
        Layout.length, local.operands[0].dims[-1], setting(local.node, "K")
    )
    return local.copy(inputs if local.leads else inputs[:5], K=depth, N=local.shape()[-1])


@factors("MatMulBnb4", domain=MICROSOFT)
def flat_packed_product(node: ir.Node) -> FactorRule | None:
    """Its blocks run on from one column into the next, unless they divide a column."""
    block, length = setting(node, "block_size"), setting(node, "K")
    if not setting(node, "transB", 1):
        return None
    rows = list(range(len(ranked(node.inputs[0])) - 1))
    if length % block:
        return signature(node, [[*rows, None]], [[*rows, None]])
    return signature(
        node,
        [[*rows, in_blocks(length, block)], [("n", BLOCKS, "bytes")], [("n", BLOCKS)]],
        [[*rows, "n"]],
        sizes={BLOCKS: length // block, "inner": block, "bytes": block // 2},
        whole=["inner", "bytes"],
        reduced=[BLOCKS],
    )


@factors("GatherBlockQuantized", domain=MICROSOFT)
def packed_lookup(node: ir.Node) -> FactorRule | None:
    shape, count = ranked(node.inputs[0]), per_byte(node, node.inputs[0])
    along, across = axis(node, 0, "gather_axis"), axis(node, 1, "quantize_axis")
    block = setting(node, "block_size", 128)
    if along == across:
        return None
    scales: list[Entry] = [BLOCKS if i == across else i for i in range(len(shape))]
    data, zero_points, result = scales.copy(), scales.copy(), scales.copy()
    # A block size of 0 means one block for the whole dimension.
    data[across] = in_blocks(shape[across], block // count, "elements") if block else None
    result[across] = in_blocks(shape[across] * count, block) if block else None
    if _packs_zero_points(node):
        zero_points[across] = None
    indices = [f"index{i}" for i in range(len(ranked(node.inputs[1])))]
    result[along : along + 1] = indices
    return signature(
        node,
        [data, indices, scales, zero_points],
        [result],
        sizes={"inner": block, "elements": block // count},
        whole=["inner", "elements", *([BLOCKS] if _keeps_its_blocks(node) else [])],
        reduced=[along],
        contiguous=[along],
    )


@local_form("GatherBlockQuantized", domain=MICROSOFT)
def look_up_own_blocks(local: Local) -> ir.Value | Sequence[ir.Value]:
    inputs, along = _with_own_zero_points(local), axis(local.node, 0, "gather_axis")
    if not local.layout(along):
        return local.copy(inputs)
    inputs[1], inside = localize(local, local.input(1), along)
    (rows,) = local.copy(inputs)
    if after := len(local.operands[0].dims) - along - 1:
        inside = local.op.Unsqueeze(inside, axes=list(range(-after, 0)))
    return local.op.Where(inside, rows, 0)


@factors("QuantizeLinear", "DequantizeLinear")
@factors("QuantizeLinear", "DequantizeLinear", domain=MICROSOFT)
def linear_quantization(node: ir.Node) -> FactorRule | None:
    shape, scale = ranked(node.inputs[0]), ranked(node.inputs[1])
    data: list[Entry] = list(range(len(shape)))
    if not (block := setting(node, "block_size", 0)):
        per_axis: list[Entry] | None = None if sz.product(scale) == 1 else [data[axis(node, 1)]]
        return signature(node, [data, per_axis, per_axis], [data])
    along, scales = axis(node, 1), data.copy()
    data[along], scales[along] = in_blocks(shape[along], block), BLOCKS
    return signature(node, [data, scales, scales], [data], sizes={"inner": block}, whole=["inner"])


@local_form("QuantizeLinear", "DequantizeLinear")
def quantize_own_blocks(local: Local) -> Sequence[ir.Value]:
    # onnxruntime takes a single scale to be per tensor, and then refuses a block size.
    return local.copy(block_size=None) if dims(local.input(1)) == (1,) else local.copy()
