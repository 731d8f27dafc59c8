"""A 96-layer JAX transformer on a 2 x 4 mesh: against Shardy's propagation and XLA's compile."""

from __future__ import annotations

import gc
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.harness import SHARDWRIGHT, Measured, command, python, race

LAYERS = 96


def _timed(call: Callable[..., object], *arguments: object) -> Measured:
    start = time.perf_counter()
    call(*arguments)
    return Measured(time.perf_counter() - start)


def contest(layers: int = LAYERS, rounds: int = 9) -> None:
    """Each contender starts from the program in its own form, in memory, as JAX lowered it."""
    import jax

    import shardwright as sw
    from models import jax_sharded
    from shardwright.api.preparing import prepare
    from shardwright.propagation.spreading import propagate

    jax_sharded.use_eight_devices()
    program = jax_sharded.transformer(layers)
    text = program.lowered().as_text()

    def our_propagation() -> Measured:
        prepared = prepare(model)
        return _timed(lambda: propagate(prepared.model.graph, prepared.rules))

    def compilation() -> Measured:
        jax.clear_caches()
        return _timed(program.lowered().compile)

    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder, "transformer.mlir")).write_text(text)
        model = sw.load(source)
        propagations = {
            "Shardy": lambda: _timed(jax_sharded.run_shardy, jax_sharded.parsed(text)),
            "shardwright, once lowered": our_propagation,
            "shardwright, with lowering": lambda: sw.annotate(model),
        }
        race(f"Propagating a JAX transformer of {layers} layers", propagations, rounds, gc.collect)
        partitions = {
            "XLA's compile": compilation,
            "shardwright partition": lambda: sw.partition(model),
            "the same, from file to folder": lambda: sw.partition(source).save(Path(folder, "out")),
        }
        line = ["partition", source, "-o", Path(folder, "out"), "--force", "--no-validate"]
        partitions["the same, as a command"] = lambda: command(SHARDWRIGHT, *line)
        race(f"Partitioning a JAX transformer of {layers} layers", partitions, rounds, gc.collect)


def main() -> None:
    # JAX fixes its number of devices once in a process, and Shardy's passes may abort one.
    print(python("from benchmarks.shardy import contest; contest()").output, end="")
