"""Which weights are tiled and how: the sizes asked for, checked against the weights' readers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from shardwright.errors import ShardwrightError, nearest
from shardwright.graph.names import matching, values_by_name
from shardwright.graph.nodes import permutation, setting
from shardwright.graph.values import describe, dims, ranked, sharding_of
from shardwright.ops.contraction import matmul_factors
from shardwright.ops.factors import Label, labels_of
from shardwright.ops.registry import factor_rule
from shardwright.sharding import regrouping
from shardwright.sharding.layout import Layout
from shardwright.sharding.sizes import Size
from shardwright.sharding.tensor import Sharding

PRODUCTS = ("MatMul", "Gemm", "Einsum")


class Request(NamedTuple):
    """`NAME:AXIS=SIZE`."""

    name: str
    axis: int
    size: int

    def __str__(self) -> str:
        return f"{self.name}:{self.axis}={self.size}"


@dataclass(frozen=True)
class Product:
    """A product of two operands, with a factor for each of their dimensions and the result's."""

    node: ir.Node
    operands: tuple[list[Label], ...]
    result: list[Label]

    def is_batch(self, label: Label) -> bool:
        """Whether the factor is a batch dimension, on both sides or broadcast from one."""
        if self.node.op_type == "MatMul":
            return label not in ("m", "k", "n")
        return all(label in labels for labels in (*self.operands, self.result))


class Reading(NamedTuple):
    """A product that reads a weight, with its factor for each of the weight's own axes."""

    product: Product
    side: int
    labels: list[Label]


@dataclass
class Tiled:
    """A weight, and the size of a tile along each axis that was given one."""

    value: ir.Value
    readings: list[Reading]
    given: dict[int, int] = field(default_factory=dict)

    @property
    def tile(self) -> list[int]:
        """A tile's size on every axis. Without one, an axis is as many tiles as it has elements."""
        return [self.given.get(axis, 1) for axis in range(len(ranked(self.value)))]

    @property
    def counts(self) -> list[Size]:
        """The number of tiles along every axis."""
        return [size // tile for size, tile in zip(ranked(self.value), self.tile, strict=True)]

    def layouts(self, axis: int) -> tuple[Layout, ...] | None:
        """How an axis's count and tile are split; None if the weight's shares straddle tiles."""
        sharding = sharding_of(self.value) or Sharding.whole(len(self.tile))
        return regrouping.divide(sharding.dims[axis], (self.counts[axis], self.tile[axis]))


def product_of(node: ir.Node) -> Product | None:
    """A node's factors, if it is a product of two operands of known ranks."""
    if node.domain or node.op_type not in PRODUCTS or len(node.inputs) < 2:
        return None
    if any(dims(value) is None for value in (*node.inputs[:2], node.outputs[0])):
        return None
    if node.op_type == "MatMul":
        a, b, result = matmul_factors(*node.inputs)
        return Product(node, (a, b), result)
    if node.op_type == "Gemm":
        left = "km" if setting(node, "transA", 0) else "mk"
        right = "nk" if setting(node, "transB", 0) else "kn"
        return Product(node, ([*left], [*right]), [*"mn"])
    tensors = factor_rule(node).tensors
    if len(tensors) != 3 or any(None in entries for entries in tensors):
        return None
    a, b, result = map(labels_of, tensors)
    return Product(node, (a, b), result)


def _readings(weight: ir.Value) -> Iterator[Reading]:
    """The products that read a value, directly or as a tied weight is read, through a Transpose."""
    pending = [(weight, list(range(len(dims(weight) or ()))))]
    for value, axes in pending:
        for node, side in value.uses():
            if node.op_type == "Transpose" and not node.domain:
                pending.append((node.outputs[0], [axes[d] for d in permutation(node)]))
            elif node.op_type in ("Identity", "Cast") and not node.domain:
                pending.append((node.outputs[0], axes))
            elif side < 2 and (product := product_of(node)) is not None:
                labels = product.operands[side]
                yield Reading(product, side, [labels[axes.index(d)] for d in range(len(axes))])


def choose(model: ir.Model, requests: Sequence[Request]) -> list[Tiled]:
    """The weights that the requests name. An exact name wins over a glob, and then the later."""
    named, chosen = values_by_name(model), dict[ir.Value, Tiled]()
    origins: dict[tuple[ir.Value, int], Request] = {}
    for request in sorted(requests, key=lambda request: request.name in named):
        if not (values := matching(request.name, named)):
            raise ShardwrightError(
                f"{request.name!r} matches no value. {nearest(request.name, named)}"
            )
        if request.name not in named:
            values = [v for v in values if v.const_value is not None or _is_constant(v)] or values
        read = [
            chosen.get(value) or Tiled(value, [*_readings(value)])
            for value in values
            if dims(value) is not None
        ]
        if not (read := [weight for weight in read if weight.readings]):
            raise ShardwrightError(
                f"no MatMul, Gemm or two-operand Einsum of known ranks reads {request.name!r}. "
                "Name the weight of a matrix product; `shardwright inspect` lists them."
            )
        for weight in read:
            axis = _axis(weight.value, request)
            chosen[weight.value], weight.given[axis] = weight, request.size
            origins[weight.value, axis] = request
    for (value, axis), request in origins.items():
        _check(chosen[value], axis, request)
    return list(chosen.values())


def _is_constant(value: ir.Value) -> bool:
    return (node := value.producer()) is not None and node.op_type == "Constant"


def _axis(value: ir.Value, request: Request) -> int:
    if not -(rank := len(ranked(value))) <= request.axis < rank:
        raise ShardwrightError(
            f"{request}: {value.name} is {describe(value)}. Give an axis from 0 to {rank - 1}."
        )
    return request.axis % rank


def _check(weight: Tiled, axis: int, request: Request) -> None:
    about = f"{request}: axis {axis} of {weight.value.name} ({describe(weight.value)})"
    if any(reading.product.is_batch(reading.labels[axis]) for reading in weight.readings):
        raise ShardwrightError(f"{about} is a batch axis, which is not tiled. Choose another.")
    if not isinstance(size := ranked(weight.value)[axis], int):
        raise ShardwrightError(f"{about} is symbolic. Fix it first, with `convert --fix-dim`.")
    if not size or size % request.size:
        tried = range(1, min(size, 4096) + 1)
        near = sorted((n for n in tried if size % n == 0), key=lambda n: abs(n - request.size))
        sizes = " or ".join(map(str, sorted(near[:2]))) or "another axis"
        raise ShardwrightError(
            f"{about} is no whole number of tiles of {request.size}. Try {sizes}."
        )
    if weight.layouts(axis) is None:
        raise ShardwrightError(
            f"{about} is split into shares that are no whole numbers of tiles. Choose a size that "
            "divides each share, or split between the tiles."
        )
