"""`run`: one call of a model or a partition folder."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardwright.arrays import read_arrays
from shardwright.errors import ShardwrightError
from shardwright.files import PathLike
from shardwright.runtime.feeds import Argument, carrier, check_names, checked, dtype_of
from shardwright.runtime.launcher import launched_rank
from shardwright.runtime.segments import Engine, Provider, complaint
from shardwright.runtime.session import Session

if TYPE_CHECKING:
    from shardwright.api.models import ModelLike

Inputs = Mapping[str, Any] | PathLike | None


def run(
    model: ModelLike,
    inputs: Inputs = None,
    *,
    threads: int | None = None,
    providers: Sequence[Provider] | None = None,
) -> dict[str, Any] | None:
    """The outputs, by name, for inputs in a dictionary or a .npz file.

    Under mpiexec only rank 0 reads the inputs, and the other ranks return None.
    """
    if isinstance(model, str | os.PathLike) and Path(model).is_dir():
        return _call(Session(model, threads, providers), inputs)
    if launched_rank():
        return None
    if isinstance(model, str | os.PathLike) and Path(model).suffix.lower() == ".onnx":
        outputs = _run_file(Path(model), inputs, Engine(threads or 0, providers or ()))
        if outputs is not None:
            return outputs
    from shardwright.api.partitioning import partition

    # What onnxruntime cannot take as it is, it can as a partition over one device.
    with tempfile.TemporaryDirectory(prefix="shardwright-") as scratch:
        partition(model, mesh={"tp": 1}).save(Path(scratch, "model"))
        return _call(Session(Path(scratch, "model"), threads, providers, mpi=False), inputs)


def _feeds(inputs: Inputs) -> Mapping[str, Any]:
    return read_arrays(Path(inputs)) if isinstance(inputs, str | os.PathLike) else inputs or {}


def _run_file(path: Path, inputs: Inputs, engine: Engine) -> dict[str, Any] | None:
    """The outputs of onnxruntime on the file itself; None if it cannot handle one of its types."""
    try:
        session = engine.open(path)
    except ShardwrightError as error:
        from shardwright.api.models import load
        from shardwright.formats.onnx_reader import require_weights
        from shardwright.formats.versions import require_runnable

        # These know the common causes, and say what to do.
        require_weights(model := load(path))
        require_runnable(model)
        if "Could not find an implementation" in str(error):  # such as MatMul in bfloat16
            return None
        raise
    required, optional, results = (
        [Argument(port.name, port.type, port.shape or None) for port in ports]
        for ports in (
            session.get_inputs(),
            session.get_overridable_initializers(),
            session.get_outputs(),
        )
    )
    if any((d := dtype_of(port.type)) and carrier(d) != d for port in (*required, *results)):
        return None
    given = _feeds(inputs)
    check_names(list(given), [*required, *optional], "input")
    feeds = {
        a.name: checked(a, given) for a in (*required, *(a for a in optional if a.name in given))
    }
    try:
        return dict(zip([result.name for result in results], session.run(None, feeds), strict=True))
    except Exception as error:
        raise ShardwrightError(f"{path} failed on these inputs: {complaint(error)}") from error


def _call(session: Session, inputs: Inputs) -> dict[str, Any] | None:
    with session:
        if session.rank:
            session.serve()
            return None
        names = [output.name for output in session.get_outputs()]
        return dict(zip(names, session.run(None, _feeds(inputs)), strict=True))
