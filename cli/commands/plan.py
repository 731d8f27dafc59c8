"""`shardwright plan`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from shardwright.cli import terminal
from shardwright.cli.app import Force, Json, Model, app
from shardwright.cli.splitting import with_split_options
from shardwright.cli.summaries import show_forecasts
from shardwright.files import check_apart, check_output, with_data_files


@app.command("plan")
@with_split_options
def command(
    model: Model,
    options: dict[str, Any],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A plan file. [default: print the plan]")
    ] = None,
    force: Force = False,
    json: Json = False,
) -> None:
    """Write the plan that `partition` would choose, for you to edit. No weight is read."""
    if output is not None:
        check_apart(output, with_data_files(model))
        check_output(output, force=force)
    from shardwright.api.planning import plan

    chosen = plan(model, **options)
    if output is not None:
        chosen.save(output, force=force)
    if json:
        tables = {"mesh": chosen.mesh.sizes, "shard": chosen.shard, "stages": chosen.stages}
        forecasts = [asdict(forecast) for forecast in chosen.forecasts]
        terminal.show_json({**tables, "dims": chosen.sizes, "forecasts": forecasts})
    elif output is None:
        terminal.show(chosen.to_toml().rstrip())
    else:
        show_forecasts(chosen)
        terminal.show(f"\nWrote {output}, for the mesh {chosen.mesh}.")
