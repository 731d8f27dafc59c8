"""`shardwright rules`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from shardwright.cli import terminal
from shardwright.cli.app import Json, app

Load = Annotated[
    list[Path] | None,
    typer.Option("--load", metavar="FILE.py", help="Run a Python file, and add its rules."),
]


@app.command()
def rules(load: Load = None, json: Json = False) -> None:
    """List the rules that `rewrite` can apply."""
    from shardwright.api.rewriting import list_rules

    found = list_rules(load or ())
    if json:
        terminal.show_json({"rules": [asdict(rule) for rule in found]})
        return
    for rule in found:
        terminal.show(rule.name + (f"  ({rule.source})" if rule.source != "built-in" else ""))
        lines = rule.doc.splitlines()
        lines += [f"Options: {', '.join(rule.options)}"] if rule.options else []
        for line in lines:
            terminal.show(f"    {line}".rstrip())
