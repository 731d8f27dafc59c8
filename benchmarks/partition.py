"""`partition --no-validate` beside onnx's extract_model cutting the same model in two, and `cp`."""

from __future__ import annotations

import json
import shutil
import tempfile
from pathlib import Path

import onnx
import onnx_ir as ir

import shardwright as sw
from benchmarks.harness import SHARDWRIGHT, command, python, race, self_timed
from models import large, real

# It is given the values that cross, and does no checks and no shape inference.
EXTRACT = """
import json, sys, time, onnx.utils
source, folder, halves = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
start = time.perf_counter()
for index, (inputs, outputs) in enumerate(halves):
    onnx.utils.extract_model(
        source, f"{folder}/{index}.onnx", inputs, outputs, check_model=False, infer_shapes=False
    )
print(time.perf_counter() - start)
"""
API = """
import sys, time, shardwright as sw
from models.tiny import transformer
sw.partition(transformer(layers=1), devices=2)
start = time.perf_counter()
sw.partition(sys.argv[1], devices=2).save(sys.argv[2])
print(time.perf_counter() - start)
"""


def halves(path: Path) -> list[tuple[list[str], list[str]]]:
    """The inputs and outputs of each half, cut where the fewest typed values cross."""
    graph = sw.load(path).graph
    nodes = list(graph)
    position = {node: index for index, node in enumerate(nodes)}
    spans = [
        (position[node], max(position[user] for user in value.consumers()), value)
        for node in nodes
        for value in node.outputs
        if value.consumers()
    ]

    def crossing(at: int) -> list[ir.Value]:
        return [value for first, last, value in spans if first < at <= last]

    middle = range(len(nodes) * 9 // 20, len(nodes) * 11 // 20 + 1)
    cuts = [values for values in map(crossing, middle) if all(v.type for v in values)]
    names = [value.name for value in min(cuts, key=len)]
    inputs, outputs = ([value.name for value in side] for side in (graph.inputs, graph.outputs))
    return [(inputs, names), (inputs + names, outputs)]


def compare(name: str, path: Path, scratch: Path, rounds: int) -> None:
    out, cut = scratch / "out", json.dumps(halves(path))
    line = ["partition", path, "--devices", 2, "--no-validate", "-o", out]

    def clear() -> None:
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir()

    timings = race(
        f"Cutting {name} in two, as a command",
        {
            "shardwright partition": lambda: command(SHARDWRIGHT, *line),
            "extract_model": lambda: python(EXTRACT, path, out, cut),
            "cp": lambda: command("cp", *path.parent.glob(f"{path.name}*"), out),
            "import onnx_ir": lambda: python("import onnx_ir"),
        },
        rounds,
        clear,
    )
    peer = timings["extract_model"].runs
    race(
        f"Cutting {name} in two, after imports",
        {
            "sw.partition, save": lambda: self_timed(python(API, path, out)),
            "extract_model (the runs above)": lambda: self_timed(peer.pop()),
        },
        rounds,
        clear,
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        for name in ("gpt2", "smollm2"):
            compare(name, real.path(name), scratch, rounds=5)
        path = large.build(scratch / "large" / "model.onnx", 3.5e9)
        onnx.shape_inference.infer_shapes_path(path)  # extract_model needs the types that cross.
        compare("3.5 GB of MLPs", path, scratch, rounds=3)
