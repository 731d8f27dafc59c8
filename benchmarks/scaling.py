"""Every command at 1,000, 10,000 and 100,000 nodes, and `partition` on 2, 8 and 64 devices."""

from __future__ import annotations

import tempfile
from pathlib import Path

import onnx

from benchmarks.harness import SHARDWRIGHT, Measured, command
from models import tiny

QUICK = "--force --no-validate"
COMMANDS = [
    "inspect {model}",
    "plan {model} --devices 2 -o {out}.toml --force",
    f"partition {{model}} --devices 2 -o {{out}} {QUICK}",
    f"annotate {{model}} --devices 2 -o {{out}}.onnx {QUICK}",
    f"convert {{model}} --opset 17 -o {{out}}.onnx {QUICK}",
    f"extract {{model}} --to logits -o {{out}}.onnx {QUICK}",
    f"rewrite {{model}} --rule simplify -o {{out}}.onnx {QUICK}",
    f"batch {{model}} --input input_ids --input attention_mask -o {{out}}.onnx {QUICK}",
    f"tile {{model}} --tile *.up.weight:0=8 -o {{out}}.onnx {QUICK}",
    "report {model} -o {out}.html --force",
    "validate {model}",
]


def show(label: str, runs: list[Measured]) -> None:
    figures = "".join(f"{run.seconds:>8.1f} s{run.peak_bytes / 1e6:>6.0f} MB" for run in runs)
    before, last = runs[-2:]
    growth = f"{last.seconds / before.seconds:>7.1f} x{last.peak_bytes / before.peak_bytes:>5.1f} x"
    print(f"  {label:<10}{figures}{growth}", flush=True)


def main() -> None:
    each = len(tiny.transformer(2, 16).graph.node) - len(tiny.transformer(1, 16).graph.node)
    with tempfile.TemporaryDirectory() as scratch:
        out, models = Path(scratch, "out"), [Path(scratch, f"{10**n}.onnx") for n in (3, 4, 5)]
        for model in models:
            onnx.save(tiny.transformer(int(model.stem) // each, 16), model)
        print("\nAt 1,000, 10,000 and 100,000 nodes; then the growth of the last step")
        for line in COMMANDS:
            words = ([word.format(model=m, out=out) for word in line.split()] for m in models)
            show(line.split()[0], [command(SHARDWRIGHT, *each_run) for each_run in words])
        onnx.save(tiny.transformer(12, 512, 64, vocabulary=32_000), models[0])
        print("\nOn 2, 8 and 64 devices")
        line = ["partition", models[0], "-o", out, *QUICK.split(), "--devices"]
        show("partition", [command(SHARDWRIGHT, *line, devices) for devices in (2, 8, 64)])
