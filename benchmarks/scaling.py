"""Every command at 1,000, 10,000 and 100,000 nodes, and `partition` on 2, 8 and 64 devices."""

from __future__ import annotations

import itertools
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import onnx

from benchmarks.harness import SHARDWRIGHT, Measured, command, python, self_timed
from models import tiny

_SAVED = "-o {out}.onnx --force --no-validate"
_MASKED = ["input_ids", "attention_mask"]
WORK = {
    "inspect {model}": "sw.inspect(model)",
    "plan {model} --devices 2 -o {out}.toml --force": "sw.plan(model, devices=2)",
    "partition {model} --devices 2 -o {out} --force --no-validate": (
        "sw.partition(model, devices=2).save(out)"
    ),
    f"annotate {{model}} --devices 2 {_SAVED}": "save(sw.annotate(model, devices=2))",
    f"convert {{model}} --opset 17 {_SAVED}": "save(sw.convert(model, opset=17))",
    f"extract {{model}} --to logits {_SAVED}": "save(sw.extract(model, outputs='logits'))",
    f"rewrite {{model}} --rule simplify {_SAVED}": "save(sw.rewrite(model, 'simplify'))",
    f"batch {{model}} --input {' --input '.join(_MASKED)} {_SAVED}": (
        f"save(sw.batch(model, inputs={_MASKED}))"
    ),
    f"tile {{model}} --tile *.up.weight:0=8 {_SAVED}": (
        "save(sw.tile(model, {'*.up.weight': {0: 8}}))"
    ),
    "report {model} -o {out}.html --force": "sw.report(model, out + '.html')",
    "validate {model}": "assert sw.validate(model).passed",
}

# A first call on a model of one layer does the imports.
_API = """
import sys, time, shardwright as sw
call, out, small, large = sys.argv[1:]
def save(result):
    sw.save(result, out + ".onnx")
for model in (small, large):
    start = time.perf_counter()
    exec(call)
print(time.perf_counter() - start)
"""
_SESSION = """
import sys, time, onnxruntime
start = time.perf_counter()
onnxruntime.InferenceSession(sys.argv[1])
print(time.perf_counter() - start)
"""


def _timed(script: str, *arguments: object) -> Measured:
    return self_timed(python(script, *arguments))


def show(label: str, sizes: Sequence[Callable[[], Measured]], rounds: int = 2) -> None:
    """Each size's best time and peak memory, then the steepest growth from one to the next."""
    runs = list(zip(*([size() for size in sizes] for _ in range(rounds)), strict=True))
    seconds = [min(run.seconds for run in size) for size in runs]
    peaks = [max(run.peak_bytes for run in size) / 1e6 for size in runs]
    spread = max(max(r.seconds for r in size) / min(r.seconds for r in size) for size in runs)
    figures = "".join(f"{s:>8.2f} s{p:>6.0f} MB" for s, p in zip(seconds, peaks, strict=True))
    growth = (max(b / a for a, b in itertools.pairwise(series)) for series in (seconds, peaks))
    print(f"  {label:<22}{figures}", *(f"{g:>5.1f} x" for g in growth), end="")
    print(f"  (slowest run {spread:.2f} x the fastest)", flush=True)


def main() -> None:
    each = len(tiny.transformer(2, 16).graph.node) - len(tiny.transformer(1, 16).graph.node)
    with tempfile.TemporaryDirectory() as scratch:
        out, small = Path(scratch, "out"), Path(scratch, "small.onnx")
        models = [Path(scratch, f"{10**n}.onnx") for n in (3, 4, 5)]
        onnx.save(tiny.transformer(1, 16), small)
        for model in models:
            onnx.save(tiny.transformer(int(model.stem) // each, 16), model)
        print("\nAt 1,000, 10,000 and 100,000 nodes; then the growth in time and in memory")
        for line, call in WORK.items():
            lines = ([word.format(model=m, out=out) for word in line.split()] for m in models)
            name = line.split()[0]
            show(name, [partial(command, SHARDWRIGHT, *words) for words in lines])
            show(f"sw.{name}", [partial(_timed, _API, call, out, small, m) for m in models])
        show("an onnxruntime session", [partial(_timed, _SESSION, model) for model in models])

        onnx.save(tiny.transformer(24, 512, 64, vocabulary=32_000), model := models[0])
        print("\nOn 2, 8 and 64 devices")
        words = ["partition", model, "-o", out, "--force", "--no-validate", "--devices"]
        show("partition", [partial(command, SHARDWRIGHT, *words, n) for n in (2, 8, 64)])
        calls = (f"sw.partition(model, devices={n}).save(out)" for n in (2, 8, 64))
        onnx.save(tiny.transformer(1, 512, 64), small)
        show("sw.partition", [partial(_timed, _API, call, out, small, model) for call in calls])
