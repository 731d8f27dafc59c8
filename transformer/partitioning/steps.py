"""The steps of the whole program, before it is divided among the devices."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from shardwright.graph.names import Names
from shardwright.ops.factors import Choice
from shardwright.sharding.mesh import Axis, Mesh
from shardwright.sharding.reshard import CollectiveKind
from shardwright.sharding.tensor import Sharding


@dataclass(eq=False, slots=True)
class Placed:
    """A value of the source model, in one sharding, on the devices of one stage.

    Unless a step makes it, it is an input, a stored tensor, or follows from the inputs' shapes.
    """

    value: ir.Value
    sharding: Sharding
    stage: int
    name: str


@dataclass(eq=False, slots=True)
class Compute:
    """Runs a node."""

    node: ir.Node
    choice: Choice
    stage: int
    operands: list[Placed | None]
    results: list[Placed]
    captures: Mapping[ir.Value, Placed] = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class Slice:
    """Each device keeps a part of what it has."""

    operand: Placed
    result: Placed


@dataclass(eq=False, slots=True)
class Move:
    """A collective."""

    kind: CollectiveKind
    axes: frozenset[Axis]
    operand: Placed
    result: Placed
    reason: str = ""


@dataclass(eq=False, slots=True)
class Body:
    """A subgraph's steps. Reshards of what it captures come before the node that holds it."""

    inputs: list[Placed]
    steps: list[Step]
    outputs: list[Placed]


@dataclass(eq=False, slots=True)
class Control:
    """Runs an If, a Loop or a Scan in which something is split. Bodies go by attribute name."""

    node: ir.Node
    stage: int
    operands: list[Placed | None]
    bodies: dict[str, Body]
    results: list[Placed]


Step = Compute | Slice | Move | Control


def flattened(steps: Iterable[Step]) -> Iterator[Step]:
    """Steps, each followed by those inside it."""
    for step in steps:
        yield step
        for body in step.bodies.values() if isinstance(step, Control) else ():
            yield from flattened(body.steps)


@dataclass
class Program:
    """What all devices do, in one order that each of them follows."""

    model: ir.Model
    mesh: Mesh
    names: Names
    steps: list[Step]
    inputs: dict[ir.Value, list[Placed]]
    outputs: list[Placed]
