"""The things that can be validated: ONNX models, models that another engine runs, partitions."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from shardwright.validation.adapting import Draws
from shardwright.validation.excerpts import name_of
from shardwright.validation.precision import Precision
from shardwright.validation.programs import Program
from shardwright.validation.sessions import Level, RunFailed, Values
from shardwright.validation.signature import required_inputs

Ports = dict[str, np.dtype[Any] | None]
"""Names in order, each with its element type if it is a tensor."""


class Subject(ABC):
    """Something that takes named inputs and gives named outputs."""

    label: str
    inputs: Ports
    """Those that a call must give."""
    outputs: list[str]
    precision: Precision | None = None
    program: Program | None = None
    """Its graph, if onnxruntime runs it as one."""
    optimizes = True
    """Whether it runs differently at different levels."""
    is_on_view = False
    """Whether the values inside it can be seen and replaced."""
    is_xla = False

    @abstractmethod
    def run(self, feeds: Values, level: Level = Level.PLAIN) -> Values:
        """The outputs. Raises `RunFailed` if the call is not accepted."""

    def close(self) -> None:  # noqa: B027
        """Free what earlier runs keep. It can be run again."""


def _ports(model: ir.Model) -> Ports:
    return {
        name_of(value): value.dtype.numpy()
        if value.dtype and isinstance(value.type, ir.TensorType)
        else None
        for value in required_inputs(model.graph)
    }


class OnnxSubject(Subject):
    """A model that onnxruntime runs."""

    program: Program
    is_on_view = True

    def __init__(
        self,
        model: ir.Model,
        label: str,
        path: Path | None,
        draws: Draws,
    ) -> None:
        self.label, self.inputs = label, _ports(model)
        self.outputs = list(dict.fromkeys(map(name_of, model.graph.outputs)))
        self.precision = Precision(model)
        self.program = Program(model, path, draws.seed)

    def run(self, feeds: Values, level: Level = Level.PLAIN) -> Values:
        return self.program.run(feeds, level)

    def close(self) -> None:
        self.program.close()


class ForeignSubject(Subject):
    """A model's interface, and a function that stands for all that is behind it."""

    optimizes = False

    def __init__(
        self,
        model: ir.Model,
        label: str,
        function: Callable[[Values], Mapping[str, Any]],
        *,
        is_xla: bool = False,
    ) -> None:
        self.label, self.inputs = label, _ports(model)
        self.outputs = list(dict.fromkeys(map(name_of, model.graph.outputs)))
        self._function, self.is_xla = function, is_xla
        self.precision = Precision(model) if is_xla else None

    def run(self, feeds: Values, level: Level = Level.PLAIN) -> Values:
        try:
            return dict(self._function(feeds))
        except RunFailed:
            raise
        except Exception as error:  # Whatever another engine raises, it did not accept the call.
            raise RunFailed(str(error).rstrip(".")) from error
