"""`shardwright annotate`."""

from dataclasses import asdict
from typing import Any

from shardwright.cli import terminal
from shardwright.cli.app import Force, Json, Model, NoValidate, Output, app
from shardwright.cli.splitting import with_split_options
from shardwright.cli.verdicts import json_on_mismatch, show_verdict, verdict_json
from shardwright.files import check_output

_MOST_ROWS = 12


@app.command("annotate")
@with_split_options
def command(
    model: Model,
    output: Output,
    options: dict[str, Any],
    no_validate: NoValidate = False,
    force: Force = False,
    json: Json = False,
) -> None:
    """Propagate shardings, and write them into a model that still runs."""
    check_output(output, force=force)
    from shardwright.api.annotating import annotate, summarize_annotations
    from shardwright.api.delivering import save_validated

    annotated = annotate(model, **options)
    summary = summarize_annotations(annotated)
    with json_on_mismatch(json):
        report = save_validated(
            model, annotated, output, force=force, validate=not no_validate, dims=options["dims"]
        )
    if json:
        terminal.show_json({**asdict(summary), "validation": verdict_json(report)})
        return
    mesh = ", ".join(f"{name}={size}" for name, size in summary.mesh.items())
    terminal.show(
        f"Mesh {mesh}: {summary.split_values:,} of {summary.values:,} values are split, with "
        f"{terminal.size(summary.split_weight_bytes)} of {terminal.size(summary.weight_bytes)} "
        "of weights."
    )
    if summary.staged_nodes:
        terminal.show(f"Nodes with a pipeline stage: {summary.staged_nodes:,}.")
    if summary.specs:
        rows = [(row.spec, row.values, row.example) for row in summary.specs[:_MOST_ROWS]]
        terminal.show_table(("Spec", ">Values", "Such as"), rows)
    if (more := len(summary.specs) - _MOST_ROWS) > 0:
        terminal.show(f"and {more} more; --json lists them all.")
    terminal.show()
    show_verdict(report)
