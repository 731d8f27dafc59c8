"""Printing. Names from a model are text here: never markup, never control characters."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from shardwright.progress import Advance

_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: object) -> str:
    """Text with its control characters, other than line breaks, spelled out."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], str(text))


def show(text: object = "") -> None:
    """Print a line of the result."""
    print(plain(text))


def tell(text: object) -> None:
    """Print a message that is no part of the result."""
    print(plain(text), file=sys.stderr)


def show_json(data: Any) -> None:
    """Print the one JSON object of a command."""
    print(json.dumps(data, indent=2, allow_nan=False))


def show_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table after an empty line. A header that starts with `>` aligns to the right."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header in headers:
        right = header.startswith(">")
        table.add_column(header.lstrip(">"), justify="right" if right else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(plain(cell).replace("\n", r"\n")) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else 160)
    with console.capture() as drawn:
        console.print(table)
    print("", *(line.rstrip() for line in drawn.get().splitlines()), sep="\n")


def size(count: float) -> str:
    """Bytes as people read them."""
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.95:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"


@contextmanager
def progress_bar(description: str, total: float | None) -> Iterator[Advance]:
    """A bar on standard error, which is gone when the work is done."""
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bars:
        task = bars.add_task(escape(plain(description)), total=total)
        yield lambda amount: bars.advance(task, amount)
