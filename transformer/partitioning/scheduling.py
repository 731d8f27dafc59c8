"""Turning final shardings into steps: each node's operands are resharded to what it needs."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import onnx_ir as ir

from shardwright.graph.liveness import needed_nodes
from shardwright.graph.names import Names
from shardwright.graph.nodes import (
    Link,
    all_values,
    bodies,
    captured,
    graph_values,
    is_random,
    reads,
    setting,
)
from shardwright.graph.values import dims, final_sharding, nbytes, stored
from shardwright.ops.factors import Choice, opaque
from shardwright.ops.quantized_blocks import must_stay_stored
from shardwright.partitioning.deferring import defer_sums
from shardwright.partitioning.staging import staged_order
from shardwright.partitioning.steps import (
    Body,
    Compute,
    Control,
    Move,
    Placed,
    Program,
    Slice,
    Step,
)
from shardwright.sharding.mesh import PIPELINE_AXIS, Mesh
from shardwright.sharding.reshard import reshard
from shardwright.sharding.tensor import Sharding


def _whole(value: ir.Value | None) -> Sharding:
    return Sharding.whole(len(dims(value) or ()))


def _unsplit(node: ir.Node) -> Choice:
    operands, results = (tuple(map(_whole, values)) for values in (node.inputs, node.outputs))
    return Choice(opaque(node, ""), {}, operands, results)


def schedule(
    model: ir.Model, mesh: Mesh, nodes: Collection[ir.Node], choices: Mapping[ir.Node, Choice]
) -> Program:
    """The program that runs these nodes of the main graph. `choices` covers their bodies too."""
    final, order = dict(choices), staged_order(nodes, model.graph)
    defer_sums(final, order)
    scheduler = _Scheduler(model, mesh, final)
    last = 0
    for stage, runs in itertools.groupby(order, key=lambda run: run[1]):
        together = [node for node, _ in runs]
        last = max(last, stage)
        scheduler.receive(together, stage)
        for node in together:
            scheduler.run(node, stage)
    outputs = [scheduler.output(value, last) for value in model.graph.outputs]
    inputs = {value: scheduler.handed_out(value) for value in model.graph.inputs}
    return Program(model, mesh, scheduler.names, scheduler.steps[model.graph], inputs, outputs)


class _Scheduler:
    def __init__(self, model: ir.Model, mesh: Mesh, choices: Mapping[ir.Node, Choice]) -> None:
        self.mesh, self.names, self.choices = mesh, Names.of(model), choices
        self.steps: dict[ir.Graph | None, list[Step]] = {model.graph: []}
        """A reshard goes to the graph that defines its value, so a loop does not repeat it."""
        self.placed: dict[ir.Value, dict[int, list[Placed]]] = {}
        self.copies: dict[tuple[ir.Value, Sharding, int], Placed] = {}
        self.computed: dict[ir.Value, int] = {}
        """The stage that first computed each value."""
        self.named = {value.name: value for value in all_values(model.graph)}
        self.links: defaultdict[ir.Node, list[Link]] = defaultdict(list)
        for node in choices:
            if isinstance(node, Link):
                self.links[node.owner].append(node)

    def receive(self, nodes: list[ir.Node], stage: int) -> None:
        """Fetch up front what these nodes need from other stages, so they stay one segment."""
        own = set(nodes)
        for value in (value for node in nodes for value in reads(node)) if self.computed else ():
            if value in self.computed and value.producer() not in own:
                self._on_stage(value, stage)

    def run(self, node: ir.Node, stage: int) -> None:
        if node in self.links and self._splits_inside(node):
            self._run_bodies(node, stage)
            return
        choice = self.choices.get(node) or _unsplit(node)
        reason = choice.rule.reason or f"{node.op_type} needs it so"
        operands: list[Placed | None] = []
        for index, (value, sharding) in enumerate(zip(node.inputs, choice.operands, strict=True)):
            if value is None:
                operands.append(None)
            elif must_stay_stored(node, index):
                operands.append(self._stored_as(value, sharding, stage))
            else:
                operands.append(self._obtain(value, sharding, stage, reason))
        captures = {v: self._obtain(v, _whole(v), stage, reason) for v in captured(node)}
        results = [
            self._made(*pair, stage) for pair in zip(node.outputs, choice.results, strict=True)
        ]
        self.steps[node.graph].append(Compute(node, choice, stage, operands, results, captures))
        for result in results if is_random(node) else ():
            if result.name:
                self.placed[result.value][stage] = [self._shared_draw(result)]

    def _stored_as(self, value: ir.Value, sharding: Sharding, stage: int) -> Placed:
        """A weight that the device stores as one reader needs it, however it is annotated."""
        own = self._on_stage(value, stage)[0]
        if own.sharding == sharding:
            return own
        if (key := (value, sharding, stage)) not in self.copies:
            self.copies[key] = Placed(value, sharding, stage, self._name(own, "share"))
        return self.copies[key]

    def _made(self, value: ir.Value, sharding: Sharding, stage: int) -> Placed:
        placed = Placed(value, sharding, stage, self._own_name(value))
        self.computed.setdefault(value, stage)
        self.placed.setdefault(value, {})[stage] = [placed]
        return placed

    def _own_name(self, value: ir.Value) -> str:
        """A value's name, unless one in another body has it too."""
        if not value.name or self.named.setdefault(value.name, value) is value:
            return value.name or ""
        return self.names.fresh(value.name)

    def _splits_inside(self, node: ir.Node) -> bool:
        inner = [value for body in bodies(node) for value in graph_values(body)]
        values = [*reads(node), *node.outputs, *inner]
        return any(any(final_sharding(value).dims) for value in values)

    def _run_bodies(self, node: ir.Node, stage: int) -> None:
        reason = f"{node.op_type} needs it so"
        made: dict[ir.Value, Sharding] = {}
        passed: list[list[Sharding]] = []
        for link in self.links[node]:
            made.update(zip(link.outputs, self.choices[link].results, strict=True))
            passed.append(list(self.choices[link].operands))

        def handed(
            values: Sequence[ir.Value | None], skip: int, shardings: list[Sharding]
        ) -> list[Placed | None]:
            wanted = [*map(_whole, values[:skip]), *shardings]
            pairs = zip(values, wanted, strict=True)
            # Branches may differ in rank, and then each gives its result whole.
            return [
                None
                if v is None
                else self._obtain(v, _whole(v) if s.is_whole else s, stage, reason)
                for v, s in pairs
            ]

        # Links come in the order of the carried values, the scanned inputs, the stacked outputs.
        skip = {"If": 1, "Loop": 2, "Scan": 0}[node.op_type]
        entering = len(node.inputs) - skip
        scanned = range(entering - setting(node, "num_scan_inputs", 0), entering)
        operands = handed(node.inputs, skip, [shardings[0] for shardings in passed[:entering]])
        blocks = {}
        attributes = [a for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]
        for attribute in attributes:
            body = attribute.as_graph()
            steps = self.steps[body] = []
            for value in all_values(body):  # The node may run again, on another stage.
                self.placed.pop(value, None)
                self.computed.pop(value, None)
            inputs = [self._made(v, made.get(v) or _whole(v), stage) for v in body.inputs]
            for inner in needed_nodes(body, sizes_from_executor=True):
                self.run(inner, stage)
            leaving = [shardings[-1] for i, shardings in enumerate(passed) if i not in scanned]
            outputs = handed(body.outputs[: len(leaving) + skip // 2], skip // 2, leaving)
            blocks[attribute.name] = Body(inputs, steps, [p for p in outputs if p is not None])
        results = [self._made(value, made[value], stage) for value in node.outputs]
        self.steps[node.graph].append(Control(node, stage, operands, blocks, results))

    def _shared_draw(self, drawn: Placed) -> Placed:
        """The first device's draw, passed on along one axis after another."""
        for axis in self.mesh.axes:
            if axis.name != PIPELINE_AXIS and axis.size > 1:
                same = Placed(drawn.value, drawn.sharding, drawn.stage, self._name(drawn, "shared"))
                self.steps[drawn.value.graph].append(Move("send", frozenset([axis]), drawn, same))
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
            name = self._own_name(value)
            if value in self.computed:
                sent = self._obtain(
                    value, final_sharding(value), self.computed[value], "it is annotated so"
                )
                stages[stage] = [Placed(value, sent.sharding, stage, sent.name)]
                axes = frozenset([self.mesh.axis(PIPELINE_AXIS)])
                self.steps[value.graph].append(Move("send", axes, sent, stages[stage][0]))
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
                self.steps[source.value.graph].append(Slice(source, result))
            else:
                self.steps[source.value.graph].append(
                    Move(step.kind, step.axes, source, result, reason)
                )
            held.append(result)
            source = result
        return source
