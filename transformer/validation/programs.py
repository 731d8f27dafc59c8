"""Running an ONNX model: whole, in pieces that fit in memory, or with its insides on view."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from shardwright.graph.nodes import reads
from shardwright.graph.values import bits, stored
from shardwright.validation.adapting import Seeds, random_nodes, set_seeds, widen_bfloat16
from shardwright.validation.excerpts import GIVEN, Excerpts, name_of, results_of
from shardwright.validation.sessions import Level, LoadFailed, RunFailed, Runner, Values

LARGE = 1 << 30
"""Bytes of weights above which a model is never in memory all at once."""
PIECE = 1 << 27
"""Bytes of weights in one piece of such a model, unless a single node needs more."""


def weight_bytes(values: Iterable[ir.Value]) -> int:
    """The size of those values that are stored."""
    tensors = (stored(value) for value in values)
    return sum(t.size * bits(t.dtype) // 8 for t in tensors if t is not None)


class Program:
    """A model without functions, which this owns, and the file that it came from, if any."""

    def __init__(
        self, model: ir.Model, path: Path | None, seeds: Seeds, *, large: bool = False
    ) -> None:
        self.model, self.graph = model, model.graph
        self.is_random = bool(random_nodes(model))
        set_seeds(model, seeds)
        self._dtypes = {name_of(value): value.dtype for value in self.graph.outputs}
        self.large = large or weight_bytes(self.graph.initializers.values()) > LARGE
        self._widened = widen_bfloat16(model, self._loads)
        one_piece = not self.large or weight_bytes(self.graph.initializers.values()) <= PIECE
        self._path = path if one_piece and not (self.is_random or self._widened) else None
        self.excerpts = Excerpts(model)
        self._open: tuple[Level, Runner | Probe] | None = None

    def _loads(self) -> bool:
        """Whether onnxruntime has all the kernels. For a large model it costs too much to ask."""
        if self.large:
            return False
        whole = Excerpts(self.model).build(list(self.graph), self.graph.outputs, {}, declared=True)
        try:
            Runner(whole.SerializeToString())
        except LoadFailed:
            return False
        return True

    @cached_property
    def values(self) -> dict[str, ir.Value]:
        """The inputs, the weights and the results of the main graph."""
        made = (value for node in self.graph for value in node.outputs)
        every = (*self.graph.inputs, *self.graph.initializers.values(), *made)
        return {value.name: value for value in every if value.name}

    def run(self, feeds: Mapping[str, Any], level: Level = Level.PLAIN) -> Values:
        """The model's outputs."""
        if self._open is None or self._open[0] is not level:
            self.close()
            if self._path:
                self._open = level, Runner(self._path, level)
            else:
                self._open = level, Probe(self, self._dtypes, level=level, declared=True)
        return self.narrowed(self._open[1].run(feeds))

    def close(self) -> None:
        """Free the memory of the session that `run` keeps."""
        self._open = None

    def widened(self, feeds: Mapping[str, Any]) -> Values:
        """Values in the types that the model is run in."""
        return {
            name: value.astype(np.float32) if self._widened and _is_bfloat16(value) else value
            for name, value in feeds.items()
        }

    def narrowed(self, results: Values) -> Values:
        """Results with the model's outputs in their declared types."""
        return results | {
            name: results[name].astype(dtype.numpy())
            for name, dtype in self._dtypes.items()
            if dtype == ir.DataType.BFLOAT16 and isinstance(results.get(name), np.ndarray)
        }


def _is_bfloat16(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.name == "bfloat16"


class Probe:
    """Computes chosen values of a program, with others replaced by given ones."""

    def __init__(
        self,
        program: Program,
        wanted: Iterable[str] | None = None,
        *,
        level: Level = Level.PLAIN,
        declared: bool = False,
        edit: Callable[[onnx.ModelProto], None] | None = None,
    ) -> None:
        self._program, self._level, self._declared, self._edit = program, level, declared, edit
        computing = (
            n for n in program.graph if n.op_type != "Constant" or n.outputs[0].is_graph_output()
        )
        self._wanted = dict.fromkeys(results_of(computing) if wanted is None else wanted)
        self._nodes = list(program.graph)
        self._last_read = {v: i for i, node in enumerate(self._nodes) for v in reads(node)}
        self._kept: tuple[frozenset[str], Runner] | None = None

    def run(self, feeds: Mapping[str, Any], given: Mapping[str, Any] | None = None) -> Values:
        """The wanted values. One that is `given` is still computed, but no node reads that."""
        known = self._start(feeds, given or {})
        for start, stop in self._pieces():
            self._advance(known, start, stop, given or {})
        return self._collect(known)

    def salvage(
        self, feeds: Mapping[str, Any], given: Mapping[str, Any] | None = None
    ) -> tuple[Values, tuple[ir.Node, str] | None]:
        """As many of the wanted values as can be had, and the first node that fails, with why."""
        known = self._start(feeds, given or {})
        pending = self._pieces()[::-1]
        while pending:
            start, stop = pending.pop()
            try:
                self._advance(known, start, stop, given or {})
            except RunFailed as failure:
                if stop - start <= 1:
                    culprit = (self._nodes[start], str(failure)) if self._nodes else None
                    return self._collect(known), culprit
                middle = (start + stop) // 2
                pending += [(middle, stop), (start, middle)]
        return self._collect(known), None

    def _start(self, feeds: Mapping[str, Any], given: Mapping[str, Any]) -> Values:
        return self._program.widened({**feeds, **{n + GIVEN: v for n, v in given.items()}})

    def _collect(self, known: Values) -> Values:
        return {name: known[name] for name in self._wanted if name in known}

    def _pieces(self) -> list[tuple[int, int]]:
        cuts, held = [0], 0
        for index, node in enumerate(self._nodes if self._program.large else ()):
            size = weight_bytes(v for v in reads(node) if v.is_initializer())
            if held and size and held + size > PIECE:
                cuts.append(index)
                held = 0
            held += size
        return list(zip(cuts, [*cuts[1:], len(self._nodes)], strict=True))

    def _advance(self, known: Values, start: int, stop: int, forced: Collection[str]) -> None:
        whole, key = stop - start == len(self._nodes), frozenset(known)
        if whole and self._kept and self._kept[0] == key:
            runner = self._kept[1]
        elif outputs := self._outputs(start, stop):
            runner = self._load(self._nodes[start:stop], outputs, known, forced)
            # A session's random ops go on from where they were, so each call needs a new one.
            if whole and not self._program.large and not self._program.is_random:
                self._kept = key, runner
        else:
            return
        known.update(runner.run(known))
        for node in () if whole else self._nodes[start:stop]:
            for value in reads(node):
                if self._last_read[value] < stop and value.name not in self._wanted:
                    known.pop(name_of(value), None)

    def _outputs(self, start: int, stop: int) -> list[ir.Value]:
        outputs = [
            value
            for node in self._nodes[start:stop]
            for value in node.outputs
            if value.name in self._wanted or self._last_read.get(value, 0) >= stop
        ]
        if start == 0:
            asked = filter(None, map(self._program.values.get, self._wanted))
            outputs += [value for value in asked if value.producer() is None]
        return outputs

    def _load(
        self,
        nodes: Sequence[ir.Node],
        outputs: list[ir.Value],
        known: Values,
        forced: Collection[str],
    ) -> Runner:
        try:
            proto = self._program.excerpts.build(
                nodes, outputs, known, forced, declared=self._declared
            )
        except KeyError as missing:
            raise LoadFailed(f"the input {missing} is not given") from None
        if self._edit:
            self._edit(proto)
        return Runner(proto.SerializeToString(), self._level)
