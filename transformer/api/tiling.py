"""Tiling matrix products, and quantizing their weights tile by tile."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir
from msgspec import Struct

from shardwright.api import models
from shardwright.api.models import ModelLike
from shardwright.api.pacing import rare_collections
from shardwright.dimensions import DimSizes
from shardwright.errors import ShardwrightError
from shardwright.graph.names import values_by_name, weight_aliases
from shardwright.graph.shapes.inference import infer_shapes
from shardwright.graph.values import describe
from shardwright.rewriting.driver import apply_rules
from shardwright.rules.inlining import inline
from shardwright.rules.opsets import convert_opset
from shardwright.rules.tiling.choosing import Request, Tiled, choose
from shardwright.rules.tiling.products import tiling_rule
from shardwright.rules.tiling.quantizing import BLOCKWISE_OPSET, Quantized, quantize, store

Tiles: TypeAlias = str | Iterable[str] | Mapping[str, int] | Mapping[str, Mapping[int, int]]
"""`"w:0=32"`, a list of such, `{"w:0": 32}` or `{"w": {0: 32}}`."""

_EINSUM_OPSET = 12
_REQUEST = re.compile(r"(.+):\s*(-?[0-9]{1,9})\s*=\s*([0-9]{1,18})\s*", re.DOTALL)


class TiledWeight(Struct, frozen=True):
    """What became of one weight. The errors are those of quantizing it."""

    name: str
    type: str
    tile: list[int]
    counts: list[int | str]
    products: int
    max_abs_error: float | None = None
    relative_error: float | None = None


class Loss(Struct, frozen=True):
    """How far quantizing moved one output, at worst."""

    name: str
    max_abs_error: float
    relative_error: float
    """The norm of the error over that of the original output."""


@dataclass
class Tiling:
    """A tiled model, with what it must equal and the account of what was done."""

    model: ir.Model
    reference: ModelLike
    """The source, on the dequantized weights if any were quantized."""
    weights: list[TiledWeight]
    opsets: tuple[int | None, int | None]


def tile(model: ModelLike, tiles: Tiles, *, bits: int | None = None) -> ir.Model:
    """Tile the matrix products that read some weights, each given as `"NAME:AXIS=SIZE"`.

    With `bits`, 8 or 4, those weights are stored as integers with one scale for each tile.
    """
    return tile_with_record(model, tiles, bits=bits).model


@rare_collections()
def tile_with_record(source: ModelLike, tiles: Tiles, *, bits: int | None = None) -> Tiling:
    """`tile`, with the reference for its result and a line on each weight."""
    requests = _requests(tiles)
    if bits not in (None, 4, 8):
        raise ShardwrightError(f"cannot quantize to {bits!r} bits. Give 8 or 4.")
    model = models.load_as_onnx(source)
    before = model.opset_imports.get("")
    if inline(model):
        infer_shapes(model)
    choose(model, requests)  # A mistake in the call is reported before any about the opset.
    if (before or 0) < (needed := BLOCKWISE_OPSET if bits else _EINSUM_OPSET):
        convert_opset(model, needed)
        infer_shapes(model)
    weights, aliases = choose(model, requests), weight_aliases(model.graph)
    reference, quantized = source, dict[ir.Value, Quantized]()
    if bits:
        _drop_defaults(model, weights)
        quantized = {weight.value: quantize(weight, bits) for weight in weights}
        reference = _with_weights(model, quantized)
    lines = [_line(w, aliases.get(w.value), quantized.get(w.value)) for w in weights]
    if bits:
        store(model, [(weight, quantized[weight.value]) for weight in weights])
    else:
        apply_rules(model, [tiling_rule(weights)])
    return Tiling(model, reference, lines, (before, model.opset_imports.get("")))


def _requests(tiles: Any) -> list[Request]:
    texts = [tiles] if isinstance(tiles, str) or not isinstance(tiles, Iterable) else list(tiles)
    if isinstance(tiles, Mapping):
        texts = []
        for name, sizes in tiles.items():
            if isinstance(sizes, Mapping):
                texts += (f"{name}:{axis}={size}" for axis, size in sizes.items())
            else:
                texts.append(f"{name}={sizes}")
    requests = []
    for text in texts:
        if not (found := _REQUEST.fullmatch(str(text))) or not int(found[3]):
            raise ShardwrightError(
                f"{text!r} is not a tile. Write NAME:AXIS=SIZE with a size of at least 1, such as "
                "'*.up_proj.weight:0=32'."
            )
        requests.append(Request(found[1], int(found[2]), int(found[3])))
    if not requests:
        raise ShardwrightError("nothing to tile. Give --tile NAME:AXIS=SIZE.")
    return requests


def _drop_defaults(model: ir.Model, weights: Sequence[Tiled]) -> None:
    """An input's default that is quantized becomes a weight: it cannot be fed any more."""
    defaults = {weight.value for weight in weights if weight.value.is_initializer()}
    inputs = [value for value in model.graph.inputs if value not in defaults]
    model.graph.inputs.clear()
    model.graph.inputs.extend(inputs)


def _with_weights(model: ir.Model, quantized: Mapping[ir.Value, Quantized]) -> ir.Model:
    copy = models.load(model)
    ours, theirs = values_by_name(model), values_by_name(copy)
    for value, weight in quantized.items():
        name = value.name or ""
        twin = theirs[name][ours[name].index(value)]
        twin.const_value = weight.dequantized()
        if (node := twin.producer()) is not None:
            node.attributes.clear()
            node.attributes["value"] = ir.AttrTensor("value", twin.const_value)
    return copy


def _line(weight: Tiled, alias: str | None, quantized: Quantized | None) -> TiledWeight:
    return TiledWeight(
        alias or weight.value.name or "",
        describe(weight.value),
        weight.tile,
        [count if isinstance(count, int) else str(count) for count in weight.counts],
        len({reading.product.node for reading in weight.readings}),
        quantized.max_abs_error if quantized else None,
        quantized.relative_error if quantized else None,
    )


def measure_loss(source: ModelLike, result: ModelLike, dims: DimSizes | None = None) -> list[Loss]:
    """How far each float output of the result is from the source's, on generated inputs."""
    from shardwright.api import validating  # onnxruntime is loaded only if it is needed

    graph = models.load(result).graph
    names = [value.name or "" for value in graph.outputs]
    samples, run = validating.sample_values(source, names, dims=dims), validating.runner(result)
    fed = {value.name for value in graph.inputs}
    losses: dict[str, Loss] = {}
    for sample in samples:
        outputs = run({name: array for name, array in sample.items() if name in fed})
        for name in names:
            want, got = sample[name], outputs[name]
            if isinstance(want, np.ndarray) and want.dtype.kind in "fV" and want.shape == got.shape:
                loss, worst = _loss(name, want, got), losses.get(name)
                if worst is None or loss.relative_error > worst.relative_error:
                    losses[name] = loss
    return list(losses.values())


def _loss(name: str, want: np.typing.NDArray[Any], got: np.typing.NDArray[Any]) -> Loss:
    want, got = want.astype(np.float64), got.astype(np.float64)
    finite = np.isfinite(want) & np.isfinite(got)
    error, norm = np.abs(got[finite] - want[finite]), float(np.linalg.norm(want[finite]))
    return Loss(name, float(error.max(initial=0)), float(np.linalg.norm(error)) / (norm or 1))
