"""Each device as an MPI rank. Nothing is pickled."""

from __future__ import annotations

import atexit
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
from mpi4py import MPI

from shardwright.errors import ShardwrightError
from shardwright.runtime.shares import Array
from shardwright.runtime.transport import Call, Expected, Results, Worker, closed

_PROGRAM, _CALLS, _RESULTS = range(3)
_ARRAY, _STRINGS = range(2)
_BUSY_SECONDS = 0.01
"""How long a rank polls before it starts to sleep. MPI's own waits spin a core for ever."""


def _until(ready: Callable[..., bool], *arguments: object) -> None:
    start = time.perf_counter()
    while not ready(*arguments):
        waited = time.perf_counter() - start
        if waited < _BUSY_SECONDS:
            os.sched_yield()
        else:
            time.sleep(min(waited / 200, 0.002))


class _Channel:
    """The messages of one tag."""

    def __init__(self, world: MPI.Comm, tag: int) -> None:
        self._world, self._tag = world, tag
        self._sending: list[MPI.Request] = []
        self._inboxes: dict[int, Array] = {}

    def exchange(
        self, outgoing: Mapping[int, Array], incoming: Mapping[int, Expected]
    ) -> Mapping[int, Array]:
        requests, arrived = [], {}
        for device, array in outgoing.items():
            requests.append(self._post(np.ascontiguousarray(array), device))
        for device, expected in incoming.items():
            arrived[device] = array = self._inbox(device, *expected)
            requests.append(self._world.Irecv((array, MPI.BYTE), device, self._tag))
        _until(MPI.Request.Testall, requests)
        return arrived

    def _inbox(self, device: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """The same memory each time: new pages would take longer to map than the message."""
        inbox, size = self._inboxes.get(device), math.prod(shape) * dtype.itemsize
        if inbox is None or inbox.size < size:
            inbox = self._inboxes[device] = np.empty(size, np.uint8)
        return np.ndarray(shape, dtype, inbox)

    def _post(self, data: Array | bytes, device: int) -> MPI.Request:
        return self._world.Isend((data, MPI.BYTE), device, self._tag)

    def send(self, device: int, value: Any) -> None:
        """A description of the value, and then each of its arrays as it lies in memory."""
        arrays: list[Array] = []

        def describe(array: Array) -> msgspec.msgpack.Ext:
            if array.dtype == object:
                return msgspec.msgpack.Ext(_STRINGS, _encode([array.shape, list(array.flat)]))
            arrays.append(np.ascontiguousarray(array))
            return msgspec.msgpack.Ext(_ARRAY, _encode([array.shape, array.dtype.str]))

        header = msgspec.msgpack.encode(value, enc_hook=describe)
        self._sending = [request for request in self._sending if not request.Test()]
        self._sending += [self._post(header, device), *(self._post(a, device) for a in arrays)]

    def receive(self, device: int) -> Any:
        status = MPI.Status()
        _until(self._world.Iprobe, device, self._tag, status)
        header = bytearray(status.Get_count())
        self._world.Recv(header, device, self._tag)

        def fetch(code: int, described: memoryview) -> Array:
            shape, detail = msgspec.msgpack.decode(described)
            if code == _STRINGS:
                return np.array(detail, object).reshape(shape)
            array = np.empty(shape, detail)
            _until(self._world.Irecv((array, MPI.BYTE), device, self._tag).Test)
            return array

        return msgspec.msgpack.decode(header, ext_hook=fetch)

    def flush(self) -> None:
        """Wait until all that was sent has been taken."""
        _until(MPI.Request.Testall, self._sending)


_encode = msgspec.msgpack.encode


class Ranks:
    """Rank 0 hands out each call and collects its results."""

    def __init__(self) -> None:
        self._world = MPI.COMM_WORLD.Dup()
        self.rank, self.size = self._world.rank, self._world.size
        host = self._world.Split_type(MPI.COMM_TYPE_SHARED)
        self.local_rank, self.local_size = host.rank, host.size
        host.Free()
        self._channels = [_Channel(self._world, tag) for tag in (_PROGRAM, _CALLS, _RESULTS)]
        self._program, self._calls, self._results = self._channels
        self._others = range(1, self.size)
        self._lock = threading.RLock()
        self._collected: dict[int, list[Results]] = {}
        self._started = self._finished = 0
        self._worker: Worker | None = None

    def open(self, load: Callable[[], tuple[Worker, str]]) -> None:
        """Load this rank's device and its partition's identity. All ranks fail if any does."""
        worker, identity, problem = None, "", ""
        try:
            worker, identity = load()
        except ShardwrightError as error:
            problem = str(error)
        except Exception as error:
            problem = f"rank {self.rank} could not open its device: {error!r}"
        if self.rank == 0:
            for rank in self._others:
                theirs, trouble = self._results.receive(rank)
                if theirs != identity and not trouble:
                    trouble = (
                        f"ranks 0 and {rank} have different partitions. Copy the folder again."
                    )
                problem = problem or trouble
            for rank in self._others:
                self._calls.send(rank, problem)
        else:
            self._results.send(0, (identity, problem))
            problem = self._calls.receive(0)
        if problem:
            self._flush()
            raise ShardwrightError(problem)
        self._worker = worker
        atexit.register(self.close)

    def _run(self, worker: Worker, call: Call) -> Results:
        try:
            return worker.run(call, self._program)
        except BaseException as error:
            # The other ranks are waiting in a collective, and only an abort ends that.
            what = str(error) if isinstance(error, ShardwrightError) else repr(error)
            shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in what)
            print(f"error: rank {self.rank}: {shown}", file=sys.stderr, flush=True)
            self._world.Abort(ShardwrightError.exit_code)

    def start(self, calls: Sequence[Call]) -> Callable[[], list[Results]]:
        with self._lock:
            if self._worker is None:
                raise closed()
            for rank in self._others:
                self._calls.send(rank, calls[rank])
            own = self._run(self._worker, calls[0])
            number = self._started
            self._started += 1

        def wait() -> list[Results]:
            with self._lock:
                self._collect(number + 1)
                return [own, *self._collected.pop(number)]

        return wait

    def _collect(self, count: int) -> None:
        while self._finished < count:
            self._collected[self._finished] = [self._results.receive(r) for r in self._others]
            self._finished += 1

    def refuse(self, problem: str) -> None:
        with self._lock:
            for rank in self._others if self._worker is not None else ():
                self._calls.send(rank, problem)

    def serve(self, *, once: bool) -> None:
        with self._lock:
            while self.rank and self._worker is not None:
                if (call := self._calls.receive(0)) is None:
                    self._worker = None
                    break
                if isinstance(call, str):
                    if once:
                        raise ShardwrightError(call)
                    continue
                self._results.send(0, self._run(self._worker, Call(**call)))
                if once:
                    self._results.flush()  # MPI makes no progress while the caller has control.
                    break

    def close(self) -> None:
        with self._lock:
            atexit.unregister(self.close)
            self.serve(once=False)
            if self._worker is not None:
                self._collect(self._started)
                for rank in self._others:
                    self._calls.send(rank, None)
            self._worker = None
            self._flush()

    def _flush(self) -> None:
        for channel in self._channels:
            channel.flush()
