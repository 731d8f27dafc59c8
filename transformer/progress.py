"""Progress of long work, for whoever listens. The library itself prints nothing."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

Advance = Callable[[float], None]
Listener = Callable[[str, float | None], AbstractContextManager[Advance]]

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Have `listener` open each task that starts inside the block."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def task(description: str, total: float | None = None) -> AbstractContextManager[Advance]:
    """A piece of work. Call the function that it yields with each amount done."""
    listener = _listener.get()
    return listener(description, total) if listener else nullcontext(lambda _: None)
