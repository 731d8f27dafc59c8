"""Keeping the annotations that a model carries true to its sizes and its mesh."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir
from msgspec.structs import replace

from shardwright.errors import ShardwrightError
from shardwright.formats.annotations.translating import clear_annotations, require_annotations
from shardwright.graph.nodes import all_graphs, all_values
from shardwright.graph.values import MESH, SHARDING, Dims, describe, dims, mesh_of, sharding_of
from shardwright.sharding import sizes as sz
from shardwright.sharding.layout import Factor, even_factor, layout_of
from shardwright.sharding.mesh import Mesh
from shardwright.sharding.sizes import Bindings
from shardwright.sharding.spec import format_spec, parse_spec
from shardwright.sharding.tensor import Sharding


def _annotated(model: ir.Model) -> Iterator[tuple[ir.Value, Sharding]]:
    for graph in all_graphs(model) if mesh_of(model) is not None else ():
        for value in all_values(graph):
            if (sharding := sharding_of(value)) is not None:
                yield value, sharding


def fit_to_shapes(model: ir.Model) -> None:
    """Check the annotations against inferred shapes: another tool may have changed the sizes.

    A spec that still makes sense, as `tp` does for any size, is applied to the new size.
    """
    require_annotations(model)
    for value, sharding in _annotated(model):
        if _fits(sharding, sizes := dims(value)):
            continue
        if sharding.is_whole:
            del value.meta[SHARDING]
            continue
        spec = format_spec(sharding)
        try:
            value.meta[SHARDING] = parse_spec(spec, sizes or (), model.graph.meta[MESH])
        except ShardwrightError:
            raise ShardwrightError(
                f'the model annotates {value.name!r} with "{spec}", which does not fit '
                f"{describe(value)}. Remove the annotations with `shardwright rewrite --rule "
                "clear-shardings`, and annotate it again."
            ) from None


def _fits(sharding: Sharding, sizes: Dims | None) -> bool:
    if sizes is None or len(sizes) != len(sharding.dims):
        return False
    return all(not x or x.size == size for x, size in zip(sharding.dims, sizes, strict=True))


def fit_to_mesh(model: ir.Model, mesh: Mesh) -> None:
    """Set a model's mesh. Its annotations stay only if the new mesh has all the old one's axes."""
    old = mesh_of(model)
    if old is not None and not set(old.axes) <= set(mesh.axes):
        clear_annotations(model)
    model.graph.meta[MESH] = mesh


def substitute_sizes(model: ir.Model, bindings: Bindings) -> None:
    """Follow the fixing or renaming of symbolic sizes in a model's shardings."""

    def substituted(factor: Factor) -> Factor:
        size = sz.substitute(factor.size, bindings)
        if not factor.shares:
            return even_factor(size, factor.axes)
        shares = [
            (sz.substitute(a, bindings), sz.substitute(b, bindings)) for a, b in factor.shares
        ]
        return Factor(size, factor.axes, tuple(shares))

    for value, sharding in _annotated(model):
        layouts = (layout_of([*map(substituted, p)] for p in x.parts) for x in sharding.dims)
        value.meta[SHARDING] = replace(sharding, dims=tuple(layouts))
