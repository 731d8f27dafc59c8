"""The application that commands register with, and the options that they share."""

from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(
    name="shardwright",
    help="Split, rewrite, convert and validate ONNX and StableHLO models.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Model = Annotated[Path, typer.Argument(metavar="MODEL", help="A model file.")]
ModelOrFolder = Annotated[
    Path, typer.Argument(metavar="PATH", help="A model file or a partition folder.")
]
Output = Annotated[Path, typer.Option("--output", "-o", help="Where to write the result.")]
Force = Annotated[bool, typer.Option("--force", help="Replace an existing output.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object instead of a table.")]
NoValidate = Annotated[
    bool, typer.Option("--no-validate", help="Do not compare the result with the input.")
]
Dim = Annotated[
    list[str] | None,
    typer.Option(
        "--dim",
        metavar="NAME=SIZE",
        help="A size, or a range LOW..HIGH, for a symbolic dimension. It stays symbolic.",
    ),
]
