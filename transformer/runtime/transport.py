"""What the executor needs from threads or from MPI."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from msgspec import Struct

from shardwright.errors import ShardwrightError
from shardwright.runtime.shares import Array

Expected = tuple[tuple[int, ...], np.dtype[Any]]
"""The shape and type of an array that is on its way."""

Results = dict[str, Any]


class Call(Struct):
    """One device's part of one call."""

    bindings: dict[str, int]
    inputs: dict[str, Any]
    outputs: list[str]
    request: int = 0
    """Whose kept values to start from; 0 for none."""
    keep: dict[str, str] = {}
    """Outputs that stay on the device, as these inputs of the request's next call."""
    forget: list[int] = []
    """Requests that have ended."""


class Communicator(Protocol):
    """One device's links to the others. Messages between two devices arrive in order."""

    def exchange(
        self, outgoing: Mapping[int, Array], incoming: Mapping[int, Expected]
    ) -> Mapping[int, Array]:
        """Send arrays to some devices while receiving from some.

        Neither side may change them, and those that arrive last only until the next exchange.
        """

    def send(self, device: int, value: Any) -> None:
        """Send a value whose shape the receiver does not know, without waiting for it."""

    def receive(self, device: int) -> Any:
        """The next value that a device sent."""


class Worker(Protocol):
    """A device, ready to run calls."""

    def run(self, call: Call, communicator: Communicator) -> Results:
        """Run the device's program."""


class Transport(Protocol):
    """All devices, as the process that holds the inputs sees them."""

    rank: int

    def start(self, calls: Sequence[Call]) -> Callable[[], list[Results]]:
        """Start a call on every device. The function returned waits for their results."""

    def refuse(self, problem: str) -> None:
        """In place of `start`: fail the call on the ranks that wait for exactly one."""

    def serve(self, *, once: bool) -> None:
        """On a rank other than 0: take part in calls until rank 0 closes, or in one."""

    def close(self) -> None:
        """Release the devices."""


def closed() -> ShardwrightError:
    """The error for a call that comes too late."""
    return ShardwrightError("the Session is closed. Open a new one.")
