"""The devices and the link between them, and how long work takes on them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from shardwright.errors import ShardwrightError, nearest
from shardwright.graph.nodes import setting
from shardwright.graph.values import bits

LINKS = {
    "shared-memory": (1e-5, 5e9),
    "nvlink": (1e-5, 2e11),
    "pcie": (2e-5, 2e10),
    "10gbe": (1e-4, 1.1e9),
    "1gbe": (3e-4, 1.1e8),
    "wifi": (5e-3, 2e7),
}
"""Seconds for each message, and bytes a second."""

DEVICES = {"cpu-core": (1.3e11, 2.2e10), "cpu": (1e12, 6e10), "gpu": (5e13, 1e12)}
"""Floating-point operations a second, and bytes a second from memory."""

Shape = Sequence[int]

_PER_NODE = 1e-6
_VIEWS = {"Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity", "Shape", "Size"}
_ATTENTION = {"Attention", "MultiHeadAttention", "GroupQueryAttention"}
_RECURRENT = {"LSTM", "GRU", "RNN"}


def is_lookup(node: ir.Node) -> bool:
    """Whether a node reads only some rows of its first operand."""
    return node.op_type.startswith("Gather")


@dataclass(frozen=True)
class Hardware:
    """Devices that are all alike, on one link."""

    latency: float
    bandwidth: float
    flops: float
    memory_bandwidth: float

    @classmethod
    def of(cls, link: str | None, device: str | None, **given: float | None) -> Hardware:
        """Two presets, with any of their figures replaced."""
        figures: list[float] = []
        for what, name, presets in (("link", link, LINKS), ("device", device, DEVICES)):
            if name is not None and name not in presets:
                raise ShardwrightError(f"there is no {what} {name!r}. {nearest(name, presets)}")
            figures += presets[name or next(iter(presets))]
        fields = dict(zip(cls.__dataclass_fields__, figures, strict=True))
        for name, number in given.items():
            if number is not None and not (
                0 < number < math.inf or (name, number) == ("latency", 0)
            ):
                raise ShardwrightError(f"the {name} cannot be {number}. Give a positive number.")
            fields[name] = fields[name] if number is None else number
        return cls(**fields)

    def transfer(self, kind: str, size: float, devices: int) -> float:
        """Seconds for a collective, among that many devices, of a value of that many bytes."""
        if devices == 1:
            return 0
        spread = (devices - 1) / devices
        moved = {"send": 1, "all_reduce": 2 * spread, "all_to_all": spread / devices}.get(
            kind, spread
        )
        return self.latency * math.ceil(math.log2(devices)) + size * moved / self.bandwidth

    def compute(self, node: ir.Node, operands: Sequence[Shape], results: Sequence[Shape]) -> float:
        """Seconds for a node on operands and results of these shapes."""
        if node.op_type in _VIEWS:
            return _PER_NODE
        pairs = zip((*node.inputs, *node.outputs), (*operands, *results), strict=True)
        sizes = [0 if v is None else math.prod(shape) * bits(v.dtype) / 8 for v, shape in pairs]
        if is_lookup(node) or node.op_type == "Slice":
            sizes[0] = sizes[len(operands)]
        arithmetic = 2 * _multiplications(node, operands, results[0] if results else ())
        return _PER_NODE + arithmetic / self.flops + sum(sizes) / self.memory_bandwidth


def _multiplications(node: ir.Node, operands: Sequence[Shape], result: Shape) -> float:
    kind, count = node.op_type, math.prod(result)
    first = operands[0] if operands else ()
    if not first or not count:
        return 0
    if "MatMul" in kind or "Gemm" in kind:
        transposed = len(first) > 1 and setting(node, "transA", 0)
        return count * first[-2 if transposed else -1]
    if "Conv" in kind:
        kernel = operands[3 if kind.startswith("QLinear") else 1]
        return (math.prod(first) if "Transpose" in kind else count) * math.prod(kernel[1:])
    if kind == "Einsum":  # Right for a product of two matrices, and near enough for the rest.
        return math.sqrt(count * math.prod(math.prod(shape) for shape in operands))
    if kind in _ATTENTION:
        return 2 * count * max((shape[-2] for shape in operands[:5] if len(shape) > 2), default=1)
    if kind in _RECURRENT:
        return math.prod(first[:2]) * sum(math.prod(shape) for shape in operands[1:3])
    return 0
