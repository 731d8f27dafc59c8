"""One pass over a graph, in which each node that reads a batched value gets its batched form."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import partial

import onnx_ir as ir

from shardwright.graph import editing
from shardwright.graph.nodes import bodies, is_random, reads, setting
from shardwright.graph.values import CONTENTS, STAGE, contents, dims
from shardwright.rules.batching.bodies import through_bodies
from shardwright.rules.batching.deriving import elementwise, end_to_end
from shardwright.rules.batching.examples import Examples, Held
from shardwright.rules.batching.looping import loop
from shardwright.rules.batching.stacking import restated
from shardwright.rules.lengths import vector
from shardwright.sharding import sizes as sz


def is_regular(value: ir.Value) -> bool:
    """Whether a value is a tensor whose shape is provably the same for all examples."""
    return (sizes := dims(value)) is not None and all(map(sz.is_known, sizes))


class Walk:
    """Puts batched nodes beside the graph's own, which the caller removes once they are dead."""

    def __init__(self, graph: ir.Graph, examples: Examples) -> None:
        self.graph, self.examples, self.op = graph, examples, examples.op
        self.nodes = list(graph)
        self.looped: Counter[str] = Counter()
        """How many nodes of each op run in a loop."""
        self.ragged: list[ir.Value] = []
        """Outputs whose shapes may differ between examples."""
        self._last_read = {v: index for index, node in enumerate(self.nodes) for v in reads(node)}

    def run(self) -> None:
        index = 0
        while index < len(self.nodes):
            node = self.nodes[index]
            if self._varies(node) and not self._at_once(node):
                index = self._in_a_loop(index)
            index += 1

    def _varies(self, node: ir.Node) -> bool:
        return any(value in self.examples for value in reads(node)) or is_random(node)

    def _at_once(self, node: ir.Node) -> bool:
        examples = self.examples
        tensors = [v for v in (*node.inputs, *node.outputs) if v is not None and v.name]
        if any(dims(value) is None for value in tensors):
            return False
        if node.op_type in ("Shape", "Size") and not node.domain:
            self._share(node.outputs[0], self._shape(node))
            self._insert(node)
            return True
        if (results := self._results(node)) is None:
            return False
        for value, held in zip(node.outputs, results, strict=True):
            if value.name:
                examples[value] = held
        if (heir := results[0].tensor.producer()) is not None and heir.graph is None:
            heir.name, heir.doc_string = node.name or heir.name, node.doc_string
        self._insert(node)
        return True

    def _results(self, node: ir.Node) -> list[Held] | None:
        examples = self.examples
        if bodies(node):
            looped: Counter[str] = Counter()
            results = through_bodies(node, examples, partial(_batch_body, looped))
            self.looped.update(looped if results else {})
            return results
        if is_random(node):
            return None
        merged = any(v and v in examples and examples[v].axis is not None for v in node.inputs)
        return (
            (end_to_end(node, examples, as_held=True) if merged else None)
            or restated(node, examples)
            or elementwise(node, examples)
            or end_to_end(node, examples)
        )

    def _shape(self, node: ir.Node) -> ir.Value:
        assert node.inputs[0] is not None
        sizes = self.examples.lengths(node.inputs[0])
        shape = vector(self.op, sizes[setting(node, "start", 0) : setting(node, "end")])
        return shape if node.op_type == "Shape" else self.op.ReduceProd(shape, keepdims=0)

    def _share(self, old: ir.Value, new: ir.Value) -> None:
        """Replace a value that is the same for all examples, though it is made from them."""
        new = self.op.Identity(new) if old.is_graph_output() or new.graph else new
        editing.inherit(new, old)
        if (known := contents(old)) is not None:
            new.meta[CONTENTS] = known
        self._last_read[new] = self._last_read.get(old, 0)
        editing.move_uses(old, new)

    def _insert(self, like: ir.Node) -> None:
        for new in self.op.nodes:
            new.metadata_props.update(like.metadata_props)
            if STAGE in like.meta:
                new.meta[STAGE] = like.meta[STAGE]
        self.graph.insert_before(like, self.op.take())

    def _in_a_loop(self, first: int) -> int:
        """Loop from a node to the last reader of what cannot be stacked. Return where that is."""
        region: list[ir.Node] = []
        made: dict[ir.Value, None] = {}
        index = last = first
        while index <= last:
            node = self.nodes[index]
            if self._varies(node) or any(value in made for value in reads(node)):
                region.append(node)
                made.update((value, None) for value in node.outputs if value.name)
                ends = (self._last_read.get(v, 0) for v in node.outputs if not is_regular(v))
                last = max(last, max(ends, default=0))
            index += 1
        needed = [v for v in made if v.is_graph_output() or self._last_read.get(v, 0) > last]
        if needed:
            self._leave(needed, loop(region, needed, self.examples))
            self.looped.update(node.op_type for node in region)
            self._insert(self.nodes[last])
        return last

    def _leave(self, values: Sequence[ir.Value], stacks: Sequence[ir.Value]) -> None:
        for value, stack in zip(values, stacks, strict=True):
            if (known := contents(value)) is not None and all(map(sz.is_known, known.flat)):
                self._share(value, self.op.Gather(stack, 0, axis=0))
                continue
            self.examples[value] = Held(stack)
            if not is_regular(value):
                self.ragged.append(value)


def _batch_body(looped: Counter[str], body: ir.Graph, examples: Examples) -> bool:
    walk = Walk(body, examples)
    walk.run()
    looped.update(walk.looped)
    return not walk.ragged
