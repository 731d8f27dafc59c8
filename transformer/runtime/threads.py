"""Each device as a thread of this process. Arrays pass between them by reference."""

from __future__ import annotations

import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from queue import SimpleQueue
from typing import Any

from shardwright.runtime.shares import Array
from shardwright.runtime.transport import Call, Expected, Results, Worker, closed

_FAILED = -1
"""The sender of the message that tells a device to give a call up."""

Mailbox = SimpleQueue[tuple[int, Any]]
Job = tuple[Call, list[Mailbox], Mailbox]


class _PeerFailed(Exception):
    pass


class _Mail:
    """A device's mailbox for one call, so that a call that failed leaves nothing behind."""

    def __init__(self, device: int, boxes: Sequence[Mailbox]) -> None:
        self._device, self._boxes = device, boxes
        self._early: defaultdict[int, deque[Any]] = defaultdict(deque)

    def exchange(
        self, outgoing: Mapping[int, Array], incoming: Mapping[int, Expected]
    ) -> Mapping[int, Array]:
        for device, array in outgoing.items():
            self.send(device, array)
        return {device: self.receive(device) for device in incoming}

    def send(self, device: int, value: Any) -> None:
        self._boxes[device].put((self._device, value))

    def receive(self, device: int) -> Any:
        while not self._early[device]:
            sender, value = self._boxes[self._device].get()
            if sender == _FAILED:
                raise _PeerFailed
            self._early[sender].append(value)
        return self._early[device].popleft()


def _work(device: int, worker: Worker, jobs: SimpleQueue[Job | None]) -> None:
    while job := jobs.get():
        call, boxes, done = job
        try:
            done.put((device, worker.run(call, _Mail(device, boxes))))
        except BaseException as error:
            done.put((device, error))
            for box in boxes:
                box.put((_FAILED, None))
        del job, call, boxes, done


def opened(
    device: Callable[[int, Callable[[], None]], Worker], count: int, at_once: int
) -> list[Worker]:
    """All devices, several at a time: onnxruntime lets go of the GIL while it packs weights.

    A device is given a function to call between its steps, which stops it once an earlier one has
    failed. So the error is always that of the first device that has one.
    """
    workers: dict[int, Worker] = {}
    errors: dict[int, BaseException] = {}

    def check(index: int) -> None:
        if min(errors.copy(), default=index) < index:
            raise _PeerFailed

    def work(first: int) -> None:
        for index in range(first, count, at_once):
            try:
                workers[index] = device(index, partial(check, index))
            except Exception as error:
                errors[index] = error
                return

    others = [threading.Thread(target=work, args=(at,)) for at in range(1, min(at_once, count))]
    try:
        for thread in others:
            thread.start()
        work(0)
        for thread in others:
            thread.join()
    except BaseException as interrupt:
        errors[-1] = interrupt
        raise
    if errors:
        raise errors[min(errors)]
    return [workers[index] for index in range(count)]


def _stop(queues: Sequence[SimpleQueue[Job | None]]) -> None:
    for jobs in queues:
        jobs.put(None)


class Threads:
    """Calls queue up on each device in one order, so successive ones overlap across stages."""

    rank = 0

    def __init__(self, workers: Sequence[Worker]) -> None:
        self._queues: list[SimpleQueue[Job | None]] = [SimpleQueue() for _ in workers]
        self._lock = threading.Lock()
        self._threads = [
            threading.Thread(target=_work, args=(d, w, jobs), name=f"device {d}", daemon=True)
            for d, (w, jobs) in enumerate(zip(workers, self._queues, strict=True))
        ]
        for thread in self._threads:
            thread.start()
        self._stop = weakref.finalize(self, _stop, self._queues)

    def start(self, calls: Sequence[Call]) -> Callable[[], list[Results]]:
        boxes: list[Mailbox] = [SimpleQueue() for _ in calls]
        done: Mailbox = SimpleQueue()
        with self._lock:
            if not self._stop.alive:
                raise closed()
            for call, jobs in zip(calls, self._queues, strict=True):
                jobs.put((call, boxes, done))

        def wait() -> list[Results]:
            outcomes = dict(done.get() for _ in calls)
            for outcome in outcomes.values():
                if isinstance(outcome, BaseException) and not isinstance(outcome, _PeerFailed):
                    raise outcome
            return [outcomes[device] for device in range(len(calls))]

        return wait

    def refuse(self, problem: str) -> None:
        pass  # No other rank waits.

    def serve(self, *, once: bool) -> None:
        pass  # This process is rank 0, and the only one.

    def close(self) -> None:
        with self._lock:
            self._stop()
        for thread in self._threads:
            thread.join()
