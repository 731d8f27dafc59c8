"""Comparing a candidate with its reference on some cases."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import msgspec
import numpy as np

from shardwright import progress
from shardwright.validation import noise
from shardwright.validation.cases import Case
from shardwright.validation.comparing import SINGLE, Tolerance, compare, severity, tensors_in
from shardwright.validation.inquiry import Inquiry, dtypes_of
from shardwright.validation.linking import Link
from shardwright.validation.observing import Sight
from shardwright.validation.programs import Probe
from shardwright.validation.results import Check, Divergence, OutputResult, Report
from shardwright.validation.sessions import Level, RunFailed, Values
from shardwright.validation.subjects import Subject

OPTIMIZED = "optimized and unoptimized runs agree"

_FUSED_QUANTIZED = 2e-3
"""The epsilon that stands for integer kernels, which round biases and tables in their own ways."""
_CHAOS = 1e-2
_SMALL_CASE = 1 << 16
"""Elements of input up to which all of a model's values are expected to fit in memory at once."""


class Judge:
    """Runs a candidate on cases and writes the verdicts into a report."""

    def __init__(
        self, reference: Subject, candidate: Subject, tolerance: Tolerance, report: Report
    ) -> None:
        self.reference, self.candidate, self.report = reference, candidate, report
        self.link, self._tolerance = Link(reference, candidate), tolerance
        self._sides = [side.precision for side in (reference, candidate) if side.precision]
        self._quantizes = any(side.quantizes_activations for side in self._sides)
        self._inquiry: Inquiry | None = None
        self._dtypes: dict[str, np.dtype[np.generic]] | None = None
        self._excused: float | None = None
        self._refused: set[int] = set()
        self.failed_case: Case | None = None
        self.culprit: Sight | None = None

    def judge(self, cases: Sequence[Case], *, profile: bool = False) -> None:
        """Compare every output on every case, and on one with onnxruntime's optimizer on."""
        report = self.report
        if self.link.unfed:
            detail = f"the candidate needs {self.link.unfed}, which the reference does not take"
            report.checks.append(Check("same inputs", False, detail))
            return
        if renamed := self.link.renamed:
            pairs = ", ".join(f"{ours!r} for {theirs!r}" for theirs, ours in [*renamed.items()][:4])
            report.notes.append(f"Paired by position: {pairs}{', ...' * (len(renamed) > 4)}.")
        with progress.task("Validating", len(cases) + 1) as advance:
            outcomes = []
            for case in cases:
                if isinstance(actual := self._run(case, Level.PLAIN), RunFailed):
                    self._refused.add(id(case))
                outcomes.append((case, self._results(case, actual)))
                advance(1)
            self.candidate.close()
            self._settle(outcomes)
            if report.passed:
                self.judge_optimized(cases)
            if (profile or not report.passed) and (inquiry := self._inquire(_cheap(cases)[0])):
                report.profile = inquiry.profile()

    def tolerance(self, name: str) -> Tolerance:
        """The tolerance for the value that the reference calls `name`."""
        ours, theirs = self.candidate.precision, self.reference.precision
        epsilons = [theirs.arithmetic.get(name, 0.0) if theirs else 0.0]
        if ours and name in self.link.outputs:
            epsilons.append(ours.arithmetic.get(self.link.outputs[name], 0.0))
        elif ours:
            epsilons.append(ours.coarsest)
        if ours and theirs and ours.storage != theirs.storage:
            epsilons += [ours.storage, theirs.storage]
        return replace(self._tolerance, epsilon=max(epsilons))

    def _epsilon(self, names: Sequence[str]) -> float:
        """The rounding that the candidate adds to the reference's own."""
        ours, theirs = self.candidate.precision, self.reference.precision
        if ours and theirs and ours.has_integer_kernels and not theirs.has_integer_kernels:
            return _FUSED_QUANTIZED if theirs.quantizes_activations else 0.0
        return max(self.tolerance(name).epsilon for name in names)

    def _run(self, case: Case, level: Level) -> Values | RunFailed:
        try:
            results = self.candidate.run(self.link.feeds(case.feeds), level)
        except RunFailed as failure:
            return failure.with_traceback(None)
        return self.link.results(results, case.expected)

    def _results(self, case: Case, actual: Values | RunFailed) -> dict[str, OutputResult]:
        def result(name: str) -> OutputResult:
            if isinstance(actual, RunFailed):
                return OutputResult(name, False, problem=f"the candidate does not run: {actual}")
            if name not in actual:
                return OutputResult(name, False, problem="the candidate has no such output")
            return compare(name, actual[name], case.expected[name], self.tolerance(name))

        return {n: msgspec.structs.replace(result(n), case=case.label) for n in case.expected}

    def _settle(self, outcomes: list[tuple[Case, dict[str, OutputResult]]]) -> None:
        """Excuse what rounding explains, keep each output's worst result, and locate a failure."""
        results = {id(case): each for case, each in outcomes}
        failed: set[str] = set()
        for case in _cheap([case for case, _ in outcomes]):
            each = results[id(case)]
            doubted = [name for name in each if not each[name].passed and name not in failed]
            if not doubted:
                continue
            wrong = self._unexplained(case, doubted, each)
            for name in set(doubted) - wrong:
                each[name] = msgspec.structs.replace(each[name], passed=True, problem=None)
            if wrong and not failed:
                self._locate(case, wrong)
            failed |= wrong
        self.report.outputs = [
            max((each[name] for _, each in outcomes if name in each), key=severity)
            for name in dict.fromkeys(name for _, each in outcomes for name in each)
        ]
        if failed:
            self._advise()
        else:
            self._explain_excuse()

    def _inquire(self, case: Case, *, exactly: bool = False) -> Inquiry | None:
        program = self.reference.program
        stale = self._inquiry is None or (exactly and self._inquiry.case is not case)
        if program is not None and stale:
            coarse = self._quantizes or self._epsilon(list(case.expected)) > SINGLE
            self._inquiry = None  # Its values go before the next one's come.
            self._inquiry = Inquiry(
                program, self.candidate, self.link, self.tolerance, case, 0.1 if coarse else 1e-3
            )
        return self._inquiry

    def _unexplained(self, case: Case, names: list[str], each: dict[str, OutputResult]) -> set[str]:
        """Those of the outputs that differ for which rounding is no excuse."""
        if self._tolerance.is_explicit or id(case) in self._refused:
            return set(names)
        inquiry = self._inquire(case)
        inquiry = inquiry if self.candidate.is_on_view else None
        epsilon = self._epsilon(names)
        if inquiry and inquiry.anchors:
            wrong, error = inquiry.unexplained(case, names, epsilon)
        else:
            wrong = {name for name in names if each[name].max_abs_error is None}
            if rest := [name for name in names if name not in wrong]:
                wrong |= self._beyond_noise(case, self._run(case, Level.PLAIN), rest, epsilon)
            error = max(each[name].relative_error for name in names)
        # A piece that rounding alone moves this far would hide a fault: cut it finer.
        chaotic = not wrong and error > max(_CHAOS, 20 * epsilon)
        if inquiry and chaotic and inquiry.anchor_everything():
            wrong, error = inquiry.unexplained(case, names, epsilon)
        if len(wrong) < len(names):
            self._excused = max(self._excused or 0.0, error)
        return wrong

    def _explain_excuse(self) -> None:
        if self._excused is None:
            return
        if self._inquiry and self._inquiry.anchors:
            self.report.notes.append(
                "This model amplifies rounding, so it was judged piece by piece, each fed the "
                f"reference's values. No piece is off by over {self._excused:.1e} of its scale."
            )
        else:
            self.report.notes.append("The model's measured sensitivity to rounding explains that.")

    def _beyond_noise(
        self, case: Case, actual: Values | RunFailed, names: list[str], epsilon: float
    ) -> set[str]:
        """Those outputs that are further off than shaking the whole model moves them."""
        if isinstance(actual, RunFailed):
            return set(names)
        steady, run = self._shaken(case, epsilon)
        for moved in noise.movements(run, {name: steady[name] for name in names}):
            names = [
                name
                for name in names
                if not noise.explains(
                    moved[name], actual[name], case.expected[name], self.tolerance(name)
                )
            ]
            if not names:
                break
        return set(names)

    def _shaken(self, case: Case, epsilon: float) -> tuple[Values, Callable[[], Values]]:
        """The outputs of whichever side is on view, and a function that gives shaken ones."""
        link, reference, candidate = self.link, self.reference, self.candidate
        if (program := reference.program or candidate.program) is None:
            rng = np.random.default_rng(0)
            return case.expected, lambda: reference.run(
                noise.shaken_feeds(case.feeds, epsilon, rng)
            )
        feeds = case.feeds if reference.program else link.feeds(case.feeds)
        if self._dtypes is None and self._inquiry:
            self._dtypes = self._inquiry.dtypes
        elif self._dtypes is None:
            self._dtypes = dtypes_of(feeds | Probe(program).salvage(feeds)[0])
        shaker = noise.Shaker(self._dtypes, epsilon)
        if reference.program:
            probe = Probe(program, case.expected, edit=shaker)
            return case.expected, lambda: probe.run(shaker.feeds(feeds))
        probe = Probe(program, candidate.outputs, edit=shaker)
        steady = link.results(candidate.run(feeds), case.expected)
        return steady, lambda: link.results(probe.run(shaker.feeds(feeds)), case.expected)

    def _locate(self, case: Case, names: set[str]) -> None:
        self.failed_case = case
        inquiry = self._inquire(case, exactly=True)
        found = inquiry.locate(names, self._epsilon(list(names))) if inquiry else None
        if found:
            self.report.first_divergence, self.culprit = found
            return
        name = next(name for name in case.expected if name in names)
        program = self.reference.program or self.candidate.program
        value = program.values.get(name) if program else None
        node = value.producer() if value is not None else None
        detail = "nothing before it is known to differ"
        self.report.first_divergence = (
            Divergence(name, None, detail=detail)
            if node is None
            else Divergence(name, node.name or None, node.op_type, detail=detail)
        )

    def _advise(self) -> None:
        ours, theirs = self.candidate.precision, self.reference.precision
        if ours and theirs and ours.is_quantized != theirs.is_quantized:
            self.report.notes.append(
                "Only one side is quantized, which loses accuracy on purpose. State the loss that "
                "you accept with --rtol, as a fraction of each output's scale."
            )

    def judge_optimized(self, cases: Sequence[Case]) -> None:
        """Check the candidate at onnxruntime's default level, which is how users will run it."""
        if not self.candidate.optimizes:
            return
        case = _cheap(cases)[0]
        actual = self._run(case, Level.DEFAULT)
        results = self._results(case, actual)
        wrong = [name for name, result in results.items() if not result.passed]
        excuse = self._optimizer_excuse(case, actual, results, wrong) if wrong else ""
        self.candidate.close()
        if excuse is None:
            self.failed_case = case
            detail = (
                f"with onnxruntime's optimizer on, output {wrong[0]!r}: {results[wrong[0]].problem}"
            )
            self.report.checks.append(Check(OPTIMIZED, False, detail))
        else:
            self.report.checks.append(Check(OPTIMIZED, True, excuse))

    def _optimizer_excuse(
        self,
        case: Case,
        actual: Values | RunFailed,
        results: dict[str, OutputResult],
        wrong: list[str],
    ) -> str | None:
        """Why an optimized run differs, if that is no fault of the candidate's."""

        def agrees(case: Case, actual: Values | RunFailed) -> bool:
            return all(result.passed for result in self._results(case, actual).values())

        self.candidate.close()
        worst = max(results[name].relative_error for name in wrong)
        moves = f"the optimizer moves the outputs by {worst:.1e} of their scale"
        if any(side.is_quantized for side in self._sides) and agrees(
            case, self._run(case, Level.PRECISE)
        ):
            return f"{moves}: it runs dequantized products in 8 bits"
        self.candidate.close()
        if self.reference is not self.candidate and self.reference.optimizes:
            try:
                theirs = self.reference.run(case.feeds, Level.DEFAULT)
            except RunFailed:
                return "the reference does not run with the optimizer on"
            finally:
                self.reference.close()
            if agrees(replace(case, expected=theirs), actual):
                return f"{moves}, and the reference's alike"
        if isinstance(actual, RunFailed):
            return None
        epsilon = max(self._epsilon(wrong), _FUSED_QUANTIZED * self._quantizes)
        if not self._beyond_noise(case, actual, wrong, epsilon):
            return f"{moves}, which this model's sensitivity to rounding explains"
        return None


def _cheap(cases: Sequence[Case]) -> list[Case]:
    """The cases in their order, except that large ones come last, the smallest first."""

    def cost(case: Case) -> int:
        return max(sum(array.size for array in tensors_in([*case.feeds.values()])), _SMALL_CASE)

    return sorted(cases, key=cost)
