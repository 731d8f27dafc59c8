"""Opening whatever a user gives to `validate`: a model of either format, or a partition."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol, TypeAlias, runtime_checkable

import onnx_ir as ir

from shardwright.api.models import ModelLike, load, load_as_onnx
from shardwright.errors import ShardwrightError
from shardwright.files import PathLike
from shardwright.formats.onnx_reader import require_weights
from shardwright.formats.stablehlo.dialects import is_stablehlo
from shardwright.rules.inlining import inline
from shardwright.validation.adapting import Draws
from shardwright.validation.partitions import PartitionSubject
from shardwright.validation.sessions import Values
from shardwright.validation.signature import Signature
from shardwright.validation.subjects import ForeignSubject, OnnxSubject, Subject


@runtime_checkable
class Savable(Protocol):
    """A partition that is still in memory."""

    def save(self, path: PathLike, /) -> object: ...


Source: TypeAlias = "ModelLike | Savable"
Function: TypeAlias = Callable[[Values], Mapping[str, Any]]


class WeightsMissing(ShardwrightError):
    """A model's data file is absent or cut short."""


@dataclass
class Opened:
    """Something to run, and a model that describes it."""

    subject: Subject
    model: ir.Model
    draws: Draws

    @cached_property
    def signature(self) -> Signature:
        """Its inputs. A lowering tells what StableHLO does with integers, and is never run."""
        ports, readable = self.model.graph.inputs, None
        if is_stablehlo(self.model) and any(v.dtype and v.dtype.is_integer() for v in ports):
            with suppress(ShardwrightError):
                readable = load_as_onnx(self.model)
                inline(readable)
        return Signature(self.model, readable)


def opened(source: Source, seed: int, stack: ExitStack, reference: Opened | None = None) -> Opened:
    """A subject that `stack` will close. Its random ops draw what the reference's do."""
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    label = str(path or "the model")
    if isinstance(source, Savable):
        path = Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="shardwright-")), "parts"
        )
        source.save(path)
        label = "the partition"
    subject: Subject
    if isinstance(source, Savable) or (path and path.is_dir()):
        assert path is not None
        draws = reference.draws if reference else Draws(seed)
        subject = PartitionSubject(
            path, label, draws, reference.signature.shape_of if reference else lambda _: None
        )
        model = subject.interface()
    else:
        model = load(source)
        draws, subject = _model_subject(model, label, path, seed, reference)
    stack.callback(subject.close)
    return Opened(subject, model, draws)


def _model_subject(
    model: ir.Model, label: str, path: Path | None, seed: int, reference: Opened | None
) -> tuple[Draws, Subject]:
    try:
        require_weights(model)
    except ShardwrightError as problem:
        raise WeightsMissing(str(problem)) from None
    if is_stablehlo(model):
        from shardwright.formats.stablehlo.xla import XlaProgram

        return Draws(seed), ForeignSubject(model, label, XlaProgram(model).run, is_xla=True)
    inline(model)
    draws = Draws(seed, model, reference.draws if reference else None)
    binary = path if path and path.suffix.lower() != ".onnxtxt" else None
    return draws, OnnxSubject(model, label, binary, draws)
