"""The entry point: gathers the commands, and turns errors into messages and exit codes."""

import gc
import importlib
import pkgutil
import signal
import sys
from contextlib import nullcontext
from typing import Annotated

import typer

from shardwright import progress
from shardwright.api.pacing import rare_collections
from shardwright.cli import commands, terminal
from shardwright.cli.app import app
from shardwright.errors import ShardwrightError

for _module in pkgutil.iter_modules(commands.__path__):
    importlib.import_module(f"{commands.__name__}.{_module.name}")


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        terminal.show(f"shardwright {version('shardwright')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Split, rewrite, convert and validate ONNX and StableHLO models."""


def invoke(arguments: list[str] | None = None) -> None:
    """Run one command line. It always ends in SystemExit."""
    try:
        with progress.listening(terminal.progress_bar) if sys.stderr.isatty() else nullcontext():
            app(arguments, prog_name="shardwright")
    except ShardwrightError as error:
        terminal.tell("error: " + str(error).replace("\n", "\n       "))
        sys.exit(error.exit_code)
    except OSError as error:  # A path that the system refuses even to look at.
        if error.filename is None:
            raise
        terminal.tell(f"error: cannot use {error.filename}: {error.strerror}.")
        sys.exit(ShardwrightError.exit_code)
    except MemoryError:
        terminal.tell("error: out of memory. Use smaller --dim sizes, or a machine with more.")
        sys.exit(ShardwrightError.exit_code)


def main() -> None:
    """The `shardwright` program."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so drafts are removed
    try:
        with rare_collections():
            invoke()
    finally:
        gc.freeze()  # or the interpreter would walk through every graph on its way out
