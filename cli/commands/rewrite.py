"""`shardwright rewrite`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shardwright.cli import terminal
from shardwright.cli.app import Dim, Force, Json, Model, NoValidate, Output, app
from shardwright.cli.commands.rules import Load
from shardwright.cli.verdicts import show_verdict, verdict_json
from shardwright.errors import ShardwrightError

if TYPE_CHECKING:
    from shardwright.api.rewriting import Rewritten


@app.command()
def rewrite(
    model: Model,
    output: Output,
    rule: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="A rule to apply. By default, those of the --load files."
        ),
    ] = None,
    load: Load = None,
    option: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="An option of a rule; `rules` lists them."),
    ] = None,
    explain: Annotated[
        bool, typer.Option("--explain", help="Say why a rule matched nothing.")
    ] = False,
    dim: Dim = None,
    inputs: Annotated[Path | None, typer.Option(help="Inputs (.npz) to validate with.")] = None,
    rtol: Annotated[
        float | None, typer.Option(help="The error to accept, as a fraction of an output's scale.")
    ] = None,
    atol: Annotated[float | None, typer.Option(help="The absolute error to accept.")] = None,
    no_validate: NoValidate = False,
    force: Force = False,
    json: Json = False,
) -> None:
    """Apply rewrite rules in order, and check that the model still computes the same."""
    if not rule and not load:
        raise ShardwrightError("no rule is given. Add --rule NAME; `shardwright rules` lists them.")

    from shardwright.api.rewriting import RuleBrokeModel, rewrite_with_record, save_rewritten
    from shardwright.dimensions import parse_dims
    from shardwright.files import check_output

    check_output(output, force=force)
    checks: dict[str, Any] = {"dims": parse_dims(dim), "inputs": inputs, "rtol": rtol, "atol": atol}
    result = rewrite_with_record(model, rule or (), load=load or (), options=_options(option))
    if not json:
        _show(result, explain)
    try:
        report = save_rewritten(result, output, force=force, validate=not no_validate, **checks)
    except RuleBrokeModel as failure:
        if json:
            culprit = failure.culprit and failure.culprit._asdict()
            verdict = {"validation": verdict_json(failure.report), "broken_by": culprit}
            terminal.show_json({**_as_json(result), "passed": False, **verdict})
        raise
    if json:
        written = {"output": str(output), "validation": verdict_json(report)}
        terminal.show_json({**_as_json(result), **written})
    else:
        terminal.show(f"Wrote {output}.")
        show_verdict(report)


def _options(texts: list[str] | None) -> dict[str, list[str]]:
    options: dict[str, list[str]] = {}
    for text in texts or ():
        name, equals, value = text.partition("=")
        if not equals:
            raise ShardwrightError(f"--option {text!r} has no value. Write NAME=VALUE.")
        options.setdefault(name.strip(), []).append(value)
    return options


def _as_json(result: Rewritten) -> dict[str, Any]:
    return {
        "rules": [
            {"name": o.name, "count": o.count, "parts": o.counts, "explanation": o.explanation}
            for o in result.outcomes
        ],
        "nodes": dict(zip(("before", "after"), result.nodes, strict=True)),
        "opset": dict(zip(("before", "after"), result.opsets, strict=True)),
    }


def _show(result: Rewritten, explain: bool) -> None:
    for outcome in result.outcomes:
        if not outcome.count:
            why = f": {outcome.explanation}." if explain else ". --explain says why."
            terminal.show(f"{outcome.name}: matched nothing{why}")
            continue
        terminal.show(f"{outcome.name}: {outcome.count:,} change{'s' * (outcome.count != 1)}")
        if list(outcome.counts) != [outcome.name]:
            for name, count in outcome.counts.items():
                terminal.show(f"  {count:>7,}  {name}")
    before, after = result.opsets
    if before is not None and before != after:
        terminal.show(f"Raised the opset from {before} to {after}, which a replacement needs.")
    terminal.show("Nodes: {:,} before, {:,} after.".format(*result.nodes))
