"""Holding the garbage collector back while a graph is worked on.

A graph is many small objects that stay alive, and at its usual pace the collector would take as
long as the work. So new objects go straight to the oldest generation. Python does not count those
towards its next full collection, and a dropped graph is a cycle that holds its files open, so the
count is kept here.
"""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_RARELY = 5_000_000
_SMALLEST_HEAP = 500_000
_SMALLEST_CALL = 10_000
"""The objects that any call counts as, so that small models do not pile up open files."""


class _Pace:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.callers = 0
        self.usual = gc.get_threshold()
        self.heap, self.aged = _SMALLEST_HEAP, 0
        self.collections = _full_collections()

    def hold(self) -> None:
        self.usual = gc.get_threshold()
        if not (gc.isenabled() and self.usual[0]):
            return
        if self.aged > self.heap and self.collections == _full_collections():
            gc.collect()
            self.heap = max(len(gc.get_objects()), _SMALLEST_HEAP)
        if self.collections != _full_collections():
            self.aged, self.collections = 0, _full_collections()
        gc.set_threshold(_RARELY, *self.usual[1:])

    def release(self) -> None:
        self.aged += max(gc.get_count()[0], _SMALLEST_CALL)
        if not gc.get_freeze_count():  # This ages the new objects without walking through them.
            gc.freeze()
            gc.unfreeze()
        gc.set_threshold(*self.usual)


def _full_collections() -> int:
    return int(gc.get_stats()[-1]["collections"])


_pace = _Pace()


@contextmanager
def rare_collections() -> Iterator[None]:
    """Collect beforehand if the heap may have doubled since the last time, and seldom meanwhile."""
    with _pace.lock:
        if not _pace.callers:
            _pace.hold()
        _pace.callers += 1
    try:
        yield
    finally:
        with _pace.lock:
            _pace.callers -= 1
            if not _pace.callers:
                _pace.release()
