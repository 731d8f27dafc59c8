"""`shardwright batch`: a model for one example becomes one for any number."""

from typing import Annotated

import typer

from shardwright.cli import terminal
from shardwright.cli.app import Dim, Force, Json, Model, NoValidate, Output, app
from shardwright.cli.conversions import facts, show_facts
from shardwright.cli.verdicts import json_on_mismatch, show_verdict, verdict_json

_MOST_OPS = 8


@app.command()
def batch(
    model: Model,
    output: Output,
    inputs: Annotated[
        list[str] | None,
        typer.Option("--input", metavar="NAME", help="An input to batch, or a glob. Default: all."),
    ] = None,
    existing_axis: Annotated[
        int | None,
        typer.Option(metavar="AXIS", help="Free this frozen axis, and add no new dimension."),
    ] = None,
    name: Annotated[
        str | None, typer.Option(metavar="DIM", help="The dimension's name. Default: batch.")
    ] = None,
    dim: Dim = None,
    no_validate: NoValidate = False,
    force: Force = False,
    json: Json = False,
) -> None:
    """Give inputs and outputs a symbolic batch dimension, or free one that was frozen at export."""
    from shardwright.api.batching import batch_with_record, stacked_calls
    from shardwright.api.delivering import save_validated
    from shardwright.dimensions import parse_dims
    from shardwright.files import check_output

    check_output(output, force=force)
    dims = parse_dims(dim)
    result = batch_with_record(model, inputs or (), existing_axis=existing_axis, name=name)
    batched, validate = result.batched, not no_validate and not result.is_random
    expect = stacked_calls(model, batched) if validate else None
    with json_on_mismatch(json):
        report = save_validated(
            model, result.model, output, force=force, validate=validate, dims=dims, expect=expect
        )
    if len(set(result.opsets)) > 1:
        terminal.tell("note: raised the opset from {} to {}.".format(*result.opsets))
    if result.is_random and not no_validate:
        terminal.tell("note: each example draws its own random numbers, so no run can be compared.")
    if batched.frozen_at > 1:
        terminal.tell(f"note: each batch is filled up to a multiple of {batched.frozen_at} inside.")
    for ragged in batched.ragged:
        terminal.tell(f"note: a call fails unless {ragged!r} has one shape for all its examples.")
    about = facts(result.model, output)
    if json:
        more = {"dimension": result.dimension, "looped": batched.looped, "ragged": batched.ragged}
        terminal.show_json(about | more | {"validation": verdict_json(report)})
        return
    show_facts(about)
    terminal.show(_account(batched.looped))
    show_verdict(report)


def _account(looped: dict[str, int]) -> str:
    if not looped:
        return "Every node runs on the whole batch at once."
    listed = [f"{count:,} {op_type}" for op_type, count in looped.items()]
    ops = ", ".join(listed[:_MOST_OPS]) + ", ..." * (len(listed) > _MOST_OPS)
    return f"These fall back to a loop, one example at a time: {ops}."
