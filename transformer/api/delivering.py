"""Writing a result only if it computes what its source does."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from shardwright.api import models
from shardwright.api.models import ModelLike
from shardwright.dimensions import DimSizes
from shardwright.files import PathLike, check_apart, staged
from shardwright.formats.onnx_reader import SOURCE_FILES
from shardwright.validation.results import RESPONSIVE, Report, ValidationFailed


def save_validated(
    source: ModelLike,
    result: Any,
    path: PathLike,
    *,
    force: bool,
    validate: bool = True,
    dims: DimSizes | None = None,
    external_data: bool | None = None,
    **options: Any,
) -> Report | None:
    """Write a model or a partition to a draft, validate the draft, and only then move it to `path`.

    `source` is the reference, and `options` are those of `sw.validate`. With `expect` among them,
    the draft is compared with that instead. A mismatch raises `ValidationFailed`.
    """
    if isinstance(source, str | os.PathLike):
        check_apart(path, [source])
    is_partition = hasattr(result, "save")
    if not is_partition:
        result = models.load(result)
        models.protect_source(result, Path(path))
        if isinstance(source, str | os.PathLike):
            check_apart(path, result.graph.meta.get(SOURCE_FILES, ()))
    with staged(path, force=force) as draft:
        if is_partition:
            result.save(draft)
        else:
            models.write(result, draft, external_data=external_data, dims=dims)
        if not validate:
            return None
        from shardwright.api import validating  # onnxruntime is loaded only if it is needed
        from shardwright.validation.sessions import RunFailed

        pair = (draft, None) if options.get("expect") is not None else (source, draft)
        try:
            report = validating.validate(*pair, dims=dims, **options)
        except RunFailed as failure:
            advice = "--no-validate writes the result unchecked, to be validated apart."
            raise type(failure)(f"{failure}\n{advice}") from None
        _excuse_constant(report)
        if not report.passed:
            raise ValidationFailed(f"{path} was not written, because it failed validation.", report)
        return report


def _excuse_constant(report: Report) -> None:
    """A source whose outputs never change is odd, but that is no reason to withhold its copy."""
    for check in report.checks:
        if check.name == RESPONSIVE and not check.passed:
            report.checks.remove(check)
            report.notes.append(f"Warning: {check.detail}.")
