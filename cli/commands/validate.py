"""`shardwright validate`."""

import tempfile
from pathlib import Path
from typing import Annotated

import typer

from shardwright.cli import terminal
from shardwright.cli.app import Dim, Json, app
from shardwright.cli.verdicts import show_report
from shardwright.dimensions import parse_dims
from shardwright.files import check_apart


@app.command()
def validate(
    model: Annotated[
        Path, typer.Argument(metavar="MODEL", help="A model file or a partition folder.")
    ],
    candidate: Annotated[
        Path | None,
        typer.Argument(metavar="[CANDIDATE]", help="A model or a partition to compare with it."),
    ] = None,
    inputs: Annotated[
        list[Path] | None,
        typer.Option(metavar="PATH", help="An .npz file, or a folder of them. Repeatable."),
    ] = None,
    expect: Annotated[
        list[Path] | None,
        typer.Option(metavar="PATH", help="Recorded outputs: .npz files or ONNX test data."),
    ] = None,
    dim: Dim = None,
    rtol: Annotated[
        float | None,
        typer.Option(help="Alone, a fraction of each output's scale; with --atol, as in NumPy."),
    ] = None,
    atol: Annotated[float | None, typer.Option(help="The absolute error allowed.")] = None,
    seed: Annotated[int, typer.Option(help="Seeds the generated inputs and random ops.")] = 0,
    max_opset: Annotated[
        int | None, typer.Option(metavar="N", help="Fail if the opset is above N.")
    ] = None,
    allow_ops: Annotated[
        list[str] | None,
        typer.Option(metavar="OP,OP", help="Fail if any other op is used. Repeatable."),
    ] = None,
    max_memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Fail if a device holds more weights.")
    ] = None,
    max_traffic: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Fail if one call's collectives move more.")
    ] = None,
    junit: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write the verdict as JUnit XML.")
    ] = None,
    reproducer: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="Where a mismatch's inputs and subgraph go. [default: a new temporary folder]",
        ),
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Let --junit replace a file that is no JUnit report.")
    ] = False,
    json: Json = False,
) -> None:
    """Check a model's health, or compare a candidate or recorded outputs with it."""
    from shardwright.api import validating
    from shardwright.validation.junit import check_junit_path, write_junit

    if junit:
        check_apart(junit, [model, candidate, *(inputs or ()), *(expect or ())])
        check_junit_path(junit, force=force)
    folder = reproducer or Path(tempfile.mkdtemp(prefix="shardwright-mismatch-"))
    try:
        report = validating.validate(
            model,
            candidate,
            inputs=inputs or None,
            expect=expect or None,
            dims=parse_dims(dim),
            rtol=rtol,
            atol=atol,
            seed=seed,
            max_opset=max_opset,
            allowed_ops=allow_ops and [op.strip() for ops in allow_ops for op in ops.split(",")],
            max_memory=max_memory,
            max_traffic=max_traffic,
            reproducer=folder,
        )
    finally:
        if not reproducer and not any(folder.iterdir()):
            folder.rmdir()
    if junit:
        write_junit(report, str(candidate or model), junit)
    if json:
        terminal.show_json(report.to_json())
    else:
        show_report(report)
    raise typer.Exit(0 if report.passed else 1)
