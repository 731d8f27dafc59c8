"""`simplify` beside onnxscript's optimizer, onnxslim and onnxsim: time, and the nodes left."""

from __future__ import annotations

import tempfile
from functools import partial
from pathlib import Path

import onnx

from benchmarks.harness import SHARDWRIGHT, Measured, command, python, race, self_timed
from models import real, tiny

MODELS = ("minilm", "smollm2", "kokoro", "piper")

# Each source is simplified in turn. Through the API a small one comes first, to finish the imports.
_SCRIPT = """
import sys, time
{imports}
*sources, target = sys.argv[1:]
for source in sources:
    start = time.perf_counter()
    {work}
print(time.perf_counter() - start)
"""
_OURS = _SCRIPT.format(
    imports="import onnxruntime, shardwright as sw; sw.list_rules()",
    work="sw.save(sw.rewrite(source, ['simplify']), target)",
)
_PEERS = {
    name: _SCRIPT.format(
        imports=f"import onnx, {module}",
        work=f"model = onnx.load(source); onnx.save({module}.{call}, target)",
    )
    for name, module, call in [
        ("onnxscript", "onnxscript.optimizer", "optimize(model)"),
        ("onnxslim", "onnxslim", "slim(model)"),
        ("onnxsim", "onnxsim", "simplify(model)[0]"),
    ]
}


def _nodes(graph: onnx.GraphProto) -> int:
    return len(graph.node) + sum(_nodes(a.g) for node in graph.node for a in node.attribute)


def _in_process(script: str, source: Path, target: Path) -> Measured:
    onnx.save(tiny.transformer(layers=1), small := target.with_name("small.onnx"))
    return self_timed(python(script, small, source, target))


def _compare(name: str, folder: Path, rounds: int) -> None:
    source, scripts = real.path(name).resolve(), {"shardwright": _OURS, **_PEERS}
    targets = {tool: folder / f"{tool}.onnx" for tool in scripts}
    calls = {tool: partial(_in_process, scripts[tool], source, targets[tool]) for tool in scripts}
    race(f"simplify {name}, through the API: load, simplify, save", calls, rounds)
    ours = "rewrite", source, "--rule", "simplify", "--no-validate", "--force"
    commands = {
        "shardwright": partial(command, SHARDWRIGHT, *ours, "-o", targets["shardwright"]),
        **{tool: partial(python, script, source, targets[tool]) for tool, script in _PEERS.items()},
    }
    race(f"simplify {name}, as a command", commands, rounds)
    files = {"before": source, **targets}
    left = {k: _nodes(onnx.load(file, load_external_data=False).graph) for k, file in files.items()}
    print("  nodes: " + ", ".join(f"{tool} {count:,}" for tool, count in left.items()))


def main(rounds: int = 3) -> None:
    for name in MODELS:
        with tempfile.TemporaryDirectory() as folder:
            _compare(name, Path(folder), rounds)


if __name__ == "__main__":
    main()
