"""How long it takes to start: the command line, and a partition up to its first answer."""

from __future__ import annotations

import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import shardwright as sw
from benchmarks.harness import MPIEXEC, SHARDWRIGHT, command, python, race
from models import real, tiny

ANSWER = """
import sys, numpy as np
{opening}
session.run(None, dict(np.load(sys.argv[2])))
"""
OURS = ANSWER.format(opening="import shardwright as sw; session = sw.Session(sys.argv[1])")
STOCK = ANSWER.format(opening="import onnxruntime as o; session = o.InferenceSession(sys.argv[1])")
LIBRARIES = [sys.executable, "-c", "import numpy, onnxruntime, mpi4py.MPI"]


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder, inputs = Path(scratch, "out"), Path(scratch, "in.npz")
        race(
            "Starting the command line",
            {
                "import onnxruntime": lambda: python("import onnxruntime"),
                "shardwright --help": lambda: command(SHARDWRIGHT, "--help"),
                "run, up to its first model": lambda: command(
                    SHARDWRIGHT, "run", scratch, codes=(2,)
                ),
            },
            rounds=9,
        )
        np.savez(inputs, **tiny.tokens(1, 16))
        for name in ("bert", "gpt2", "smollm2"):
            sw.partition(model := real.path(name), devices=2).save(folder)
            api = [sys.executable, "-c", OURS, folder, inputs]
            cli = [SHARDWRIGHT, "run", folder, "--inputs", inputs]
            race(
                f"Opening {name} and answering once",
                {
                    "onnxruntime unsplit": partial(python, STOCK, model, inputs),
                    "Session, two MPI ranks": partial(command, *MPIEXEC, "-n", 2, *api),
                    "Session, two threads": partial(command, *api),
                    "run, two MPI ranks": partial(command, *MPIEXEC, "-n", 2, *cli),
                    "run, two threads": partial(command, *cli),
                    "two ranks' libraries alone": partial(command, *MPIEXEC, "-n", 2, *LIBRARIES),
                },
                rounds=11,
            )
