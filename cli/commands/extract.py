"""`shardwright extract`: the part of a model between values."""

from typing import Annotated

import typer

from shardwright.cli import terminal
from shardwright.cli.app import Dim, Force, Json, Model, NoValidate, Output, app
from shardwright.cli.conversions import ExternalData, SingleFile, facts, show_facts, storage
from shardwright.cli.verdicts import json_on_mismatch, show_verdict, verdict_json

_NAMES = "A value, a glob or a module path"


@app.command()
def extract(
    model: Model,
    output: Output,
    sources: Annotated[
        list[str] | None,
        typer.Option("--from", metavar="NAME", help=f"{_NAMES} to start at. Default: the inputs."),
    ] = None,
    targets: Annotated[
        list[str] | None,
        typer.Option("--to", metavar="NAME", help=f"{_NAMES} to end at. Default: the outputs."),
    ] = None,
    module: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH", help="A module of the source program, or a glob of modules."),
    ] = None,
    external_data: ExternalData = False,
    single_file: SingleFile = False,
    dim: Dim = None,
    no_validate: NoValidate = False,
    force: Force = False,
    json: Json = False,
) -> None:
    """Cut out the part of a model between values. What else it needs becomes an input."""
    from shardwright.api.converting import extract_with_record
    from shardwright.api.vouching import save_extracted
    from shardwright.dimensions import parse_dims
    from shardwright.files import check_output

    check_output(output, force=force)
    outside, dims = storage(output, external_data, single_file), parse_dims(dim)
    result = extract_with_record(model, sources or (), targets or (), module=module or ())
    with json_on_mismatch(json):
        report = save_extracted(
            model,
            result.model,
            output,
            force=force,
            validate=not no_validate,
            dims=dims,
            external_data=outside,
        )
    if result.added_inputs:
        names = ", ".join(map(repr, result.added_inputs))
        terminal.tell(f"note: the part also needs {names}: added to its inputs.")
    about = facts(result.model, output)
    if json:
        more = {"added_inputs": result.added_inputs, "validation": verdict_json(report)}
        terminal.show_json(about | more)
    else:
        show_facts(about)
        show_verdict(report)
