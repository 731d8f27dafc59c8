"""What can be said of one model on its own."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from shardwright.graph.values import describe as describe_value
from shardwright.validation import evidence
from shardwright.validation.cases import Case, Cases, describe, is_finite
from shardwright.validation.comparing import Tolerance, compare
from shardwright.validation.excerpts import name_of
from shardwright.validation.programs import Probe
from shardwright.validation.results import RESPONSIVE, Check, OutputResult, Report
from shardwright.validation.sessions import RunFailed
from shardwright.validation.signature import Signature
from shardwright.validation.subjects import Subject

WELL_FORMED = "well formed"
DATA = "external data is whole"
RUNS = "loads and runs"
SHAPES = "declared shapes are true"
DYNAMIC = "symbolic dimensions are dynamic"

_SHAPE = "::shape"


def _check(name: str, problems: Sequence[str]) -> Check:
    more = f"; and {len(problems) - 3} more" if problems[3:] else ""
    return Check(name, not problems, "; ".join(problems[:3]) + more)


class Health:
    """Checks a model that has run on some cases."""

    def __init__(
        self, model: ir.Model, subject: Subject, signature: Signature, search: Cases, report: Report
    ) -> None:
        self._graph, self._subject, self._signature = model.graph, subject, signature
        self._search, self._report = search, report

    def examine(self, cases: list[Case], *, generated: bool) -> None:
        """Add the checks, and a result for each output, to the report."""
        checks = self._report.checks
        checks.append(Check(RUNS, True))
        if generated and self._signature.symbols:
            checks.append(_check(DYNAMIC, [*self._search.unmet, *self._frozen(cases)]))
        ignored = list(self._ignored(cases))  # before the next check closes the session
        checks.append(_check(SHAPES, list(self._false_shapes(cases))))
        self._finiteness(cases, generated)
        checks.append(_check(RESPONSIVE, ignored))

    def _frozen(self, cases: list[Case]) -> Iterator[str]:
        for symbol in self._search.free_symbols():
            size = cases[0].sizes[symbol]
            if all(case.sizes[symbol] == size for case in cases):
                cases += self._search.resized(cases[0].sizes, symbol)
            if all(case.sizes[symbol] == size for case in cases):
                yield f"{symbol!r} works only at {size}: {self._search.rejected[-1][1]}"
            elif symbol in self._search.leading[:1] and self._refuses_one(cases, symbol):
                yield f"{symbol!r} does not work at 1: {self._search.rejected[-1][1]}"

    def _refuses_one(self, cases: list[Case], symbol: str) -> bool:
        """A Squeeze without axes breaks a batch of one. JAX may state a higher bound."""
        if self._subject.is_xla or any(case.sizes[symbol] == 1 for case in cases):
            return False
        asked = self._search.was_asked(symbol)
        return not asked and not self._search.resized(cases[0].sizes, symbol, [1])

    def _false_shapes(self, cases: Sequence[Case]) -> Iterator[str]:
        problems: dict[ir.Value, str] = {}
        inner = self._inner_shapes(cases)
        for case, shapes in zip(cases, inner, strict=True):
            for value in self._graph.outputs:
                if isinstance(array := case.expected.get(name_of(value)), np.ndarray):
                    shapes[value] = array.shape
            for value, shape in shapes.items():
                if value not in problems and not _fits(value.shape, shape, case.sizes):
                    at = f" at {describe(case.sizes)}" if case.sizes else ""
                    declared = f"{value.name!r} is declared {describe_value(value)}"
                    problems[value] = f"{declared}, and is {list(shape)}{at}"
        yield from problems.values()

    def _inner_shapes(self, cases: Sequence[Case]) -> Iterator[dict[ir.Value, tuple[int, ...]]]:
        """For each case, the true shapes of the intermediate values that declare one."""
        declared = {
            name_of(value) + _SHAPE: value
            for node in self._graph
            if node.op_type != "Constant"  # Its shape is plain to see, and no runtime asks.
            for value in node.outputs
            if value.name and value.shape is not None and isinstance(value.type, ir.TensorType)
            if not value.is_graph_output() and value.type.dtype.numpy().isbuiltin != 2
        }

        def measure(model: onnx.ModelProto) -> None:
            graph = model.graph
            for name in [n for node in graph.node for n in node.output if n + _SHAPE in declared]:
                graph.node.append(helper.make_node("Shape", [name], [name + _SHAPE]))
                graph.output.add(name=name + _SHAPE)

        program = self._subject.program if declared else None
        self._subject.close()
        probe = program and Probe(program, [*self._subject.outputs, *declared], edit=measure)
        for case in cases:
            found = probe.salvage(case.feeds)[0] if probe else {}
            yield {value: tuple(found[n].tolist()) for n, value in declared.items() if n in found}

    def _finiteness(self, cases: Sequence[Case], generated: bool) -> None:
        # Generated inputs may stray outside a model's domain; a user's may not.
        excused = generated and any(case.is_finite for case in cases)
        for name in cases[0].expected:
            bad = next((case for case in cases if not is_finite(case.expected[name])), None)
            if bad is None or excused:
                self._report.outputs.append(OutputResult(name, True))
            else:
                problem = "holds NaN or infinity"
                self._report.outputs.append(
                    OutputResult(name, False, problem=problem, case=bad.label)
                )
            if bad is not None and excused:
                self._report.notes.append(f"Output {name!r} is finite on some inputs only.")
        failed = [repr(output.name) for output in self._report.outputs if not output.passed]
        self._report.checks.append(_check(evidence.FINITE, [f"{n} is not" for n in failed]))

    def _ignored(self, cases: list[Case]) -> Iterator[str]:
        inputs = self._signature.inputs
        if inputs and not evidence.responds(cases):
            cases = [*cases, *self._search.more(cases[0].sizes)]
            if not evidence.responds(cases):
                yield "every output is the same for all inputs"
                return
        for value in self._graph.inputs:
            if not value.uses() and not value.is_graph_output() and self._subject.program:
                self._report.notes.append(f"Nothing reads the input {value.name!r}.")
        for port in inputs:
            padded = [
                case for case in cases if port.role.mask and _is_padded(case.feeds[port.name])
            ]
            if padded and not any(self._heeds(case, port.name) for case in padded):
                yield f"padding in the mask {port.name!r} changes no output"

    def _heeds(self, case: Case, mask: str) -> bool:
        try:
            results = self._subject.run(case.feeds | {mask: np.ones_like(case.feeds[mask])})
        except RunFailed:
            return True
        exact = Tolerance(atol=0)
        return not all(compare(n, results[n], v, exact).passed for n, v in case.expected.items())


def _is_padded(mask: object) -> bool:
    return isinstance(mask, np.ndarray) and not mask.all()


def _fits(declared: ir.Shape | None, shape: tuple[int, ...], sizes: dict[str, int]) -> bool:
    if declared is None:
        return True
    stated = [dim if isinstance(dim, int) else sizes.get(dim.value or "", -1) for dim in declared]
    return len(stated) == len(shape) and all(
        wanted < 0 or wanted == size for wanted, size in zip(stated, shape, strict=True)
    )
