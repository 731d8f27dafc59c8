"""Where a generated token's time goes on the first of two MPI ranks."""

from __future__ import annotations

import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import shardwright as sw
from benchmarks import _runners
from benchmarks.harness import MPIEXEC, command

PAST, TOKENS, REQUESTS = 128, 16, 20
PARTS = "before the first segment", "in onnxruntime", "in collectives", "after the last segment"


def watch(folder: str) -> None:
    spans = []

    def intercept(device, segment, path, opened):
        run = opened()

        def timed(inputs):
            start, outputs = time.perf_counter(), run(inputs)
            spans.append((start, time.perf_counter()))
            return outputs

        return timed

    with sw.Session(folder, threads=1, intercept=intercept) as session:
        if session.rank:
            return session.serve()
        first, rows = _runners.feeds(session, 1, PAST), []
        for _ in range(REQUESTS):
            calls = _runners.generating(session, first, 1)
            next(calls)
            for _ in range(TOKENS):
                spans.clear()
                began = time.perf_counter()
                next(calls)
                gaps = np.diff([began, *np.ravel(spans), time.perf_counter()])
                rows.append([gaps[0], gaps[1::2].sum(), gaps[2:-1:2].sum(), gaps[-1]])
            calls.close()
    for part, seconds in zip(PARTS, np.median(rows, axis=0), strict=True):
        print(f"  {part:<28}{seconds * 1000:>6.2f} ms")


def main() -> None:
    from models import real

    with tempfile.TemporaryDirectory() as scratch:
        sw.save(_runners.stack(cache=True), stack := Path(scratch, "stack.onnx"))
        models = {name: real.path(name) for name in ("smollm2-cache", "smollm2-int4")}
        for name, model in {"12 layers of width 768": stack, **models}.items():
            sw.partition(model, devices=2).save(folder := Path(scratch, "out"))
            line = [*MPIEXEC, "-n", 2, sys.executable, "-m", "benchmarks.timeline", folder]
            print(f"\n{name}, one token after {PAST}", command(*line).output, sep="\n", end="")


if __name__ == "__main__":
    watch(sys.argv[1])
