"""Turning final shardings into steps: each node's operands are resharded to what it needs."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

import onnx_ir as ir

from shardwright.graph.names import Names
from shardwright.graph.nodes import captured, is_random, reads
from shardwright.graph.values import contents, dims, final_sharding, nbytes, stored
from shardwright.ops.factors import Choice
from shardwright.partitioning.deferring import defer_sums
from shardwright.partitioning.staging import staged_order
from shardwright.partitioning.steps import Compute, Move, Placed, Program, Slice, Step
from shardwright.sharding import sizes as sz
from shardwright.sharding.mesh import PIPELINE_AXIS, Mesh
from shardwright.sharding.reshard import reshard
from shardwright.sharding.tensor import Sharding


def _whole(value: ir.Value) -> Sharding:
    return Sharding.whole(len(dims(value) or ()))


def needed_nodes(graph: ir.Graph, *, sizes_from_executor: bool) -> list[ir.Node]:
    """The nodes that must run. Constants need none, nor does shape arithmetic that is settled."""

    def is_given(value: ir.Value) -> bool:
        if stored(value) is not None:
            return True
        settled = sz.is_known if sizes_from_executor else lambda size: isinstance(size, int)
        return (known := contents(value)) is not None and all(map(settled, known.flat))

    wanted, nodes = set(graph.outputs), []
    for node in reversed(graph):
        if any(value in wanted and not is_given(value) for value in node.outputs):
            nodes.append(node)
            wanted.update(reads(node))
    return nodes[::-1]


def schedule(model: ir.Model, mesh: Mesh, choices: Mapping[ir.Node, Choice]) -> Program:
    """The program that runs the `needed_nodes` as decided."""
    final = dict(choices)
    defer_sums(final)
    scheduler = _Scheduler(mesh, Names.of(model))
    runs = staged_order(final, model.graph)
    last = 0
    for stage, group in itertools.groupby(runs, key=lambda run: run[1]):
        nodes = [node for node, _ in group]
        last = max(last, stage)
        scheduler.receive(nodes, stage)
        for node in nodes:
            scheduler.run(node, final[node], stage)
    outputs = [scheduler.output(value, last) for value in model.graph.outputs]
    inputs = {value: scheduler.handed_out(value) for value in model.graph.inputs}
    return Program(model, mesh, scheduler.names, scheduler.steps, inputs, outputs)


class _Scheduler:
    def __init__(self, mesh: Mesh, names: Names) -> None:
        self.mesh, self.names = mesh, names
        self.steps: list[Step] = []
        self.placed: dict[ir.Value, dict[int, list[Placed]]] = {}
        self.computed: dict[ir.Value, int] = {}
        """The stage that first computed each value."""

    def receive(self, nodes: list[ir.Node], stage: int) -> None:
        """Fetch up front what these nodes need from other stages, so they stay one segment."""
        own = set(nodes)
        for value in (value for node in nodes for value in reads(node)) if self.computed else ():
            if value in self.computed and value.producer() not in own:
                self._on_stage(value, stage)

    def run(self, node: ir.Node, choice: Choice, stage: int) -> None:
        reason = choice.rule.reason or f"{node.op_type} needs it so"
        operands = [
            None if value is None else self._obtain(value, sharding, stage, reason)
            for value, sharding in zip(node.inputs, choice.operands, strict=True)
        ]
        captures = {v: self._obtain(v, _whole(v), stage, reason) for v in captured(node)}
        results = [
            Placed(value, sharding, stage, value.name or "")
            for value, sharding in zip(node.outputs, choice.results, strict=True)
        ]
        self.steps.append(Compute(node, choice, stage, operands, results, captures))
        for result in results:
            self.computed.setdefault(result.value, stage)
            shared = self._shared_draw(result) if is_random(node) and result.name else result
            self.placed.setdefault(result.value, {})[stage] = [shared]

    def _shared_draw(self, drawn: Placed) -> Placed:
        """The first device's draw, passed on along one axis after another."""
        for axis in self.mesh.axes:
            if axis.name != PIPELINE_AXIS and axis.size > 1:
                same = Placed(drawn.value, drawn.sharding, drawn.stage, self._name(drawn, "shared"))
                self.steps.append(Move("send", frozenset([axis]), drawn, same))
                drawn = same
        return drawn

    def handed_out(self, value: ir.Value) -> list[Placed]:
        if value not in self.placed:
            self._on_stage(value, 0)
        return [held[0] for held in self.placed[value].values()]

    def output(self, value: ir.Value, last_stage: int) -> Placed:
        stage = self.computed.get(value, last_stage)
        return self._obtain(value, final_sharding(value), stage, "an output is annotated so")

    def _name(self, placed: Placed, suffix: str) -> str:
        return self.names.fresh(f"{placed.value.name}.{suffix}")

    def _on_stage(self, value: ir.Value, stage: int) -> list[Placed]:
        stages = self.placed.setdefault(value, {})
        if stage not in stages:
            name = value.name or ""
            if value in self.computed:
                sent = self._obtain(
                    value, final_sharding(value), self.computed[value], "it is annotated so"
                )
                stages[stage] = [Placed(value, sent.sharding, stage, sent.name)]
                axes = frozenset([self.mesh.axis(PIPELINE_AXIS)])
                self.steps.append(Move("send", axes, sent, stages[stage][0]))
            elif stored(value) is not None or value.is_graph_input():
                stages[stage] = [Placed(value, final_sharding(value), stage, name)]
            else:
                stages[stage] = [Placed(value, _whole(value), stage, name)]
        return stages[stage]

    def _obtain(self, value: ir.Value, sharding: Sharding, stage: int, reason: str) -> Placed:
        held = self._on_stage(value, stage)
        for placed in held:
            if placed.sharding == sharding:
                return placed
        if value in self.computed and all(
            placed.sharding != final_sharding(value) for placed in held
        ):
            self._reshard(held, held[0], final_sharding(value), "it is annotated so")
        size = nbytes(value)

        def cost(placed: Placed) -> tuple[int, bool]:
            steps = reshard(placed.sharding, sharding)
            return sum(size + 1 for step in steps if step.kind != "slice"), bool(steps)

        source = min((placed for placed in held if not placed.sharding.unreduced), key=cost)
        return self._reshard(held, source, sharding, reason)

    def _reshard(self, held: list[Placed], source: Placed, target: Sharding, reason: str) -> Placed:
        for step in reshard(source.sharding, target):
            result = Placed(source.value, step.result, source.stage, self._name(source, step.kind))
            if step.kind == "slice":
                self.steps.append(Slice(source, result))
            else:
                self.steps.append(Move(step.kind, step.axes, source, result, reason))
            held.append(result)
            source = result
        return source
