"""The options that say how to split, which `partition`, `plan` and `annotate` share."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from shardwright.cli.app import Dim
from shardwright.dimensions import parse_dims
from shardwright.errors import ShardwrightError


def _options(
    devices: Annotated[
        int | None, typer.Option(help="Choose a mesh of this many devices, and a plan for it.")
    ] = None,
    mesh: Annotated[
        str | None, typer.Option(metavar="AXIS=SIZE,...", help="Your own mesh, such as dp=2,tp=2.")
    ] = None,
    shard: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=SPEC", help="Annotate values, such as '*.up.weight=_, tp'."),
    ] = None,
    plan: Annotated[Path | None, typer.Option(help="A mesh and annotations, from a file.")] = None,
    dim: Dim = None,
    memory: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="The most that a device may take, such as 4GiB."),
    ] = None,
    strategy: Annotated[
        str | None, typer.Option(help="Only tensor, data, sequence or pipeline parallelism.")
    ] = None,
    objective: Annotated[
        str | None, typer.Option(help="latency (the default) or throughput.")
    ] = None,
    link: Annotated[
        str | None,
        typer.Option(help="shared-memory (the default), nvlink, pcie, 10gbe, 1gbe or wifi."),
    ] = None,
    device: Annotated[str | None, typer.Option(help="cpu-core (the default), cpu or gpu.")] = None,
    latency: Annotated[
        float | None, typer.Option(help="The link's seconds for each message.")
    ] = None,
    bandwidth: Annotated[float | None, typer.Option(help="The link's bytes a second.")] = None,
    flops: Annotated[float | None, typer.Option(help="A device's operations a second.")] = None,
) -> dict[str, Any]:
    specs = {}
    for text in shard or ():
        name, _, spec = text.rpartition("=")
        if not name:
            raise ShardwrightError(
                f"--shard {text!r} has no name. Write NAME=SPEC, such as 'w=_, tp'."
            )
        specs[name.strip()] = spec
    own = {"mesh": mesh, "shard": specs, "plan": plan, "dims": parse_dims(dim)}
    goal = {"devices": devices, "memory": memory, "strategy": strategy, "objective": objective}
    speeds = {"latency": latency, "bandwidth": bandwidth, "flops": flops}
    return {**own, **goal, "link": link, "device": device, **speeds}


def with_split_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the shared options. It gets them as `options`, ready for the API."""
    shared = inspect.signature(_options).parameters
    own = [p for p in inspect.signature(command).parameters.values() if p.name != "options"]

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        options = _options(**{name: arguments.pop(name) for name in shared})
        command(options=options, **arguments)

    required = [p for p in own if p.default is p.empty]
    parameters = [*required, *shared.values(), *(p for p in own if p not in required)]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {p.name: p.annotation for p in parameters}
    return wrapper
