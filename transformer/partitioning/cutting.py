"""Cutting a device's nodes into segments at its collectives."""

from __future__ import annotations

from dataclasses import dataclass, field

import onnx_ir as ir

from shardwright.graph.nodes import is_random, reads
from shardwright.graph.values import stored
from shardwright.partitioning.items import Block, Joins, Nested


@dataclass(eq=False)
class Cut:
    """The nodes between two collectives. The dictionaries serve as ordered sets."""

    nodes: list[ir.Node] = field(default_factory=list)
    inputs: dict[ir.Value, None] = field(default_factory=dict)
    stored: dict[ir.Value, None] = field(default_factory=dict)
    outputs: dict[ir.Value, None] = field(default_factory=dict)


@dataclass(eq=False)
class CutNested:
    """An If or a Loop, with its blocks cut."""

    nested: Nested
    blocks: dict[str, list[Piece]]


Piece = Cut | Joins | CutNested


def _needs(piece: Piece) -> list[ir.Value]:
    """What a piece takes from the executor. For a block, that includes its own values."""
    if isinstance(piece, Cut):
        return list(piece.inputs)
    if isinstance(piece, Joins):
        return [] if piece.operand is None else [piece.operand]
    inner = [v for pieces in piece.blocks.values() for each in pieces for v in _needs(each)]
    own = [*piece.nested.operands, *piece.nested.if_none]
    return [v for v in own if v is not None] + [v for v in inner if stored_tensor(v) is None]


def stored_tensor(value: ir.Value) -> ir.TensorProtocol | None:
    """The tensor that each segment that reads a value gets as an initializer."""
    if (node := value.producer()) is None:
        return value.const_value
    return stored(value) if node.op_type == "Constant" else None


def cut(block: Block) -> list[Piece]:
    """The segments and collectives of a device, without the nodes that nothing needs.

    What is computed from weights alone goes to the segment that first reads it, where onnxruntime
    can fold it or fuse it. So does a DequantizeLinear.
    """
    collectives = [
        item
        if isinstance(item, Joins)
        else CutNested(item, {k: cut(b) for k, b in item.blocks.items()})
        for item in block.items
        if not isinstance(item, ir.Node)
    ]
    cuts = [Cut() for _ in range(len(collectives) + 1)]
    position: dict[ir.Node | None, int] = {}
    constant: set[ir.Node | None] = set()
    operands: dict[ir.Node, list[ir.Value]] = {}
    current = 0
    for item in block.items:
        if not isinstance(item, ir.Node):
            current += 1
            continue
        position[item], operands[item] = current, reads(item)
        fixed = (v.const_value is not None or v.producer() in constant for v in operands[item])
        if all(fixed) and not is_random(item):
            constant.add(item)

    leaving = [(value, at) for at, piece in enumerate(collectives) for value in _needs(piece)]
    leaving += [(value, current) for value in block.outputs]
    first_use = dict(reversed(leaving))
    live = []
    for node in reversed(operands):
        uses = [first_use[value] for value in node.outputs if value in first_use]
        if uses and stored_tensor(node.outputs[0]) is None:
            follows = node in constant or node.op_type == "DequantizeLinear"
            at = position[node] = min(uses) if follows else position[node]
            live.append(node)
            for value in operands[node]:
                first_use[value] = min(at, first_use.get(value, at))

    for node in reversed(live):
        segment = cuts[position[node]]
        segment.nodes.append(node)
        for value in operands[node]:
            if stored_tensor(value) is not None:
                segment.stored[value] = None
            elif (source := position.get(value.producer())) != position[node]:
                segment.inputs[value] = None
                if source is not None:
                    cuts[source].outputs[value] = None
    for value, at in leaving:
        if stored_tensor(value) is not None:
            cuts[at].stored[value] = cuts[at].outputs[value] = None
        elif value.producer() in position:
            cuts[position[value.producer()]].outputs[value] = None

    steps: list[Piece] = []
    for at, segment in enumerate(cuts):
        steps += [segment] if segment.outputs else []
        steps += collectives[at : at + 1]
    return steps
