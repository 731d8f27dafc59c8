"""The verdict of a command that validates what it writes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from shardwright.cli import terminal

if TYPE_CHECKING:
    from shardwright.validation.results import Report


def show_verdict(report: Report | None) -> None:
    """Print how validation went, in a line or a few."""
    terminal.show("Not validated." if report is None else f"Validation {report}")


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
