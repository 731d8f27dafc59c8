"""`shardwright run`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from shardwright.cli import terminal
from shardwright.cli.app import Force, Json, ModelOrFolder, app
from shardwright.errors import ShardwrightError
from shardwright.files import check_apart, check_output, staged, with_data_files
from shardwright.runtime.launcher import launched_rank


@app.command("run")
def command(
    path: ModelOrFolder,
    inputs: Annotated[Path | None, typer.Option(help="An .npz file of inputs, by name.")] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="An .npz file for the outputs.")
    ] = None,
    threads: Annotated[
        int | None, typer.Option(min=1, help="For each device. [default: cores / local devices]")
    ] = None,
    provider: Annotated[
        list[str] | None, typer.Option(help="An onnxruntime provider, such as CUDA.")
    ] = None,
    force: Force = False,
    json: Json = False,
) -> None:
    """Run a model or a partition folder. Under mpiexec, each rank is one device."""
    # Nothing here calls BLAS, whose new threads would spin on the cores of the other ranks.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from shardwright.api.running import run
    from shardwright.arrays import write_arrays

    def check_destination(output: Path) -> None:
        check_apart(output, [*with_data_files(path), inputs])
        check_output(output, force=force)

    if output is not None and launched_rank() is None:  # A rank may not leave the others waiting.
        check_destination(output)
    try:
        outputs = run(path, inputs, threads=threads, providers=provider)
    except ShardwrightError as error:
        if launched_rank():  # Rank 0 has the same error, and prints it.
            raise typer.Exit(error.exit_code) from None
        raise
    if outputs is None:
        return
    if output is not None:
        check_destination(output)
        with staged(output, force=force) as draft:
            write_arrays(draft, outputs)
    described = [
        {
            "name": name,
            "type": str(getattr(v, "dtype", "sequence")),
            "shape": getattr(v, "shape", None),
        }
        for name, v in outputs.items()
    ]
    if json:
        terminal.show_json({"outputs": described})
    else:
        terminal.show_table(["Output", "Type", "Shape"], [list(row.values()) for row in described])
