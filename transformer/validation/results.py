"""What a validation found."""

from __future__ import annotations

import json
from typing import Any

import msgspec
from msgspec import Struct

from shardwright.errors import ShardwrightError

RESPONSIVE = "outputs depend on inputs"


class OutputResult(Struct, frozen=True):
    """One output, on the inputs where it did worst."""

    name: str
    passed: bool
    max_abs_error: float | None = None
    """None if the two sides could not be subtracted."""
    scale: float | None = None
    """The largest magnitude in the reference, masks' sentinels aside."""
    tolerance: float | None = None
    index: tuple[int, ...] | None = None
    problem: str | None = None
    case: str | None = None

    @property
    def relative_error(self) -> float:
        """The error as a fraction of the scale."""
        return (self.max_abs_error or 0.0) / (self.scale or 1.0)


class Divergence(Struct, frozen=True):
    """The first value that differs on the way to an output that failed."""

    value: str
    node: str | None
    op: str | None = None
    module: str | None = None
    device: int | None = None
    reference_value: str | None = None
    """What the reference calls the value."""
    max_abs_error: float | None = None
    scale: float | None = None
    index: tuple[int, ...] | None = None
    detail: str | None = None

    def __str__(self) -> str:
        words = [repr(self.value)]
        if self.op:
            words.append(f"from the {self.op} node" + (f" {self.node!r}" if self.node else ""))
        if self.module:
            words.append(f"in {self.module}")
        if self.device is not None:
            words.append(f"on device {self.device}")
        return " ".join(words) + (f": {self.detail}" if self.detail else "")


class Check(Struct, frozen=True):
    """A question other than whether an output agrees."""

    name: str
    passed: bool
    detail: str = ""


class Drift(Struct, frozen=True):
    """How far one intermediate value is from the reference's, as a fraction of its size."""

    value: str
    error: float


class Report(Struct):
    """The verdict, and all that led to it."""

    outputs: list[OutputResult] = []
    checks: list[Check] = []
    first_divergence: Divergence | None = None
    cases: list[str] = []
    """The sets of inputs that were run."""
    notes: list[str] = []
    profile: list[Drift] = []
    """In graph order. It is measured on a mismatch, or when asked for."""
    reproducer: str | None = None
    """The command that reruns the smallest failing subgraph, if one was written."""

    @property
    def passed(self) -> bool:
        """Whether every output agreed and every check held."""
        return all(o.passed for o in self.outputs) and all(c.passed for c in self.checks)

    def __bool__(self) -> bool:
        return self.passed

    @property
    def worst(self) -> OutputResult | None:
        """The output that failed or, if none did, that is furthest from the reference."""
        return max(self.outputs, key=lambda o: (not o.passed, o.relative_error), default=None)

    def problems(self) -> list[str]:
        """A line for each thing that failed."""
        lines = [f"{check.name}: {check.detail}" for check in self.checks if not check.passed]
        failed = [output for output in self.outputs if not output.passed]
        for output in failed[:5]:
            where = f" ({output.case})" if output.case else ""
            lines.append(f"output {output.name!r}{where}: {output.problem}")
        if failed[5:]:
            lines.append(f"{len(failed) - 5} more outputs differ")
        if self.first_divergence:
            lines.append(f"first divergence: {self.first_divergence}")
        return lines

    def __str__(self) -> str:
        if not self.passed:
            return "\n".join(["failed", *self.problems(), *self.notes])
        text = f"passed on {len(self.cases)} set{'s' * (len(self.cases) != 1)} of inputs"
        if (worst := self.worst) is not None and worst.max_abs_error is not None:
            text += f"; largest error {worst.max_abs_error:.2g}"
            if worst.max_abs_error:
                text += f" ({worst.relative_error:.1e} of the scale of {worst.name!r})"
        return "\n".join([text, *self.notes])

    def to_json(self) -> dict[str, Any]:
        """Plain data. A number that is not finite is null."""
        fields = json.loads(msgspec.json.encode(self))
        del fields["profile"]
        return {"passed": self.passed, **fields}


class ValidationFailed(ShardwrightError):
    """A result does not compute what its source does, and so was not written."""

    exit_code = 1

    def __init__(self, message: str, report: Report) -> None:
        super().__init__("\n".join([message, *report.problems(), *report.notes]))
        self.report = report
