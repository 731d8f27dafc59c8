"""Comparing a candidate with its reference on some cases."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import msgspec

from shardwright import progress
from shardwright.validation.cases import Case
from shardwright.validation.comparing import Tolerance, compare, severity
from shardwright.validation.linking import Link
from shardwright.validation.results import Check, OutputResult, Report
from shardwright.validation.sessions import Level, RunFailed
from shardwright.validation.subjects import Subject


class Judge:
    """Runs a candidate on cases and writes the verdicts into a report."""

    def __init__(
        self, reference: Subject, candidate: Subject, tolerance: Tolerance, report: Report
    ) -> None:
        self.reference, self.candidate, self.report = reference, candidate, report
        self.link, self._tolerance = Link(reference, candidate), tolerance
        self._worst: dict[str, OutputResult] = {}

    def judge(self, cases: Sequence[Case]) -> None:
        """Compare every output on every case."""
        if self.link.unfed:
            detail = f"the candidate needs {self.link.unfed}, which the reference does not take"
            self.report.checks.append(Check("same inputs", False, detail))
            return
        with progress.task("Validating", len(cases) + 1) as advance:
            for case in cases:
                self._record(self._results(case, Level.PLAIN), case.label)
                advance(1)
        self.report.outputs = list(self._worst.values())

    def tolerance(self, name: str) -> Tolerance:
        """The tolerance for the value that the reference calls `name`."""
        ours, theirs = self.candidate.precision, self.reference.precision
        epsilons = [theirs.arithmetic.get(name, 0.0) if theirs else 0.0]
        if ours:
            epsilons.append(ours.arithmetic.get(self.link.outputs.get(name, name), 0.0))
        if ours and theirs and ours.storage != theirs.storage:
            epsilons += [ours.storage, theirs.storage]
        return replace(self._tolerance, epsilon=max(epsilons))

    def _results(self, case: Case, level: Level) -> list[OutputResult]:
        try:
            results = self.candidate.run(self.link.feeds(case.feeds), level)
        except RunFailed as failure:
            problem = f"the candidate does not run: {failure}"
            return [OutputResult(name, False, problem=problem) for name in case.expected]
        actual = self.link.results(results, case.expected)
        return [
            compare(name, actual[name], expected, self.tolerance(name))
            if name in actual
            else OutputResult(name, False, problem="the candidate has no such output")
            for name, expected in case.expected.items()
        ]

    def _record(self, results: list[OutputResult], label: str) -> None:
        for result in results:
            known = self._worst.get(result.name)
            if known is None or severity(result) > severity(known):
                self._worst[result.name] = msgspec.structs.replace(result, case=label)
