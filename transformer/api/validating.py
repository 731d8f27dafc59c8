"""Checking a model's health, or comparing a candidate with it."""

from __future__ import annotations

import math
import os
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import replace
from numbers import Integral
from pathlib import Path

from shardwright.api.subjects import Function, Opened, Source, WeightsMissing, opened
from shardwright.dimensions import DimSizes, check_dims, parse_bytes
from shardwright.errors import ShardwrightError, nearest
from shardwright.files import PathLike, staged
from shardwright.formats.versions import require_runnable
from shardwright.validation import evidence, health, policies
from shardwright.validation.cases import Case, Cases
from shardwright.validation.comparing import Tolerance
from shardwright.validation.judging import Judge
from shardwright.validation.partitions import PartitionSubject
from shardwright.validation.programs import Probe
from shardwright.validation.recorded import Recordings, conformed, holds_inputs, read_recordings
from shardwright.validation.results import Check, Report
from shardwright.validation.sessions import LoadFailed, RunFailed, Values
from shardwright.validation.subjects import ForeignSubject, Subject


def validate(
    model: Source,
    candidate: Source | None = None,
    *,
    inputs: Recordings | None = None,
    expect: Recordings | Function | None = None,
    dims: DimSizes | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    seed: int = 0,
    max_opset: int | None = None,
    allowed_ops: Collection[str] | None = None,
    max_memory: int | str | None = None,
    max_traffic: int | str | None = None,
    reproducer: PathLike | None = None,
    profile: bool = False,
) -> Report:
    """Compare a candidate with a model, or the model with `expect`, or else check its health.

    `inputs` and `expect` are dictionaries of arrays, .npz files, folders of those or of ONNX's test
    data, or lists; `expect` may also be a function from inputs to outputs. Inputs that are not
    given are generated, at the sizes in `dims`. `rtol` alone is a fraction of each output's scale;
    with `atol`, both mean what they do in NumPy. The `max_` limits and `allowed_ops` apply to the
    candidate if there is one. On a mismatch, the new folder `reproducer` gets the inputs and the
    smallest failing subgraph. `profile` measures each value's error even if all outputs agree.
    """
    _check_options(candidate, expect, rtol, atol, seed, reproducer)
    memory, traffic = (None if n is None else parse_bytes(n) for n in (max_memory, max_traffic))
    alone, report = candidate is None and expect is None, Report()
    if inputs is None and not callable(expect) and holds_inputs(expect):
        inputs = expect
    with ExitStack() as stack:
        try:
            first = opened(model, seed, stack)
        except WeightsMissing as problem:
            if not alone:
                raise
            return Report(checks=[Check(health.DATA, False, str(problem).rstrip("."))])
        if alone and isinstance(model, str | os.PathLike) and Path(model).is_file():
            require_runnable(first.model)
        second = first if candidate is None else opened(candidate, seed, stack, first)
        check_dims(dims, first.signature.symbols)
        if second.subject.is_xla and not first.subject.is_xla and inputs is None:
            dims = _with_frozen_sizes(first, second, dims or {}, report)
        report.checks += policies.check_limits(
            second.model,
            second.subject,
            dims or {},
            max_opset,
            allowed_ops,
            memory,
            traffic,
        )
        reference = first.subject
        if callable(expect):
            reference = ForeignSubject(first.model, "the reference", expect)
        elif expect is not None:
            reference = ForeignSubject(first.model, "the recorded outputs", lambda _: {})
        split = isinstance(second.subject, PartitionSubject)
        search = Cases(first.signature, reference.run, dims or {}, seed, negative_indices=split)
        judge = Judge(reference, second.subject, Tolerance(rtol=rtol, atol=atol), report)
        if alone:
            _examine(first, search, inputs, judge)
        else:
            cases = _cases(first, reference, search, inputs)
            if expect is not None and not callable(expect):
                cases = _recorded(first, cases, inputs, expect, report)
            recorded = expect is not None and not callable(expect)
            report.checks += evidence.weigh(cases, None if recorded else search)
            report.cases = [case.label for case in cases]
            reference.close()
            judge.judge(cases, profile=profile)
        if reproducer is not None and judge.failed_case is not None:
            whole = [] if expect is not None else [model, candidate][: 2 - alone]
            options = {"--rtol": rtol, "--atol": atol, "--seed": seed or None}
            report.reproducer = _reproduce(judge, Path(reproducer), whole, options)
    return report


def _with_frozen_sizes(source: Opened, raised: Opened, dims: DimSizes, report: Report) -> DimSizes:
    """`dims`, and for the other symbols the sizes at which a model was written as StableHLO."""
    shapes = {value.name: value.shape or () for value in raised.model.graph.inputs}
    frozen = {
        label: size
        for port in source.signature.inputs
        for label, size in zip(port.shape or (), shapes.get(port.name, ()), strict=False)
        if isinstance(label, str) and isinstance(size, int) and label not in dims
    }
    if frozen:
        sizes = ", ".join(f"{name}={size}" for name, size in frozen.items())
        report.notes.append(f"The candidate takes only {sizes}, and was compared there.")
    return {**frozen, **dims}


def _check_options(
    candidate: object,
    expect: object,
    rtol: float | None,
    atol: float | None,
    seed: int,
    reproducer: PathLike | None,
) -> None:
    if candidate is not None and expect is not None:
        raise ShardwrightError("give a candidate or --expect, and not both.")
    for name, bound in (("rtol", rtol), ("atol", atol)):
        if bound is not None and not 0 <= bound < math.inf:
            raise ShardwrightError(f"{name} is {bound}. Give a number that is not negative.")
    if not isinstance(seed, Integral) or seed < 0:
        raise ShardwrightError(f"the seed is {seed!r}. Give a whole number that is not negative.")
    folder = None if reproducer is None else Path(reproducer)
    if folder and folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise ShardwrightError(f"{folder} already exists. Give the reproducer a new folder.")


def _cases(
    source: Opened, reference: Subject, search: Cases, inputs: Recordings | None
) -> list[Case]:
    """The cases to compare on. A reference that runs on none is an error."""
    try:
        cases = _search(source, search, inputs)
    except LoadFailed as failure:
        raise LoadFailed(f"onnxruntime cannot load {reference.label}: {failure}.") from None
    except RunFailed as failure:
        raise RunFailed(f"{reference.label} {failure}.") from None
    if search.unmet:
        raise ShardwrightError(
            f"{reference.label} does not run {search.unmet[0]}. Give other sizes with --dim."
        )
    return cases


def _search(source: Opened, search: Cases, inputs: Recordings | None) -> list[Case]:
    ports = list(source.model.graph.inputs)
    if inputs is None:
        return search.generated()
    return [
        search.completed(label, conformed(label, values, "input", ports))
        for label, values in read_recordings(inputs, "input", ports)
    ]


def _recorded(
    source: Opened, cases: list[Case], inputs: Recordings | None, expect: Recordings, report: Report
) -> list[Case]:
    """The cases, with the recorded outputs as what is expected."""
    ports = list(source.model.graph.outputs)
    recordings = read_recordings(expect, "output", ports)
    if inputs is None and source.signature.inputs:
        raise ShardwrightError("--expect needs the inputs that gave those outputs. Add --inputs.")
    if inputs is not None and len(cases) != len(recordings):
        raise ShardwrightError(
            f"there are {len(cases)} sets of inputs and {len(recordings)} of expected outputs. "
            "Give one of each for every call."
        )
    result = []
    for case, (label, values) in zip(cases, recordings, strict=False):
        if case.made_up:
            raise ShardwrightError(
                f"{case.label} lacks the input {case.made_up[0]!r}. With --expect, give them all."
            )
        if not values:
            raise ShardwrightError(f"{label} holds no output. Record the outputs again.")
        result.append(replace(case, expected=conformed(label, values, "output", ports)))
    if unchecked := [n for n in source.subject.outputs if all(n not in c.expected for c in result)]:
        report.notes.append(f"Not recorded, and so not compared: {', '.join(unchecked)}.")
    return result


def _examine(source: Opened, search: Cases, inputs: Recordings | None, judge: Judge) -> None:
    report, subject = judge.report, source.subject
    report.checks += [Check(health.WELL_FORMED, True), Check(health.DATA, True)]
    try:
        cases = _search(source, search, inputs)
    except RunFailed as failure:
        report.checks.append(Check(health.RUNS, False, str(failure)))
        return
    examiner = health.Health(source.model, subject, source.signature, search, report)
    examiner.examine(cases, generated=inputs is None)
    report.cases = [case.label for case in cases]
    judge.judge_optimized(cases)


def _reproduce(
    judge: Judge, folder: Path, whole: Sequence[object], options: dict[str, float | None]
) -> str | None:
    from shardwright.validation.reproducer import write_reproducer

    assert judge.failed_case is not None
    arguments = [os.path.abspath(p) for p in whole if isinstance(p, str | os.PathLike)]  # noqa: PTH100
    if len(arguments) < len(whole) or not whole:
        arguments = []
    else:
        arguments += [f"{name}={value}" for name, value in options.items() if value is not None]
    with staged(folder, force=False) as draft:
        feeds = judge.failed_case.feeds
        return write_reproducer(draft, folder.absolute(), feeds, judge.culprit, arguments)


def runner(model: Source, *, seed: int = 0) -> Function:
    """A function from a model's inputs to its outputs, by name, run as a reference is."""
    return opened(model, seed, ExitStack()).subject.run


def sample_values(
    model: Source,
    names: Sequence[str] | None = None,
    *,
    inputs: Recordings | None = None,
    dims: DimSizes | None = None,
    seed: int = 0,
) -> list[Values]:
    """For each set of inputs that `validate` would use: those, and the named values (or all)."""
    with ExitStack() as stack:
        source = opened(model, seed, stack)
        subject, signature = source.subject, source.signature
        check_dims(dims, signature.symbols)
        cases = _cases(source, subject, Cases(signature, subject.run, dims or {}, seed), inputs)
    if names is not None and set(names) <= {*subject.inputs, *subject.outputs}:
        return [c.feeds | {n: v for n, v in c.expected.items() if n in names} for c in cases]
    if (program := subject.program) is None:
        raise ShardwrightError(
            f"only the outputs of {subject.label} can be seen. Convert it to ONNX."
        )
    for name in names or ():
        if name not in program.values:
            raise ShardwrightError(f"no value is named {name!r}. {nearest(name, program.values)}")
    probe = Probe(program, names)
    return [case.feeds | program.narrowed(probe.run(case.feeds)) for case in cases]
