"""A split model's speed on two one-thread devices, beside one thread unsplit and the peers."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import shardwright as sw
from benchmarks._runners import stack
from benchmarks.harness import ENVIRONMENT, MPIEXEC, Measured, race
from models import real


@contextmanager
def started(*arguments: object, ranks: bool) -> Iterator[Callable[[], Measured]]:
    """A contender that stays loaded, as a function that gives it one turn.

    The speed of memory drifts within seconds on a shared machine, so turns must be short.
    """
    launcher = [*MPIEXEC, "-n", 2] if ranks else []
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as held:
        line = [*launcher, sys.executable, "-m", "benchmarks._runners", *arguments, f"{scratch}/go"]
        paths = [Path(scratch, f"go.{rank}") for rank in range(1 + ranks)]
        for path in paths:
            os.mkfifo(path)
        process = held.enter_context(
            subprocess.Popen([*map(str, line)], env=ENVIRONMENT, stdout=subprocess.PIPE)
        )
        pipes = [held.enter_context(path.open("r+b", buffering=0)) for path in paths]

        def turn() -> Measured:
            for pipe in pipes:
                pipe.write(b".")
            return Measured(float(process.stdout.readline()))

        turn()
        yield turn


def compare(
    title: str, model: Path, folder: Path, tokens: int, past: int, *, peers: bool = False
) -> None:
    sw.partition(model, devices=2).save(folder)
    contenders = {
        "shardwright, two MPI ranks": ("ours", folder, True),
        "shardwright, two threads": ("ours", folder, False),
        "onnxruntime unsplit, one thread": ("unsplit", model, False),
    }
    if peers:
        contenders["split by hand, two MPI ranks"] = ("by_hand", folder, True)
        contenders["the weights' products alone"] = ("products", folder, True)
        contenders["XLA SPMD, two devices"] = ("xla", folder, False)
        contenders["PyTorch DTensor, two processes"] = ("dtensor", folder, True)
    with ExitStack() as held:
        turns = {
            label: held.enter_context(started(name, path, tokens, past, ranks=ranks))
            for label, (name, path, ranks) in contenders.items()
        }
        race(title, turns, rounds=21)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        model, folder = Path(scratch, "model.onnx"), Path(scratch, "out")
        compare("GPT-2, 128 tokens", real.path("gpt2"), folder, 128, 0)
        for name in ("smollm2-cache", "smollm2-int4"):
            compare(f"{name}, one token after 128", real.path(name), folder, 1, 128)
        for tokens, past, title in ((128, 0, "128 tokens"), (1, 128, "one token after 128")):
            sw.save(stack(cache=bool(past)), model, external_data=True)
            compare(f"12 layers of width 768, {title}", model, folder, tokens, past, peers=True)
