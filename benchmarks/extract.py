"""Cutting one layer out of a 3.5 GB model, against onnx.utils.extract_model."""

import shutil
import tempfile
from pathlib import Path

from benchmarks.harness import SHARDWRIGHT, Measured, command, python, race, self_timed
from models import large

_SOURCE, _TARGET = "layers.12.output", "layers.13.output"
_TIMED = """
import sys, time
{imports}
source, output, start, end = sys.argv[1:]
began = time.perf_counter()
{call}
print(time.perf_counter() - began)
"""
_PEER = _TIMED.format(
    imports="from onnx.utils import extract_model",
    call="extract_model(source, output, [start], [end], check_model=False)",
)
_OURS = _TIMED.format(
    imports="from shardwright import extract, save",
    call="save(extract(source, [start], [end]), output)",
)


def main() -> None:
    """Whole processes, then the calls alone. The peer's checks are off."""
    with tempfile.TemporaryDirectory() as folder:
        source, out = large.build(Path(folder) / "model.onnx", 3.5e9), Path(folder) / "out"
        part = out / "layer.onnx"
        ours = [SHARDWRIGHT, "extract", source, "--from", _SOURCE, "--to", _TARGET, "-o", part]

        def clear() -> None:
            shutil.rmtree(out, ignore_errors=True)
            out.mkdir()

        def script(text: str) -> Measured:
            return python(text, source, part, _SOURCE, _TARGET)

        processes = {
            "onnx.utils.extract_model": lambda: script(_PEER),
            "shardwright extract": lambda: command(*ours),
            "  with --no-validate": lambda: command(*ours, "--no-validate"),
        }
        race("One layer of 134 MB from 3.6 GB of MLPs, whole process", processes, 3, clear)
        calls = {
            "onnx.utils.extract_model": lambda: self_timed(script(_PEER)),
            "sw.extract and sw.save": lambda: self_timed(script(_OURS)),
        }
        race("The same, without the imports", calls, 3, clear)
