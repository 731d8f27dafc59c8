"""Holding the garbage collector back while a graph is worked on.

A graph is many small objects that stay alive, and at its usual pace the collector would take as
long as the work. Afterwards a small graph is left to it as usual, and a large one goes straight to
the oldest generation. Python does not count that towards its next full collection, and a dropped
graph is a cycle that holds its files open, so the count is kept here.
"""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# All in objects.
_RARELY = 20_000_000
_LARGE = 100_000
_SMALLEST_HEAP = 500_000


class _Pace:
    def __init__(self) -> None:
        self.usual = gc.get_threshold()
        self.heap, self.aged = _SMALLEST_HEAP, 0
        self.latest = 0
        """The last large graph counts only from the next one on: it is likely still in use."""
        self.collections = _full_collections()

    def hold(self) -> None:
        if gc.get_threshold()[0] != _RARELY:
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
        if (new := gc.get_count()[0]) > _LARGE and not gc.get_freeze_count():
            self.aged, self.latest = self.aged + self.latest, new
            gc.freeze()  # This ages the new objects without walking through them.
            gc.unfreeze()
        gc.set_threshold(*self.usual)


def _full_collections() -> int:
    return int(gc.get_stats()[-1]["collections"])


_pace, _lock, _thread = _Pace(), threading.RLock(), threading.local()


@contextmanager
def rare_collections() -> Iterator[None]:
    """Seldom collect in the block, and do so before it if large graphs may have doubled the heap.

    Only a thread's outermost block counts. Its end restores the usual pace for all threads, or
    calls that overlap would never let the collector run.
    """
    if getattr(_thread, "inside", False):
        yield
        return
    _thread.inside = True
    try:
        with _lock:
            _pace.hold()
        yield
    finally:
        _thread.inside = False
        with _lock:
            _pace.release()
