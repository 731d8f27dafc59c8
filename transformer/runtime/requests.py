"""A series of calls that carry state, such as a KV cache, without moving it off its devices."""

from __future__ import annotations

import re
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from shardwright import manifest as mf
from shardwright.errors import ShardwrightError
from shardwright.runtime.feeds import check_names, dtype_of
from shardwright.runtime.ports import Ports
from shardwright.runtime.shares import whole_shape
from shardwright.runtime.transport import Call, Results, Transport
from shardwright.sharding.mesh import PIPELINE_AXIS
from shardwright.sharding.sizes import evaluate, substitute

Launch = Callable[[Sequence[Call]], Callable[[], list[Results]]]


def _caches(ports: Ports) -> dict[str, str]:
    def stem(name: str) -> str:
        return re.sub(r"(present|past)(_key_values?)?", "", name, count=1)

    pasts = {stem(a.name): a.name for a in ports.inputs if "past" in a.name}
    presents = [a.name for a in ports.outputs if "present" in a.name and stem(a.name) in pasts]
    if not presents:
        raise ShardwrightError(
            "no output named present... matches an input named past.... "
            "Say what to carry: session.request({'output name': 'input name'})."
        )
    return {name: pasts[stem(name)] for name in presents}


class Request:
    """One request's calls, in order. Make it with `Session.request`."""

    def __init__(
        self,
        ports: Ports,
        transport: Transport,
        launch: Launch,
        carry: Mapping[str, str] | None,
        number: int,
        ended: Callable[[int], None],
    ) -> None:
        self.carry = _caches(ports) if carry is None else dict(carry)
        check_names(list(self.carry), ports.outputs, "output")
        check_names(list(self.carry.values()), ports.inputs, "input")
        self._ports, self._transport, self._launch, self._number = ports, transport, launch, number
        inputs = {port.name: port for port in ports.manifest.inputs}
        pairs = [
            (p, inputs[self.carry[p.name]]) for p in ports.manifest.outputs if p.name in self.carry
        ]
        self._staying = [pair for pair in pairs if self._lie_alike(*pair)]
        self._moving = [pair for pair in pairs if pair not in self._staying]
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._held: dict[str, Any] = {}
        self._lock = threading.Lock()
        self._started = False
        self._end = weakref.finalize(self, ended, number)

    @property
    def on_device(self) -> list[str]:
        """The carried outputs that stay where they are. The others are joined and handed out."""
        return [output.name for output, _ in self._staying]

    def _lie_alike(self, output: mf.Port, input: mf.Port) -> bool:
        ports = self._ports
        stages = [
            {ports.mesh.place(d).get(PIPELINE_AXIS) for d in p.devices} for p in (output, input)
        ]
        kinds = [ports.manifest.values[port.value].type for port in (output, input)]
        same = ports.shardings[output.value] == ports.shardings[input.value]
        return (
            same
            and stages[0] == stages[1]
            and kinds[0] == kinds[1]
            and kinds[0].startswith("tensor")
        )

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Any]:
        """The named outputs, or all that are not carried. Feeding a carried input replaces it.

        On the first call a carried input that is left out starts empty.
        """
        ports = self._ports
        wanted = [p for p in ports.wanted(output_names) if output_names or p.name not in self.carry]
        with self._lock:
            if not self._end.alive:
                raise ShardwrightError("this request has ended or failed. Start a new one.")
            if self._transport.rank:
                self._check_as_rank_0_does(input_feed)
                self._transport.serve(once=True)
                return [None] * len(wanted)
            feeds = {**self._held, **input_feed}
            if not self._started:
                feeds |= self._empty(feeds)
            kept = {name: shape for name, shape in self._shapes.items() if name not in feeds}
            joined = [*wanted, *(output for output, _ in self._moving)]
            calls = ports.hand_out(feeds, joined, kept)
            for output, input in self._staying:
                for device in input.devices:
                    calls[device].request = self._number
                    calls[device].keep[output.value] = input.value
            try:
                results = self._launch(calls)()
            except BaseException:
                self.close()
                raise
            return self._remember(results, joined, calls[0].bindings)[: len(wanted)]

    def _check_as_rank_0_does(self, feeds: Mapping[str, Any]) -> None:
        """This rank does not know the carried shapes, so it checks only what it was given."""
        self._ports.check(feeds, absent=set(self.carry.values()) - set(feeds))

    def _remember(
        self, results: list[Results], joined: list[mf.Port], bindings: Mapping[str, int]
    ) -> list[Any]:
        self._started = True
        for output, input in self._staying:
            share = results[output.devices[0]][output.value]
            shape = share.shape if isinstance(share, np.ndarray) else share
            dims = self._ports.layouts(output, bindings)
            self._shapes[input.name] = whole_shape(dims, shape) if dims else tuple(shape)
        values = self._ports.join(results, joined, bindings)
        by_name = {port.name: value for port, value in zip(joined, values, strict=True)}
        self._held = {input.name: by_name[output.name] for output, input in self._moving}
        return values

    def _empty(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        ports = self._ports
        missing = [a for a in ports.inputs if a.name in self.carry.values() and a.name not in feeds]
        _, bindings = ports.check(feeds, absent={argument.name for argument in missing})
        empty = {}
        for argument in missing:
            declared = ports.declared[argument.name] or ()
            sizes = [substitute(mf.read_size(size or 0), bindings) for size in declared]
            if sum(not isinstance(size, int) for size in sizes) == 1:
                shape = [evaluate(size, {}, default=0) for size in sizes]
                empty[argument.name] = np.zeros(shape, dtype_of(argument.type))
        return empty

    def close(self) -> None:
        """Let the devices drop what they keep for this request."""
        self._end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
