"""A series of calls that carry state, such as a KV cache, without moving it off its devices."""

from __future__ import annotations

import re
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import Any, Self

import numpy as np

from shardwright import manifest as mf
from shardwright.errors import ShardwrightError
from shardwright.runtime.feeds import check_names, dtype_of
from shardwright.runtime.ports import Ports
from shardwright.runtime.shares import whole_shape
from shardwright.runtime.transport import Call, Results, Transport
from shardwright.sharding.mesh import PIPELINE_AXIS
from shardwright.sharding.sizes import substitute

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


def _bound(size: mf.WrittenSize, bindings: Mapping[str, int]) -> int | None:
    number = None if size is None else substitute(mf.read_size(size), bindings)
    return number if isinstance(number, int) else None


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
        for name, count in Counter(self.carry.values()).items():
            if count > 1:
                raise ShardwrightError(f"{count} outputs are carried to {name!r}. Carry only one.")
        self._ports, self._transport, self._launch, self._number = ports, transport, launch, number
        inputs = {port.name: port for port in ports.manifest.inputs}
        self._pairs = [
            (p, inputs[self.carry[p.name]]) for p in ports.manifest.outputs if p.name in self.carry
        ]
        self._staying = [pair for pair in self._pairs if self._lie_alike(*pair)]
        self._moving = [pair for pair in self._pairs if pair not in self._staying]
        self._keep = [
            {output.value: input.value for output, input in self._staying if d in input.devices}
            for d in range(len(ports.manifest.devices))
        ]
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
                self._transport.serve(once=True)
                return [None] * len(wanted)
            joined = [*wanted, *(output for output, _ in self._moving)]
            try:
                calls = self._calls(input_feed, joined)
            except ShardwrightError as error:
                # Only this rank knows the carried shapes, and so that the call is wrong.
                self._transport.refuse(str(error))
                raise
            try:
                results = self._launch(calls)()
            except BaseException:
                self.close()
                raise
            values = self._remember(results, joined, calls[0].bindings)
            # The caller may change what it gets, and the next call must not see that.
            pairs = zip(wanted, values, strict=False)
            return [deepcopy(value) if port.name in self.carry else value for port, value in pairs]

    def _calls(self, given: Mapping[str, Any], joined: list[mf.Port]) -> list[Call]:
        if not isinstance(given, Mapping):
            raise ShardwrightError("give the inputs as a dictionary of arrays, by name.")
        feeds = {**self._held, **given}
        if not self._started:
            feeds |= self._empty(feeds)
        kept = {name: shape for name, shape in self._shapes.items() if name not in feeds}
        calls = self._ports.hand_out(feeds, joined, kept)
        for call, keep in zip(calls, self._keep, strict=True):
            if keep:
                call.request, call.keep = self._number, keep
        return calls

    def _remember(
        self, results: list[Results], joined: list[mf.Port], bindings: Mapping[str, int]
    ) -> list[Any]:
        self._started = True
        for output, input in self._staying:
            share = results[output.devices[0]][output.value]
            shape = share.shape if isinstance(share, np.ndarray) else tuple(share)
            dims = self._ports.layouts(output, bindings)
            self._shapes[input.name] = whole_shape(dims, shape) if dims else shape
        values = self._ports.join(results, joined, bindings)
        by_name = {port.name: value for port, value in zip(joined, values, strict=True)}
        self._held = {input.name: by_name[output.name] for output, input in self._moving}
        return values

    def _empty(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """The carried inputs that were left out, wherever one open dimension can be 0."""
        ports = self._ports
        missing = [(output, input) for output, input in self._pairs if input.name not in feeds]
        _, bindings = ports.check(feeds, absent={input.name for _, input in missing})
        empty = {}
        for output, input in missing:
            before, after = (ports.manifest.values[port.value] for port in (input, output))
            shape = [_bound(size, bindings) for size in before.shape or ()]
            if shape.count(None) > 1 and len(after.shape or ()) == len(shape):
                # A head's width may be symbolic in the past, yet fixed in the present.
                fixed = [_bound(size, {}) for size in after.shape or ()]
                shape = [b if a is None else a for a, b in zip(shape, fixed, strict=True)]
            if shape.count(None) != 1:
                raise ShardwrightError(
                    f"the input {input.name!r} is missing, and its shape does not say how it could "
                    "start empty. Give it on the request's first call."
                )
            empty[input.name] = np.zeros([size or 0 for size in shape], dtype_of(before.type))
        return empty

    def close(self) -> None:
        """Let the devices drop what they keep for this request."""
        self._end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
