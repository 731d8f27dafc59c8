"""Holding the garbage collector back while a graph is worked on."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def rare_collections() -> Iterator[None]:
    """A graph is many small objects that stay alive: the usual pace would double the time."""
    usual = gc.get_threshold()
    gc.set_threshold(5_000_000 if usual[0] else 0, *usual[1:])
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # This ages the new objects without walking through them.
            gc.freeze()
            gc.unfreeze()
        gc.set_threshold(*usual)
