"""What one device's program is made of, before it is cut into segments."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import onnx_ir as ir

from shardwright.sharding.mesh import Place
from shardwright.sharding.sizes import Size
from shardwright.sharding.tensor import Sharding


@dataclass(eq=False)
class Joins:
    """A device's part in a collective. In a send it may have no operand."""

    index: int
    operand: ir.Value | None


@dataclass(eq=False)
class Block:
    """Items in order. Stored tensors are values with a `const_value` and no producer."""

    items: list[Item] = field(default_factory=list)
    inputs: list[ir.Value] = field(default_factory=list)
    outputs: list[ir.Value] = field(default_factory=list)


@dataclass(eq=False)
class Nested:
    """An If or a Loop that holds a collective. Its blocks go by ONNX's attribute names."""

    operands: list[ir.Value | None]
    blocks: dict[str, Block]
    results: list[ir.Value]
    if_none: list[ir.Value]


Item = ir.Node | Joins | Nested


@dataclass
class LocalProgram:
    """What one device does, the sizes that the executor gives it, and its values' shardings."""

    main: Block = field(default_factory=Block)
    sizes: dict[ir.Value, Size | tuple[Size, ...]] = field(default_factory=dict)
    shardings: dict[str, Sharding] = field(default_factory=dict)
    own: dict[ir.Value, Callable[[Place], ir.TensorProtocol]] = field(default_factory=dict)
    """The stored values whose elements differ between the devices that share this program."""
