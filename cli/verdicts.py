"""The verdict of a command that validates what it writes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from shardwright.cli import terminal

if TYPE_CHECKING:
    from shardwright.validation.results import Report


_MOST_ROWS = 12


def show_verdict(report: Report | None) -> None:
    """Print how validation went, in a line or a few."""
    terminal.show("Not validated." if report is None else f"Validation {report}")


def show_report(report: Report) -> None:
    """Print all that `validate` found."""
    terminal.show("Inputs: " + ("; ".join(dict.fromkeys(report.cases)) or "none ran"))
    if report.checks:
        rows = [(check.name, _mark(check.passed), check.detail) for check in report.checks]
        terminal.show_table(["Check", "Result", "Detail"], rows)
    ranked = sorted(report.outputs, key=lambda output: (output.passed, -output.relative_error))
    if compared := [o for o in ranked if o.max_abs_error is not None or not o.passed]:
        terminal.show_table(
            ["Output", "Result", ">Largest error", ">Scale", ">Tolerance"],
            [
                (o.name, _mark(o.passed), *map(_number, (o.max_abs_error, o.scale, o.tolerance)))
                for o in compared[:_MOST_ROWS]
            ],
        )
        if rest := compared[_MOST_ROWS:]:
            terminal.show(f"... and {len(rest)} more, of which {sum(o.passed for o in rest)} pass")
    terminal.show()
    show_verdict(report)
    if report.reproducer:
        terminal.show(f"rerun: {report.reproducer}")


def _mark(passed: bool) -> str:
    return "pass" if passed else "FAIL"


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.3g}"


def verdict_json(report: Report | None) -> dict[str, Any] | None:
    """What a command's JSON holds under `validation`."""
    return None if report is None else report.to_json()


@contextmanager
def json_on_mismatch(wanted: bool) -> Iterator[None]:
    """Around `save_validated`: under `--json`, a mismatch still prints its one object."""
    from shardwright.validation.results import ValidationFailed

    try:
        yield
    except ValidationFailed as failure:
        if wanted:
            terminal.show_json({"passed": False, "validation": failure.report.to_json()})
        raise
