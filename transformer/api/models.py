"""Loading and saving models."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import onnx
import onnx_ir as ir

from shardwright.api.pacing import rare_collections
from shardwright.dimensions import DimSizes
from shardwright.errors import ShardwrightError
from shardwright.files import PathLike, staged
from shardwright.formats import onnx_reader, onnx_writer
from shardwright.formats.stablehlo import sniffing
from shardwright.formats.stablehlo.dialects import is_stablehlo
from shardwright.graph.shapes.inference import infer_shapes
from shardwright.graph.values import mesh_of

if TYPE_CHECKING:
    import networkx as nx
    from jax.export import Exported

ModelLike: TypeAlias = "ir.Model | onnx.ModelProto | Exported | PathLike"

STABLEHLO_DIMS = "shardwright.stablehlo_dims"
"""In a graph's `meta`: the `dims` that `convert` was given, in case it is saved as StableHLO."""


@rare_collections()
def load(source: ModelLike) -> ir.Model:
    """A model of your own to change, from a file or another model. Weights are shared, unread.

    A StableHLO program keeps its own ops: see `is_stablehlo` and `load_as_onnx`.
    """
    if isinstance(source, onnx.ModelProto):
        return onnx_reader.from_proto(source)
    if isinstance(source, ir.Model):
        return _copy(source)
    if sniffing.is_exported(source):
        from shardwright.formats.shardy.reading import read_shardings
        from shardwright.formats.stablehlo.reader import read_exported

        return read_shardings(read_exported(source), "the exported function")
    if not isinstance(source, str | os.PathLike):
        raise ShardwrightError(f"cannot load a {type(source).__name__}. Give a path or a model.")
    path = Path(source)
    if not path.is_file():
        problem = "is not a file" if path.exists() else "does not exist"
        raise ShardwrightError(f"{path} {problem}. Give the path of a model file.")
    try:
        if sniffing.is_stablehlo_file(path):
            from shardwright.formats.shardy.reading import read_shardings
            from shardwright.formats.stablehlo.reader import read_file

            return read_shardings(read_file(path), str(path))
        if path.suffix.lower() == ".onnxtxt":
            return onnx_reader.read_onnx_text(path)
        return onnx_reader.read_onnx(path)
    except OSError as error:
        raise ShardwrightError(f"cannot read {error.filename or path}: {error.strerror}.") from None


def _copy(model: ir.Model) -> ir.Model:
    copy = model.clone()
    onnx_reader.adopt(copy)
    return copy


@rare_collections()
def load_with_shapes(source: ModelLike) -> ir.Model:
    """`load`, with every value's type and sizes inferred."""
    model = load(source)
    infer_shapes(model)
    return model


@rare_collections()
def load_as_onnx(source: ModelLike) -> ir.Model:
    """`load_with_shapes`, with StableHLO lowered to standard ONNX ops."""
    return as_onnx(load(source))


def as_onnx(model: ir.Model) -> ir.Model:
    """`load_as_onnx`, in place."""
    _lower(model)
    infer_shapes(model)
    return model


def _lower(model: ir.Model) -> None:
    if is_stablehlo(model):
        from shardwright.rules.stablehlo.lowering import lower

        lower(model)


def raise_for(path: Path, model: ir.Model, dims: DimSizes | None) -> None:
    """Make an ONNX model StableHLO, in place and at the sizes `dims`, if the suffix says so."""
    if path.suffix.lower() in (".mlir", ".mlirbc") and not is_stablehlo(model):
        from shardwright.rules.stablehlo.completing import complete_shardings
        from shardwright.rules.stablehlo.raising import raise_to_stablehlo

        raise_to_stablehlo(model, {**model.graph.meta.get(STABLEHLO_DIMS, {}), **(dims or {})})
        if mesh_of(model) is not None:
            complete_shardings(model)


@rare_collections()
def save(
    model: ModelLike,
    path: PathLike,
    *,
    external_data: bool | None = None,
    force: bool = True,
    dims: DimSizes | None = None,
) -> None:
    """Write a model in the format that the suffix names, whole or not at all.

    Weights go to `<path>.data` if `external_data`; by default, if they came from a data file or
    exceed 2 GB. An ONNX model becomes StableHLO at the sizes `dims`.
    """
    copy = load(model)
    protect_source(copy, Path(path))
    with staged(path, force=force) as draft:
        write(copy, draft, external_data=external_data, dims=dims)


@rare_collections()
def write(
    model: ir.Model, path: Path, *, external_data: bool | None = None, dims: DimSizes | None = None
) -> None:
    """Write a model, which this consumes, straight to a path."""
    onnx_reader.require_weights(model)
    raise_for(path, model, dims)
    match path.suffix.lower():
        case ".onnx":
            _lower(model)
            onnx_writer.write_onnx(model, path, external_data)
        case ".onnxtxt":
            _lower(model)
            onnx_writer.write_onnx_text(model, path)
        case ".mlir" | ".mlirbc":
            from shardwright.formats.shardy.writing import write_shardings
            from shardwright.formats.stablehlo.writer import write_file

            write_shardings(model)
            write_file(model, path)
        case _:
            raise ShardwrightError(
                f"{path.name} names no format. End it in .onnx, .onnxtxt, .mlir or .mlirbc."
            )


def protect_source(model: ir.Model, path: Path) -> None:
    """Saving under another name must not replace the data that the source file refers to."""
    source, *data = model.graph.meta.get(onnx_reader.SOURCE_FILES, [None])
    target = path.parent.resolve() / path.name
    if target != source and (clash := {target, Path(f"{target}.data")} & set(data)):
        raise ShardwrightError(f"{clash.pop()} holds the weights of {source}. Choose another name.")


@rare_collections()
def to_networkx(model: ModelLike) -> nx.MultiDiGraph[str]:
    """A vertex for each node, input, weight and output, and an edge for each use of a value."""
    from shardwright.graph import view

    return view.to_networkx(load_with_shapes(model))
