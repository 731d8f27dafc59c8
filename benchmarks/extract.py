"""Cutting one layer out of a 3.5 GB model, against onnx.utils.extract_model."""

import shutil
import tempfile
from pathlib import Path

from benchmarks.harness import SHARDWRIGHT, command, python, race
from models import large

_SOURCE, _TARGET = "layers.12.output", "layers.13.output"
_PEER = """
import sys, onnx.utils
source, output, start, end = sys.argv[1:]
onnx.utils.extract_model(source, output, [start], [end], check_model=False, infer_shapes=True)
"""


def main() -> None:
    """Whole processes. The peer's checks are off; it infers shapes, to know its input's type."""
    with tempfile.TemporaryDirectory() as folder:
        source, out = large.build(Path(folder) / "model.onnx", 3.5e9), Path(folder) / "out"
        part = out / "layer.onnx"
        ours = [SHARDWRIGHT, "extract", source, "--from", _SOURCE, "--to", _TARGET, "-o", part]

        def clear() -> None:
            shutil.rmtree(out, ignore_errors=True)
            out.mkdir()

        contenders = {
            "onnx.utils.extract_model": lambda: python(_PEER, source, part, _SOURCE, _TARGET),
            "shardwright extract": lambda: command(*ours),
            "  with --no-validate": lambda: command(*ours, "--no-validate"),
        }
        race("One layer of 134 MB from a stack of MLPs, 3.6 GB", contenders, 3, clear)
