"""Runs one device's program."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from shardwright import manifest as mf
from shardwright.errors import ShardwrightError
from shardwright.runtime.collectives import Participant, Sizes
from shardwright.runtime.segments import Engine, Runner, check_files, complaint, open_segment
from shardwright.runtime.transport import Call, Communicator, Results
from shardwright.sharding.mesh import Mesh
from shardwright.sharding.sizes import evaluate, symbols

Values = dict[str, Any]
Action = Callable[[Values, Sizes, Communicator], None]

Interceptor = Callable[[int, mf.Segment, Path, Callable[[], Runner]], Runner]
"""Given a device, a segment, its file and a function that opens it: what to run in its place."""


class Executor:
    """One device: its sessions, and the values that it keeps between the calls of a request."""

    def __init__(
        self,
        folder: Path,
        manifest: mf.Manifest,
        device: int,
        engine: Engine,
        intercept: Interceptor | None = None,
    ) -> None:
        self._home, self._manifest, self._device = (
            mf.device_folder(folder, device),
            manifest,
            device,
        )
        self._engine, self._intercept = engine, intercept
        self._mesh = Mesh.of(manifest.mesh)
        program = manifest.devices[device]
        files = [step.file for step in mf.flattened(program.steps) if isinstance(step, mf.Segment)]
        check_files(self._home, files, mf.stamp(manifest.identity, device, mf.WEIGHTS))
        self._sizes = {name: _size_input(sizes) for name, sizes in program.sizes.items()}
        self._main = self._block(program.steps, {port.value for port in manifest.outputs})
        self._kept: dict[int, Values] = {}

    def run(self, call: Call, communicator: Communicator) -> Results:
        """The device's shares of the outputs that the call asks for; shapes for those it keeps."""
        for request in call.forget:
            self._kept.pop(request, None)
        sizes = tuple(call.bindings.items())
        values = {name: array(call.bindings) for name, array in self._sizes.items()}
        values |= self._kept.pop(call.request, {}) | call.inputs
        try:
            with np.errstate(all="ignore"):
                self._main(values, sizes, communicator)
            results = {name: values[name] for name in call.outputs}
            if call.keep:
                self._kept[call.request] = {new: values[old] for old, new in call.keep.items()}
        except KeyError as error:
            raise ShardwrightError(
                f"the manifest is damaged: device {self._device} never computes {error}."
            ) from None
        return {**{name: values[name].shape for name in call.keep}, **results}

    def _block(self, steps: Sequence[mf.Step], needed: Collection[str]) -> Action:
        """Runs steps in turn, and lets go of each value that they make after its last use."""
        actions = [self._action(step) for step in steps]
        uses = [mf.names_used(step, self._manifest) for step in steps]
        made = {name for _, written in uses for name in written}
        last = {name: at for at, both in enumerate(uses) for side in both for name in side}
        done: list[list[str]] = [[] for _ in steps]
        for name in made.difference(needed):
            done[last[name]].append(name)
        schedule = list(zip(actions, done, strict=True))

        def run(values: Values, sizes: Sizes, link: Communicator) -> None:
            for action, names in schedule:
                action(values, sizes, link)
                for name in names:
                    values.pop(name, None)

        return run

    def _action(self, step: mf.Step) -> Action:
        if isinstance(step, mf.Segment):
            return self._segment(step)
        if isinstance(step, mf.Exchange):
            return self._collective(self._manifest.collectives[step.index])
        return self._branch(step) if isinstance(step, mf.Branch) else self._loop(step)

    def _segment(self, step: mf.Segment) -> Action:
        path, device, engine = self._home / step.file, self._device, self._engine
        stamp = mf.stamp(self._manifest.identity, device, step.file)

        def opened() -> Runner:
            return open_segment(path, step.outputs, stamp, engine)

        runner = self._intercept(device, step, path, opened) if self._intercept else opened()

        def run(values: Values, sizes: Sizes, link: Communicator) -> None:
            inputs = {name: values[name] for name in step.inputs}
            try:
                outputs = runner(inputs)
            except Exception as error:
                if not type(error).__module__.startswith("onnxruntime"):
                    raise
                raise ShardwrightError(
                    f"device {device} failed in {step.file}: {complaint(error)}"
                ) from error
            values.update(zip(step.outputs, outputs, strict=True))

        return run

    def _collective(self, collective: mf.Collective) -> Action:
        mine = Participant(collective, self._manifest, self._mesh, self._device)

        def run(values: Values, sizes: Sizes, link: Communicator) -> None:
            result = mine.run(values[collective.operand] if mine.sends else None, sizes, link)
            if mine.receives:
                values[collective.result] = result

        return run

    def _body(
        self, body: mf.Body
    ) -> Callable[[Values, Sequence[Any], Sizes, Communicator], list[Any]]:
        block = self._block(body.steps, body.outputs)

        def run(outer: Values, given: Sequence[Any], sizes: Sizes, link: Communicator) -> list[Any]:
            values = {**outer, **dict(zip(body.inputs, given, strict=True))}
            block(values, sizes, link)
            return [values[name] for name in body.outputs]

        return run

    def _branch(self, step: mf.Branch) -> Action:
        then, otherwise = self._body(step.then), self._body(step.otherwise)

        def run(values: Values, sizes: Sizes, link: Communicator) -> None:
            taken = then if values[step.condition].item() else otherwise
            values.update(zip(step.outputs, taken(values, (), sizes, link), strict=True))

        return run

    def _loop(self, step: mf.Loop) -> Action:
        body, states = self._body(step.body), len(step.initial)

        def run(values: Values, sizes: Sizes, link: Communicator) -> None:
            limit = values[step.trips].item() if step.trips else np.inf
            going = values[step.condition].item() if step.condition else True
            carried = [values[name] for name in step.initial]
            stacks: list[list[Any]] = [[] for _ in step.outputs[states:]]
            trip = 0
            while going and trip < limit:
                count = np.full((1,) * step.ranks[0], trip, np.int64)
                flag = np.full((1,) * step.ranks[1], True)
                again, *results = body(values, [count, flag, *carried], sizes, link)
                going, carried, trip = again.item(), results[:states], trip + 1
                for stack, result in zip(stacks, results[states:], strict=True):
                    stack.append(result)
            pairs = zip(stacks, step.if_none, strict=True)
            stacked = [np.stack(stack) if stack else values[empty] for stack, empty in pairs]
            values.update(zip(step.outputs, [*carried, *stacked], strict=True))

        return run


def _size_input(written: int | str | tuple[int | str, ...]) -> Callable[[Mapping[str, int]], Any]:
    """A size or a vector of sizes as an array, worked out again only if its own symbols change."""
    sizes = [*map(mf.read_size, written if isinstance(written, tuple) else [written])]
    names = [name for size in sizes for name in symbols(size)]

    @lru_cache(maxsize=64)
    def array(*numbers: int | None) -> Any:
        given = {name: n for name, n in zip(names, numbers, strict=True) if n is not None}
        vector = [evaluate(size, given) for size in sizes]
        return np.array(vector if isinstance(written, tuple) else vector[0], np.int64)

    return lambda bindings: array(*map(bindings.get, names))
