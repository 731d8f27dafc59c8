"""Telling StableHLO from ONNX without importing jax."""

from __future__ import annotations

import mmap
from pathlib import Path

SUFFIXES = (".mlir", ".mlirbc")
BYTECODE = b"ML\xefR"

_TEXT_OPENINGS = (b"module", b"func.func", b"#loc", b"//", b'"builtin.module"')


def is_exported(source: object) -> bool:
    """Whether an object is a `jax.export.Exported`."""
    return hasattr(source, "mlir_module_serialized")


def is_export_file(path: Path) -> bool:
    """Whether a file is a flatbuffer around MLIR bytecode, as `Exported.serialize` makes."""
    with path.open("rb") as file:
        # A flatbuffer opens with the small offset of its root. No protobuf message can.
        if file.read(4)[1:] != bytes(3):
            return False
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return data.find(BYTECODE) >= 0


def is_stablehlo_file(path: Path) -> bool:
    """Whether a file holds StableHLO in any of its forms, by its suffix or else its contents."""
    if path.suffix.lower() in SUFFIXES:
        return True
    with path.open("rb") as file:
        head = file.read(64)
    if head.startswith(BYTECODE) or is_export_file(path):
        return True
    return path.suffix.lower() != ".onnxtxt" and head.lstrip().startswith(_TEXT_OPENINGS)
