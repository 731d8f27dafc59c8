"""The planner's forecasts beside measurements, and its time on a graph the size of Llama-70B."""

from __future__ import annotations

import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

import shardwright as sw
from benchmarks.harness import MPIEXEC, Measured, command, race, self_timed
from models import large, real, tiny

# Every call has other tokens, so that the embedding's pages are read as they are in service.
SERVE = """
import sys, time, numpy as np, shardwright as sw
session = sw.Session(sys.argv[1], threads=1)
if session.rank:
    sys.exit(session.serve())
example, rng = dict(np.load(sys.argv[2])), np.random.default_rng(0)
fresh = lambda ids: {"input_ids": rng.integers(0, 30000, ids.shape)}
calls = [{**example, **(fresh(example["input_ids"]) if "input_ids" in example else {})}
         for _ in range(int(sys.argv[3]))]
session.run(None, example)
start = time.perf_counter()
one_by_one = (session.run(None, feeds) for feeds in calls)
for _ in session.run_many(None, calls) if sys.argv[4] == "many" else one_by_one:
    pass
print((time.perf_counter() - start) / len(calls))
"""


def serve(folder: Path, ranks: int, inputs: Path, calls: int, how: str = "one") -> Measured:
    """Seconds a call, and the peak memory of the fullest rank."""
    line = [*MPIEXEC, "-n", ranks, sys.executable, "-c", SERVE, folder, inputs, calls, how]
    return self_timed(command(*line))


def example(name: str, path: Path, batch: int = 1) -> Path:
    feeds = tiny.tokens(batch, 128)
    if name == "minilm":
        feeds["token_type_ids"] = feeds["input_ids"] % 2
    if name in ("vit", "resnet"):
        feeds = {"pixel_values": np.ones((batch, 3, 224, 224), np.float32)}
    np.savez(path, **feeds)
    return path


def compare(label: str, model: Path, inputs: Path, folder: Path, calls: int, **options) -> None:
    plan = sw.plan(model, **options)
    sw.partition(model, plan=plan).save(folder)
    forecast, measured = plan.forecasts[0], serve(folder, plan.mesh.size, inputs, calls)
    print(
        f"  {label:<12}{plan.mesh!s:<11}"
        f"{forecast.memory_bytes / 1e6:>6.0f} MB {measured.peak_bytes / 1e6:>6.0f} MB "
        f"{forecast.memory_bytes / measured.peak_bytes - 1:>+5.0%}"
        f"{forecast.seconds * 1e3:>8.0f} ms {measured.seconds * 1e3:>6.0f} ms",
        flush=True,
    )


def forecasts(scratch: Path) -> None:
    print("\nPredicted and measured: the fullest rank's peak memory, and a call")
    for name in ("minilm", "bert", "gpt2", "smollm2", "vit", "resnet"):
        inputs = example(name, scratch / "in.npz")
        for strategy in (None, "pipeline"):
            compare(
                name, real.path(name), inputs, scratch / "out", 20, devices=2, strategy=strategy
            )
    model = large.build(scratch / "large" / "model.onnx", 3.5e9)
    (port,) = sw.load(model).graph.inputs
    shape = [size if isinstance(size, int) else 1 for size in port.shape]
    np.savez(scratch / "in.npz", **{port.name: np.ones(shape, np.float32)})
    print(f"  Under --memory 1.2GiB, which is {1.2 * 2**30 / 1e6:.0f} MB:")
    compare("3.5 GB", model, scratch / "in.npz", scratch / "out", 3, devices=4, memory="1.2GiB")


def throughput(scratch: Path) -> None:
    for name, strategy, batch in (
        ("bert", "pipeline", 1),
        ("gpt2", "pipeline", 1),
        ("bert", "data", 4),
    ):
        inputs = example(name, scratch / "in.npz", batch)
        sw.partition(real.path(name), mesh={"tp": 1}).save(scratch / "one")
        sw.partition(real.path(name), devices=2, strategy=strategy).save(scratch / "two")
        calls = 24 // batch
        race(
            f"Throughput of {name}, {batch} x 128 tokens a call",
            {
                f"--strategy {strategy}, two ranks": partial(
                    serve, scratch / "two", 2, inputs, calls, "many"
                ),
                "one device": partial(serve, scratch / "one", 1, inputs, calls),
            },
            rounds=3,
        )


def llama() -> None:
    print("\nPlanning 80 layers of width 8192 with 8 KV heads, for GPUs of 80 GB on NVLink")
    model = tiny.transformer(80, 8192, 64, 8, 128_256, mlp=43_008, cache=True, seed=None)
    for devices in (8, 64, 512):
        start = time.perf_counter()
        plan = sw.plan(model, devices=devices, memory="80GB", device="gpu", link="nvlink")
        took, forecast = time.perf_counter() - start, plan.forecasts[0]
        print(
            f"  {devices:>3} devices: {took:.1f} s for {plan.mesh}; predicted "
            f"{forecast.memory_bytes / 1e9:.1f} GB and {forecast.seconds * 1e3:.0f} ms a call"
        )


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        forecasts(Path(scratch))
        throughput(Path(scratch))
    llama()
