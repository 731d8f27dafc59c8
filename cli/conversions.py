"""What `convert` and `extract` share: where the weights go, and the account of what was written."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shardwright.cli import terminal
from shardwright.errors import ShardwrightError

if TYPE_CHECKING:
    import onnx_ir as ir

_MOST_VALUES = 8

ExternalData = Annotated[
    bool, typer.Option("--external-data", help="Put the weights in OUTPUT.data.")
]
SingleFile = Annotated[
    bool, typer.Option("--single-file", help="Put the weights inside the model, up to 2 GB.")
]


def storage(output: Path, external_data: bool, single_file: bool) -> bool | None:
    """Whether the weights go outside; None leaves them as they were."""
    if external_data and single_file:
        raise ShardwrightError("--external-data and --single-file contradict. Give one.")
    if external_data and output.suffix.lower() != ".onnx":
        raise ShardwrightError(f"{output} cannot have external data. End it in .onnx.")
    return external_data if external_data or single_file else None


def facts(model: ir.Model, output: Path) -> dict[str, Any]:
    """What was written to `output`."""
    from shardwright.api.models import load
    from shardwright.formats.onnx_reader import SOURCE_FILES
    from shardwright.graph.values import describe

    is_onnx = output.suffix.lower().startswith(".onnx")
    model = load(output) if is_onnx else model
    return {
        "output": str(output),
        "bytes": sum(
            f.stat().st_size for f in (model.graph.meta[SOURCE_FILES] if is_onnx else [output])
        ),
        "opset": model.opset_imports.get("") if is_onnx else None,
        "ir_version": model.ir_version if is_onnx else None,
        "nodes": len(model.graph) if is_onnx else None,
        "inputs": [{"name": v.name, "type": describe(v)} for v in model.graph.inputs],
        "outputs": [{"name": v.name, "type": describe(v)} for v in model.graph.outputs],
    }


def show_facts(about: dict[str, Any]) -> None:
    """Print `facts`."""
    details = terminal.size(about["bytes"])
    if about["nodes"] is not None:
        details += f", {about['nodes']:,} nodes, opset {about['opset']}"
        details += f", IR version {about['ir_version']}"
    terminal.show(f"Wrote {about['output']}: {details}.")
    for side in ("inputs", "outputs"):
        for value in about[side][:_MOST_VALUES]:
            terminal.show(f"  {side[:-1]:6} {value['name']}: {value['type']}")
        if others := about[side][_MOST_VALUES:]:
            terminal.show(f"  ... and {len(others):,} more {side}")
