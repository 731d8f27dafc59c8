"""`shardwright report`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from shardwright.cli import terminal
from shardwright.cli.app import Force, Json, ModelOrFolder, Output, app
from shardwright.cli.splitting import with_split_options


@app.command("report")
@with_split_options
def command(
    path: ModelOrFolder,
    output: Output,
    options: dict[str, Any],
    against: Annotated[
        Path | None,
        typer.Option(metavar="MODEL", help="Compare with this model, and show the error by depth."),
    ] = None,
    force: Force = False,
    json: Json = False,
) -> None:
    """Write one self-contained HTML page about a model or a partition folder."""
    from shardwright.api.reporting import report

    report(path, output, against=against, force=force, **options)
    if json:
        terminal.show_json({"output": str(output), "bytes": output.stat().st_size})
    else:
        terminal.show(f"Wrote {output} ({terminal.size(output.stat().st_size)}).")
