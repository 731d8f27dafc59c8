"""`shardwright convert`: another format, opset, IR version, size or precision."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from shardwright.cli import terminal
from shardwright.cli.app import Dim, Force, Json, Model, NoValidate, Output, app
from shardwright.cli.conversions import ExternalData, SingleFile, facts, show_facts, storage
from shardwright.cli.verdicts import json_on_mismatch, show_verdict, verdict_json
from shardwright.errors import ShardwrightError

if TYPE_CHECKING:
    from shardwright.api.halving import Float16Record

_MOST_ROWS = 12


@app.command()
def convert(
    model: Model,
    output: Output,
    opset: Annotated[int | None, typer.Option(help="The opset to convert to, up or down.")] = None,
    ir_version: Annotated[int | None, typer.Option(help="The IR version to convert to.")] = None,
    fix_dim: Annotated[
        list[str] | None, typer.Option(metavar="NAME=SIZE", help="Freeze a symbolic dimension.")
    ] = None,
    rename_dim: Annotated[
        list[str] | None, typer.Option(metavar="OLD=NEW", help="Rename a symbolic dimension.")
    ] = None,
    float16: Annotated[
        bool, typer.Option("--float16", help="Use float16 behind the same inputs and outputs.")
    ] = False,
    keep_float32: Annotated[
        list[str] | None,
        typer.Option(
            metavar="GLOB", help="Nodes, op types, modules or values to leave in float32."
        ),
    ] = None,
    external_data: ExternalData = False,
    single_file: SingleFile = False,
    dim: Dim = None,
    inputs: Annotated[
        Path | None, typer.Option(help="Inputs (.npz) to validate and find overflows with.")
    ] = None,
    rtol: Annotated[
        float | None, typer.Option(help="The error to accept, as a fraction of an output's scale.")
    ] = None,
    atol: Annotated[float | None, typer.Option(help="The absolute error to accept.")] = None,
    no_validate: NoValidate = False,
    force: Force = False,
    json: Json = False,
) -> None:
    """Convert a model's opset, sizes, precision or format: .onnx, .onnxtxt, .mlir, .mlirbc."""
    import msgspec

    from shardwright.api.converting import convert_with_record, sizes_to_compare_at
    from shardwright.api.models import raise_for
    from shardwright.api.vouching import save_converted
    from shardwright.dimensions import parse_dims
    from shardwright.files import check_output

    check_output(output, force=force)
    outside = storage(output, external_data, single_file)
    if output.suffix.lower().startswith(".mlir") and (opset, ir_version) != (None, None):
        raise ShardwrightError(f"{output} is StableHLO, which has no --opset or --ir-version.")
    fixed = {name: _size(name, text) for name, text in _pairs("--fix-dim", fix_dim).items()}
    dims = sizes_to_compare_at(parse_dims(dim), fixed)
    result = convert_with_record(
        model,
        opset=opset,
        ir_version=ir_version,
        fix_dim=fixed,
        rename_dim=_pairs("--rename-dim", rename_dim),
        float16=float16,
        keep_float32=keep_float32 or (),
        find_overflows=not no_validate,
        inputs=inputs,
        dims=dims,
    )
    raise_for(output, result.model, None)  # now, so that the account below is of what is written
    with json_on_mismatch(json), _way_out(float16):
        report = save_converted(
            model,
            result.model,
            output,
            force=force,
            validate=not no_validate,
            dims=dims,
            external_data=outside,
            inputs=inputs,
            rtol=rtol,
            atol=atol,
        )
    about = facts(result.model, output)
    if json:
        record = msgspec.to_builtins(result.float16)
        terminal.show_json({**about, "float16": record, "validation": verdict_json(report)})
        return
    show_facts(about)
    if result.float16 is not None:
        _show_float16(result.float16)
    show_verdict(report)


@contextmanager
def _way_out(float16: bool) -> Iterator[None]:
    """Rounding, unlike a fault, is the user's to accept."""
    from shardwright.validation.results import ValidationFailed

    try:
        yield
    except ValidationFailed as failure:
        if float16:
            advice = "Keep the sensitive nodes with --keep-float32, or accept the loss with --rtol."
            failure.args = (f"{failure}\n{advice}",)
        raise


def _pairs(option: str, texts: list[str] | None) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in texts or ():
        name, _, value = (part.strip() for part in text.rpartition("="))
        if not name or not value:
            form = "batch=1" if option == "--fix-dim" else "s0=batch"
            raise ShardwrightError(f"{option} {text!r} needs two sides, such as {form}.")
        if pairs.setdefault(name, value) != value:
            raise ShardwrightError(f"{option} gives {name!r} twice. Give it once.")
    return pairs


def _size(name: str, text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 19):
        raise ShardwrightError(f"--fix-dim: {name!r} cannot be {text!r}. Give a size of 0 or more.")
    return int(text)


def _show_float16(record: Float16Record) -> None:
    terminal.show(f"{record.converted_nodes:,} nodes compute in float16.")
    clamped = [(c.value, f"{c.before:.3g}", f"{c.after:.3g}") for c in record.clamped]
    kept = [(k.node or "", k.op, k.reason) for k in record.kept_float32]
    tables = (["clamped", ">from", ">to"], clamped), (["kept in float32", "op", "because"], kept)
    for headers, rows in tables:
        if rows:
            terminal.show_table(headers, rows[:_MOST_ROWS])
            more = len(rows) - _MOST_ROWS
            terminal.show(f"... and {more:,} more: --json lists them all.\n" if more > 0 else "")
    for note in record.notes:
        terminal.show(note)
