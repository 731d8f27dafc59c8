"""`shardwright partition`."""

from typing import Any

from shardwright.cli import terminal
from shardwright.cli.app import Force, Json, Model, NoValidate, Output, app
from shardwright.cli.splitting import with_split_options
from shardwright.cli.summaries import show_partition
from shardwright.cli.verdicts import json_on_mismatch, show_verdict, verdict_json
from shardwright.files import check_output


@app.command("partition")
@with_split_options
def command(
    model: Model,
    output: Output,
    options: dict[str, Any],
    no_validate: NoValidate = False,
    force: Force = False,
    json: Json = False,
) -> None:
    """Split a model across devices, write a partition folder, and validate it."""
    check_output(output, force=force)
    from shardwright.api.delivering import save_validated
    from shardwright.api.partitioning import partition

    parts = partition(model, **options)
    parts.check_destination(output)
    with json_on_mismatch(json):
        report = save_validated(
            model, parts, output, force=force, validate=not no_validate, dims=options["dims"]
        )
    if json:
        terminal.show_json({**parts.summary.to_json(), "validation": verdict_json(report)})
        return
    show_partition(parts.summary)
    terminal.show()
    show_verdict(report)
