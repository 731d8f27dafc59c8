"""Choosing what a converted or extracted model is compared with before it is written."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import onnx_ir as ir

from shardwright.api.delivering import save_validated
from shardwright.api.models import ModelLike, load, load_as_onnx
from shardwright.dimensions import DimSizes
from shardwright.errors import ShardwrightError
from shardwright.files import PathLike, check_apart
from shardwright.formats.onnx_reader import SOURCE_FILES
from shardwright.formats.onnx_writer import to_proto
from shardwright.graph.nodes import all_values, is_random
from shardwright.graph.regions import Regions
from shardwright.graph.values import nbytes
from shardwright.validation.results import Report, ValidationFailed

if TYPE_CHECKING:
    from shardwright.validation.sessions import Values

_LARGE = 1 << 31
"""Bytes of weights past which running a model up to a part costs far more than cutting it out."""


def save_converted(
    source: ModelLike, result: ir.Model, path: PathLike, **options: Any
) -> Report | None:
    """`save_validated`, with onnx.reference for a source that onnxruntime cannot load.

    That is often why a model is converted.
    """
    if not options.get("validate", True):
        return save_validated(source, result, path, **options)
    from shardwright.validation.sessions import LoadFailed

    try:
        return save_validated(source, result, path, **options)
    except LoadFailed as failure:
        refusal = failure
    from onnx.reference import ReferenceEvaluator

    try:
        evaluator = ReferenceEvaluator(to_proto(load(source)))
    except Exception:  # It raises anything for a model that it cannot run either.
        raise ShardwrightError(f"{refusal}\nTo convert it unchecked, use --no-validate.") from None

    def expect(feeds: Values) -> Values:
        return dict(zip(evaluator.output_names, evaluator.run(None, feeds), strict=True))

    symbols = {str(d) for v in result.graph.inputs for d in v.shape or () if not isinstance(d, int)}
    options["dims"] = {k: v for k, v in (options.get("dims") or {}).items() if k in symbols}
    report = save_validated(source, result, path, expect=expect, **options)
    assert report is not None
    report.notes.append("onnxruntime cannot load the source, so the reference was onnx.reference.")
    return report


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

    A part of a model over 2 GiB, or one that draws random numbers, is instead run on generated
    inputs, if it accepts any, and the file is compared with the part in memory.
    """

    def save(reference: ModelLike, **options: Any) -> Report | None:
        return save_validated(
            reference, part, path, force=force, external_data=external_data, **options
        )

    check_apart(path, part.graph.meta.get(SOURCE_FILES, ()))
    if not validate:
        return save(source, validate=False)
    from shardwright.api.validating import sample_values

    whole = load_as_onnx(source)
    large = sum(map(nbytes, whole.graph.initializers.values())) > _LARGE
    if large or any(map(is_random, part.graph)):
        try:
            report = save(part, dims=dims)
        except ValidationFailed:
            raise
        except ShardwrightError:
            pass  # no generated inputs suit it; any other error comes again below
        else:
            assert report is not None
            why = "the model is over 2 GiB" if large else "it draws random numbers"
            report.notes.append(f"The part ran alone, on generated inputs, because {why}.")
            return report
    named, regions = {v.name: v for v in all_values(whole.graph)}, Regions(whole.graph)
    inputs = [named[value.name] for value in part.graph.inputs]
    outputs = [named[value.name] for value in part.graph.outputs]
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
