"""`Session`: a partition folder, used as onnxruntime's InferenceSession is."""

from __future__ import annotations

import contextlib
import copy
import itertools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

from shardwright import manifest as mf
from shardwright.errors import ShardwrightError
from shardwright.files import PathLike
from shardwright.runtime.executor import Executor, Interceptor
from shardwright.runtime.feeds import Argument
from shardwright.runtime.launcher import launched_rank
from shardwright.runtime.ports import Ports
from shardwright.runtime.requests import Request
from shardwright.runtime.segments import Engine, Provider, Runner
from shardwright.runtime.threads import Threads, opened
from shardwright.runtime.transport import Call, Transport
from shardwright.sharding.mesh import PIPELINE_AXIS


def cores() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _copied(feeds: Mapping[str, Any]) -> Mapping[str, Any]:
    return copy.deepcopy(dict(feeds)) if isinstance(feeds, Mapping) else feeds


def _after(
    check: Callable[[], None], device: int, step: mf.Segment, path: Path, open: Callable[[], Runner]
) -> Runner:
    check()
    return open()


class Session:
    """Runs a partition folder: each device in a thread or, under mpiexec, as one rank.

    Under mpiexec every rank opens it. Then either all call `run` with the same inputs, or rank 0
    calls it while the others wait in `serve`. Rank 0 gets the outputs; others get None for each.

    `threads` is for each device. `mpi=False` uses threads even under mpiexec. `intercept` lets a
    tool watch or replace each segment's run.
    """

    def __init__(
        self,
        path: PathLike,
        threads: int | None = None,
        providers: Sequence[Provider] | None = None,
        *,
        optimize: bool = True,
        mpi: bool | None = None,
        intercept: Interceptor | None = None,
    ) -> None:
        if threads is not None and threads < 1:
            raise ShardwrightError(f"threads is {threads}. Give at least 1.")
        folder = Path(path).absolute()
        self._providers = [providers] if isinstance(providers, str) else list(providers or ())

        def executor(device: int, local: int, among: int, hook: Interceptor | None) -> Executor:
            count = threads or max(cores() // among, 1)
            engine = Engine(count, self._providers, optimize, local)
            return Executor(folder, self.manifest, device, engine, hook)

        self._transport: Transport
        if mpi or (mpi is None and launched_rank() is not None):
            self._transport = self._join_ranks(folder, partial(executor, hook=intercept))
        else:
            self.manifest = mf.read_manifest(folder)
            count = len(self.manifest.devices)

            def device(index: int, check: Callable[[], None]) -> Executor:
                return executor(index, index, count, intercept or partial(_after, check))

            self._transport = Threads(opened(device, count, 1 if intercept else cores()))
        self._ports = Ports(self.manifest)
        self._request_numbers = itertools.count(1)
        self._ended: deque[int] = deque()

    def _join_ranks(self, folder: Path, executor: Callable[[int, int, int], Executor]) -> Transport:
        try:
            from shardwright.runtime.mpi import Ranks
        except (ImportError, RuntimeError) as error:
            raise ShardwrightError(
                f"running under mpiexec needs the mpi extra ({str(error).splitlines()[0]}). "
                "Install it from the project's folder with: pip install '.[mpi]'"
            ) from None
        ranks = Ranks()

        def load() -> tuple[Executor, str]:
            self.manifest = mf.read_manifest(folder)
            if (count := len(self.manifest.devices)) != ranks.size:
                raise ShardwrightError(
                    f"{folder} is split over {count} devices, but there are {ranks.size} ranks. "
                    f"Start it with mpiexec -n {count}."
                )
            return executor(ranks.rank, ranks.local_rank, ranks.local_size), self.manifest.identity

        ranks.open(load)
        return ranks

    @property
    def rank(self) -> int:
        """This process's MPI rank; 0 without MPI."""
        return self._transport.rank

    def get_inputs(self) -> list[Argument]:
        """The name, type and shape of each input."""
        return list(self._ports.inputs)

    def get_outputs(self) -> list[Argument]:
        """The name, type and shape of each output."""
        return list(self._ports.outputs)

    def get_providers(self) -> list[str]:
        """The onnxruntime providers that were asked for, in order."""
        return [
            p if isinstance(p, str) else p[0] for p in self._providers or ["CPUExecutionProvider"]
        ]

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Any]:
        """The named outputs, or all of them. It is safe to call from several threads."""
        return self._start(output_names, input_feed)()

    def run_many(
        self, output_names: Sequence[str] | None, input_feeds: Iterable[Mapping[str, Any]]
    ) -> Iterator[list[Any]]:
        """The outputs of one call after another, with a call under way on every pipeline stage."""
        started: deque[Callable[[], list[Any]]] = deque()
        ahead = self.manifest.mesh.get(PIPELINE_AXIS, 0)
        for feeds in input_feeds:
            # The caller may refill its arrays for the next call while the devices read this one's.
            started.append(self._start(output_names, _copied(feeds) if ahead else feeds))
            if len(started) > ahead:
                yield started.popleft()()
        while started:
            yield started.popleft()()

    def _start(
        self, names: Sequence[str] | None, feeds: Mapping[str, Any]
    ) -> Callable[[], list[Any]]:
        wanted = self._ports.wanted(names)
        calls = self._ports.hand_out(feeds, wanted)
        if self.rank:
            self._transport.serve(once=True)
            return lambda: [None] * len(wanted)
        wait = self._launch(calls)
        return lambda: self._ports.join(wait(), wanted, calls[0].bindings)

    def _launch(self, calls: Sequence[Call]) -> Callable[[], list[dict[str, Any]]]:
        ended = []
        with contextlib.suppress(IndexError):
            while self._ended:
                ended.append(self._ended.popleft())
        for call in calls:
            call.forget = ended
        return self._transport.start(calls)

    def request(self, carry: Mapping[str, str] | None = None) -> Request:
        """A handle whose calls pass some outputs on as the next call's inputs, on their devices.

        `carry` maps those outputs to those inputs. By default each `present` goes to its `past`.
        """
        number = next(self._request_numbers)
        return Request(
            self._ports, self._transport, self._launch, carry, number, self._ended.append
        )

    def serve(self) -> None:
        """On a rank other than 0: take part in rank 0's calls until it closes the Session."""
        self._transport.serve(once=False)

    def close(self) -> None:
        """Release the devices. Under mpiexec the other ranks return once rank 0 has closed."""
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
