"""Storing a weight as integers with one scale a tile, behind a blockwise DequantizeLinear."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from shardwright.errors import ShardwrightError
from shardwright.graph import editing
from shardwright.graph.builder import Builder
from shardwright.graph.names import Names
from shardwright.graph.nodes import nested_graphs, reads
from shardwright.graph.values import SHARDING, describe, sharding_of, stored
from shardwright.rules.tiling.choosing import Tiled
from shardwright.sharding.tensor import Sharding

BLOCKWISE_OPSET = 21

_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_CHUNK = 1 << 22
"""Elements that are worked on at once."""


@dataclass(frozen=True)
class Quantized:
    """A weight as symmetric integers, and what that cost."""

    integers: ir.TensorProtocol
    scales: ir.TensorProtocol
    """One for each tile, in the weight's own type."""
    max_abs_error: float
    relative_error: float
    """The norm of the error over that of the weight."""

    def dequantized(self) -> ir.TensorProtocol:
        """The weight that the integers stand for, computed when it is read."""

        def multiplied() -> ir.TensorProtocol:
            integers, scales = self.integers.numpy().astype(np.int8), self.scales.numpy()
            tiles = integers.reshape(_pairs(scales.shape, integers.shape)).astype(np.float32)
            tiles *= scales.reshape(_pairs(scales.shape, scales.shape)).astype(np.float32)
            return ir.Tensor(tiles.reshape(integers.shape).astype(scales.dtype), self.scales.dtype)

        return ir.LazyTensor(multiplied, self.scales.dtype, ir.Shape(self.integers.shape.numpy()))


def _pairs(counts: Sequence[int], shape: Sequence[int]) -> list[int]:
    """A shape with each axis as its count and its size of a tile."""
    return [n for count, size in zip(counts, shape, strict=True) for n in (count, size // count)]


def _bands(array: NDArray[Any], rows: int) -> Iterator[NDArray[np.float32]]:
    step = rows * max(_CHUNK // (rows * math.prod(array.shape[1:])), 1)
    return (array[at : at + step].astype(np.float32) for at in range(0, len(array), step))


def quantize(weight: Tiled, bits: int) -> Quantized:
    """Round each tile to the nearest multiples of its largest magnitude over 127, or over 7."""
    value, tile, top = weight.value, weight.tile, 2 ** (bits - 1) - 1
    tensor = stored(value)
    if tensor is None or tensor.dtype not in _FLOATS or not tensor.size:
        kind = "is not a stored weight" if tensor is None else f"is {describe(value)}"
        raise ShardwrightError(
            f"{value.name} {kind}. Only stored float32, float16 and bfloat16 weights are "
            "quantized: leave it out, or tile without --bits."
        )
    array, integers, scales = tensor.numpy(), [], []
    worst = error = norm = 0.0
    for band in _bands(array, tile[0]):
        if not np.isfinite(band).all():
            raise ShardwrightError(f"{value.name} holds NaN or infinity. Leave it unquantized.")
        counts = [size // n for size, n in zip(band.shape, tile, strict=True)]
        tiles = band.reshape(_pairs(counts, band.shape))
        peak = np.abs(tiles).max(axis=tuple(range(1, tiles.ndim, 2)), keepdims=True)
        # The integers are chosen for the scale as it is stored, which may be rounded, even to 0.
        scale = (peak / top).astype(array.dtype).astype(np.float32)
        scale[scale == 0] = 1
        steps = np.clip(np.rint(tiles / scale), -top, top)
        lost = np.abs(steps * scale - tiles)
        worst = max(worst, float(lost.max()))
        error += float(np.square(lost, dtype=np.float64).sum())
        norm += float(np.square(tiles, dtype=np.float64).sum())
        integers.append(steps.astype(np.int8).reshape(band.shape))
        scales.append(scale.astype(array.dtype).reshape(counts))
    return Quantized(
        _packed(np.concatenate(integers), bits),
        ir.Tensor(np.concatenate(scales), tensor.dtype),
        worst,
        math.sqrt(error / norm) if norm else 0.0,
    )


def _packed(integers: NDArray[np.int8], bits: int) -> ir.TensorProtocol:
    if bits == 8:
        return ir.Tensor(integers)
    nibbles = np.pad(integers.ravel().view(np.uint8) & 15, (0, integers.size % 2))
    pairs = nibbles[::2] | nibbles[1::2] << 4
    return ir.PackedTensor(pairs, ir.DataType.INT4, shape=integers.shape)


def store(model: ir.Model, weights: Sequence[tuple[Tiled, Quantized]]) -> None:
    """Put the integers under each weight's name, and give its readers what they dequantize to."""
    # Dequantized just before it is read, a weight need not outlive a segment or cross a stage.
    first_reader: dict[ir.Value, ir.Node] = {}
    for graph in nested_graphs(model.graph):
        for node in reversed(graph):
            first_reader.update((value, node) for value in reads(node) if value.graph is graph)
    op = Builder(model.opset_imports, Names.of(model))
    for weight, quantized in weights:
        _store(weight, quantized, first_reader[weight.value], op)


def _store(weight: Tiled, quantized: Quantized, before: ir.Node, op: Builder) -> None:
    value, graph = weight.value, weight.value.graph
    assert isinstance(graph, ir.Graph) and value.name
    name = value.name
    if value.is_graph_output():
        raise ShardwrightError(f"{name} is also an output of the model. Leave it unquantized.")
    integers = _initializer(op.names.fresh(name), quantized.integers, graph)
    scales = _initializer(op.names.fresh(f"{name}.scales"), quantized.scales, graph)
    along = _block_axis(weight)
    # onnxruntime takes a vector of one scale to be per tensor, and then refuses a block size.
    block = None if weight.counts == [1] else weight.tile[along]
    repeated = _repeated(scales, weight, along, op)
    restored = op.DequantizeLinear(integers, repeated, axis=along, block_size=block)
    restored.name = op.names.fresh(f"{name}.dequantized")
    integers.metadata_props.update(value.metadata_props)
    if (sharding := sharding_of(value)) is not None:
        counts = (
            layouts[0] for axis in range(len(weight.tile)) if (layouts := weight.layouts(axis))
        )
        scales.meta[SHARDING] = Sharding(tuple(counts), sharding.open)
        integers.meta[SHARDING] = restored.meta[SHARDING] = sharding
    graph.insert_before(before, op.take())
    editing.move_uses(value, restored)
    editing.remove_if_unused([value])
    integers.name = name


def _initializer(name: str, tensor: ir.TensorProtocol, graph: ir.Graph) -> ir.Value:
    value = ir.val(name, tensor.dtype, tensor.shape.numpy(), const_value=tensor)
    graph.register_initializer(value)
    return value


def _block_axis(weight: Tiled) -> int:
    """The axis of DequantizeLinear's blocks: the contraction, if it is tiled, as kernels expect."""
    product, _, labels = weight.readings[0]
    return min(weight.given, key=lambda d: (weight.tile[d] == 1, labels[d] in product.result))


def _repeated(scales: ir.Value, weight: Tiled, along: int, op: Builder) -> ir.Value:
    """DequantizeLinear has blocks on one axis only. On the others, each scale is repeated."""
    repeats = [1 if axis == along else size for axis, size in enumerate(weight.tile)]
    if max(repeats) == 1:
        return scales
    pairs = list(zip(weight.counts, repeats, strict=True))
    columns = op.Reshape(scales, [n for count, _ in pairs for n in (count, 1)])
    spread = op.Expand(columns, [n for pair in pairs for n in pair])
    return op.Reshape(spread, [count * size for count, size in pairs])
