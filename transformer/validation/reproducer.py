"""A folder that shows a mismatch again: the inputs, and the smallest subgraph that fails."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from shardwright.arrays import write_arrays
from shardwright.formats.onnx_writer import write_onnx
from shardwright.graph.regions import Regions
from shardwright.validation.comparing import Tolerance, compare
from shardwright.validation.excerpts import name_of
from shardwright.validation.locating import unpaired_before
from shardwright.validation.observing import Sight, typed_like
from shardwright.validation.sessions import Values


def write_reproducer(
    draft: Path, folder: Path, feeds: Values, culprit: Sight | None, whole: Sequence[str]
) -> str | None:
    """Fill `draft`, which will become `folder`, and return the command that reruns the mismatch.

    `whole` is the arguments that validate the whole models, if they are files.
    """
    draft.mkdir()
    write_arrays(draft / "model_inputs.npz", feeds)
    commands = []
    if culprit is not None and (options := _write_subgraph(draft, culprit)) is not None:
        files = "--inputs", folder / "inputs.npz", "--expect", folder / "expected.npz"
        commands.append([str(folder / "subgraph.onnx"), *map(str, files), *options])
    if whole:
        commands.append([*whole, "--inputs", str(folder / "model_inputs.npz")])
    lines = [shlex.join(["shardwright", "validate", *arguments]) for arguments in commands]
    (draft / "rerun.sh").write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return lines[0] if lines else None


def _write_subgraph(draft: Path, culprit: Sight) -> list[str] | None:
    """Write the nodes from the last values that agree to the first that does not."""
    if culprit.scene.open is None:
        return None
    program, known = culprit.scene.open(), culprit.scene.values
    result = program.values[culprit.name]
    if (node := result.producer()) is None or not isinstance(culprit.expected, np.ndarray):
        return None
    region = Regions(program.graph).of(
        unpaired_before(node, culprit.scene.paired), outputs=[result]
    )
    feeds = {name_of(v): known.get(name_of(v)) for v in region.inputs if not v.is_initializer()}
    examples = feeds | {culprit.name: culprit.actual}
    if not all(isinstance(value, np.ndarray) for value in examples.values()):
        return None
    model = region.to_model(program.model)
    model.metadata_props.clear()
    for value in (*model.graph.inputs, *model.graph.outputs):
        if (example := examples.get(name_of(value))) is not None:
            value.type = ir.TensorType(ir.DataType.from_numpy(example.dtype))
            value.shape = ir.Shape(example.shape)
    write_onnx(model, draft / "subgraph.onnx")
    write_arrays(draft / "inputs.npz", feeds)
    write_arrays(draft / "expected.npz", {culprit.name: culprit.expected})
    # An error may be small where it starts, and pass there by default.
    expected = typed_like(culprit.expected, culprit.actual)
    verdict = compare("", culprit.actual, expected, Tolerance())
    small = verdict.max_abs_error and verdict.max_abs_error < 100 * (verdict.tolerance or 0)
    return ["--atol", f"{(verdict.max_abs_error or 0) / 2:.2g}"] if small else []
