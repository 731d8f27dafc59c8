"""A split model's speed on two one-thread devices, beside one thread unsplit and the peers."""

from __future__ import annotations

import sys
import tempfile
from functools import partial
from pathlib import Path

import shardwright as sw
from benchmarks import _runners as sizes
from benchmarks.harness import MPIEXEC, Measured, command, race, self_timed
from models import real, tiny


def timed(name: str, path: Path, tokens: int, past: int, *, ranks: bool) -> Measured:
    launcher = [*MPIEXEC, "-n", 2] if ranks else []
    line = [*launcher, sys.executable, "-m", "benchmarks._runners", name, path, tokens, past]
    return self_timed(command(*line))


def compare(title: str, model: Path, folder: Path, tokens: int, past: int, *, peers: bool) -> None:
    sw.partition(model, devices=2).save(folder)
    contenders = {
        "shardwright, two MPI ranks": ("ours", folder, True),
        "shardwright, two threads": ("ours", folder, False),
        "onnxruntime unsplit, one thread": ("unsplit", model, False),
    }
    if peers:
        contenders["split by hand, two MPI ranks"] = ("by_hand", folder, True)
        contenders["XLA SPMD, two devices"] = ("xla", folder, False)
        contenders["PyTorch DTensor, two processes"] = ("dtensor", folder, True)
    runs = {
        label: partial(timed, name, path, tokens, past, ranks=ranks)
        for label, (name, path, ranks) in contenders.items()
    }
    race(title, runs, rounds=3)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        model, folder = Path(scratch, "model.onnx"), Path(scratch, "out")
        compare("GPT-2, 128 tokens", real.path("gpt2"), folder, 128, 0, peers=False)
        for tokens, past, title in ((128, 0, "128 tokens"), (1, 128, "one token after 128")):
            shape = sizes.LAYERS, sizes.WIDTH, sizes.HEADS
            built = tiny.transformer(*shape, vocabulary=sizes.VOCABULARY, cache=bool(past))
            sw.save(built, model, external_data=True)
            compare(f"12 layers of width 768, {title}", model, folder, tokens, past, peers=True)
