"""Checking a model's health, or comparing a candidate with it."""

from __future__ import annotations

import math
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, Protocol, TypeAlias, runtime_checkable

import onnx_ir as ir

from shardwright.api.models import ModelLike, load
from shardwright.dimensions import DimSizes, check_dims
from shardwright.errors import ShardwrightError
from shardwright.files import PathLike
from shardwright.formats.onnx_reader import require_weights
from shardwright.formats.stablehlo.dialects import is_stablehlo
from shardwright.rules.inlining import inline
from shardwright.validation import evidence
from shardwright.validation.cases import Case, Cases
from shardwright.validation.comparing import Tolerance
from shardwright.validation.judging import Judge
from shardwright.validation.partitions import PartitionSubject
from shardwright.validation.programs import Probe
from shardwright.validation.recorded import Recordings, conformed, read_recordings
from shardwright.validation.results import Check, Report
from shardwright.validation.sessions import LoadFailed, RunFailed, Values
from shardwright.validation.signature import Signature
from shardwright.validation.subjects import ForeignSubject, OnnxSubject, Subject

Function: TypeAlias = Callable[[Values], Mapping[str, Any]]


@runtime_checkable
class Savable(Protocol):
    """A partition that is still in memory."""

    def save(self, path: PathLike, /) -> object: ...


def validate(
    model: ModelLike,
    candidate: ModelLike | Savable | None = None,
    *,
    inputs: Recordings | None = None,
    expect: Recordings | Function | None = None,
    dims: DimSizes | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    seed: int = 0,
) -> Report:
    """Compare a candidate with a model, or the model with the outputs in `expect`."""
    for name, bound in (("rtol", rtol), ("atol", atol)):
        if bound is not None and not 0 <= bound < math.inf:
            raise ShardwrightError(f"{name} is {bound}. Give a number that is not negative.")
    report = Report()
    with ExitStack() as stack:
        source, reference = _open(model, seed)
        stack.enter_context(closing(reference))
        signature = Signature(source)
        check_dims(dims, signature.symbols)
        other: Subject
        if callable(expect):
            reference, other = ForeignSubject(source, "the reference", expect), reference
        elif isinstance(candidate, Savable):
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "partition"
            candidate.save(folder)
            other = PartitionSubject(folder, "the partition")
        elif isinstance(candidate, str | os.PathLike) and Path(candidate).is_dir():
            other = PartitionSubject(Path(candidate), str(candidate))
        else:
            other = reference if candidate is None else _open(candidate, seed, source)[1]
        stack.enter_context(closing(other))
        cases = _cases(source, reference, Cases(signature, reference.run, dims or {}, seed), inputs)
        if expect is not None and not callable(expect):
            ports = list(source.graph.outputs)
            cases = [
                Case(case.label, case.feeds, conformed(label, values, "output", ports), case.sizes)
                for case, (label, values) in zip(
                    cases, read_recordings(expect, "output", ports), strict=True
                )
            ]
        report.cases = [case.label for case in cases]
        if not evidence.has_numbers(cases):
            report.checks.append(Check(evidence.FINITE, False, "the reference gives only NaN"))
        reference.close()
        Judge(reference, other, Tolerance(rtol=rtol, atol=atol), report).judge(cases)
    return report


def _open(
    source: ModelLike, seed: int, reference: ir.Model | None = None
) -> tuple[ir.Model, Subject]:
    model = load(source)
    require_weights(model)
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    if is_stablehlo(model):
        from shardwright.formats.stablehlo.xla import XlaProgram

        return model, ForeignSubject(model, str(path or "the model"), XlaProgram(model).run)
    inline(model)
    binary = path if path and path.suffix.lower() != ".onnxtxt" else None
    return model, OnnxSubject(model, str(path or "the model"), binary, seed, reference)


def _cases(
    model: ir.Model, reference: Subject, search: Cases, inputs: Recordings | None
) -> list[Case]:
    ports = list(model.graph.inputs)
    try:
        if inputs is not None:
            return [
                search.completed(label, conformed(label, values, "input", ports))
                for label, values in read_recordings(inputs, "input", ports)
            ]
        if cases := search.generated():
            return cases
    except LoadFailed as failure:
        raise ShardwrightError(f"onnxruntime cannot load {reference.label}: {failure}.") from None
    raise ShardwrightError(
        f"{reference.label} accepts none of the generated inputs: {search.rejected[0][1]}. "
        "Give sizes with --dim, or real inputs with --inputs."
    )


def runner(model: ModelLike, *, seed: int = 0) -> Function:
    """A function from a model's inputs to its outputs, by name, run as a reference is."""
    return _open(model, seed)[1].run


def sample_values(
    model: ModelLike,
    names: Sequence[str] | None = None,
    *,
    inputs: Recordings | None = None,
    dims: DimSizes | None = None,
    seed: int = 0,
) -> list[Values]:
    """For each set of inputs that `validate` would use: those, and the named values (or all)."""
    source, subject = _open(model, seed)
    signature = Signature(source)
    check_dims(dims, signature.symbols)
    with closing(subject):
        cases = _cases(source, subject, Cases(signature, subject.run, dims or {}, seed), inputs)
    if subject.program is None:
        raise RunFailed(f"the values inside {subject.label} are not on view. Convert it to ONNX.")
    probe = Probe(subject.program, names)
    return [case.feeds | subject.program.narrowed(probe.run(case.feeds)) for case in cases]
