"""Assertions about models, for pytest."""

from __future__ import annotations

from typing import Any

from shardwright.api.subjects import Source
from shardwright.api.validating import validate
from shardwright.validation.results import Report


def assert_equivalent(model: Source, candidate: Source, **options: Any) -> Report:
    """Fail, naming the first divergence, unless the candidate computes what the model does.

    The options are those of `sw.validate`.
    """
    __tracebackhide__ = True
    return _asserted(validate(model, candidate, **options))


def assert_healthy(model: Source, **options: Any) -> Report:
    """Fail unless the model passes `sw.validate` on its own, or against `expect`."""
    __tracebackhide__ = True
    return _asserted(validate(model, **options))


def _asserted(report: Report) -> Report:
    __tracebackhide__ = True
    if not report.passed:
        raise AssertionError(f"validation {report}")
    return report
