"""Writing a part of a model only if it gives the values that the whole model computes."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from shardwright.api.delivering import save_validated
from shardwright.api.models import ModelLike, load_as_onnx
from shardwright.dimensions import DimSizes
from shardwright.files import PathLike
from shardwright.graph.nodes import all_values, is_random
from shardwright.graph.regions import Regions
from shardwright.graph.values import nbytes
from shardwright.validation.results import Report

_MOST_UPSTREAM = 1 << 30
"""Bytes of weights before a part, past which running up to it costs far more than cutting it."""


def save_extracted(
    source: ModelLike,
    part: ir.Model,
    path: PathLike,
    *,
    force: bool,
    validate: bool = True,
    dims: DimSizes | None = None,
    external_data: bool | None = None,
) -> Report | None:
    """`save_validated` for the result of `extract`, fed with the source's own inner values.

    A part that draws random numbers, or lies behind over 1 GiB of weights, is instead run on
    generated inputs, and the file compared with the part in memory.
    """

    def save(reference: ModelLike, **options: Any) -> Report | None:
        return save_validated(
            reference, part, path, force=force, external_data=external_data, **options
        )

    if not validate:
        return save(source, validate=False)
    from shardwright.api.validating import sample_values

    whole = load_as_onnx(source)
    named, regions = {v.name: v for v in all_values(whole.graph)}, Regions(whole.graph)
    inputs = [named[value.name] for value in part.graph.inputs]
    outputs = [named[value.name] for value in part.graph.outputs]
    far = sum(map(nbytes, regions.between([], inputs).weights)) > _MOST_UPSTREAM
    if far or any(map(is_random, part.graph)):
        report = save(part, dims=dims)
        why = "over 1 GiB of weights lies before it" if far else "it draws random numbers"
        assert report is not None
        report.notes.append(f"The part ran on generated inputs, not inside the whole model: {why}.")
        return report
    wanted = list(dict.fromkeys([*inputs, *outputs]))
    required = [value for value in whole.graph.inputs if not value.is_initializer()]
    upstream = regions.of(regions.between([], wanted).nodes, inputs=required, outputs=wanted)
    names = [value.name or "" for value in upstream.outputs]
    cases = sample_values(upstream.to_model(whole), names, dims=dims)
    feeds, expected = (
        [{value.name: case[value.name or ""] for value in ends} for case in cases]
        for ends in (inputs, outputs)
    )
    return save(part, inputs=feeds, expect=expected)
