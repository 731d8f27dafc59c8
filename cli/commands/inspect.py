"""`shardwright inspect`."""

from shardwright.cli import terminal
from shardwright.cli.app import Dim, Json, ModelOrFolder, app
from shardwright.cli.summaries import show_model, show_partition
from shardwright.dimensions import parse_dims


@app.command("inspect")
def command(path: ModelOrFolder, dim: Dim = None, json: Json = False) -> None:
    """Describe a model or a partition folder, without reading its weights."""
    from shardwright.api.inspecting import inspect
    from shardwright.summary import PartitionSummary

    summary = inspect(path, dims=parse_dims(dim))
    if json:
        terminal.show_json(summary.to_json())
    elif isinstance(summary, PartitionSummary):
        show_partition(summary)
    else:
        show_model(summary)
