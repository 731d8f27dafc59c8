"""Bringing the shardings that were found on a lowered program back to its StableHLO ops."""

from __future__ import annotations

import os
from collections import defaultdict
from pathlib import Path

import onnx_ir as ir

from shardwright.api.models import ModelLike, load
from shardwright.formats.annotations.fitting import fit_to_mesh
from shardwright.formats.stablehlo import sniffing
from shardwright.formats.stablehlo.dialects import SDY, is_stablehlo
from shardwright.graph.nodes import all_graphs, all_values, bodies
from shardwright.graph.values import MESH, SHARDING, dims, sharding_of, stage_of
from shardwright.sharding.hints import SOURCE
from shardwright.sharding.tensor import Sharding


def _values(model: ir.Model) -> list[ir.Value]:
    return [value for graph in all_graphs(model) for value in all_values(graph)]


def traced_program(source: ModelLike) -> ir.Model | None:
    """A copy of a StableHLO program with its values numbered. None for an ONNX model."""
    if isinstance(source, str | os.PathLike):
        is_program = Path(source).is_file() and sniffing.is_stablehlo_file(Path(source))
    else:
        is_program = is_stablehlo(source) if isinstance(source, ir.Model) else False
    if not is_program and not sniffing.is_exported(source):
        return None
    program = load(source)
    for number, value in enumerate(_values(program)):
        value.meta[SOURCE] = number
    return program


def carried_back(lowered: ir.Model, program: ir.Model) -> ir.Model:
    """The program with the shardings of its lowering; or that itself, if it has pipeline stages.

    A value that lowering did away with stays as it was. So does one that stands for several which
    lie differently, as in a function with two calls.
    """
    if any(stage_of(node) is not None for node in lowered.graph):
        return lowered
    fit_to_mesh(program, lowered.graph.meta[MESH])
    values = _values(program)
    found: defaultdict[ir.Value, set[Sharding | None]] = defaultdict(set)
    for value in _values(lowered):
        if (number := value.meta.get(SOURCE)) is not None:
            found[values[number]].add(sharding_of(value))
    _share_with_bodies(program, found)
    for value in values:
        del value.meta[SOURCE]
        sharding, *others = found.get(value) or [None]
        if sharding is not None and not others and len(sharding.dims) == len(dims(value) or ()):
            value.meta[SHARDING] = sharding
    return program


def _share_with_bodies(program: ir.Model, found: dict[ir.Value, set[Sharding | None]]) -> None:
    """Once inlined, a body's results go by the numbers of its call's, and its inputs are gone."""
    edges: defaultdict[ir.Value, list[ir.Value | None]] = defaultdict(list)
    for node in (node for graph in all_graphs(program) for node in graph):
        if function := program.functions.get(node.op_identifier()):
            body = function.graph
        elif (node.domain, node.op_type) == (SDY, "named_computation"):
            (body,) = bodies(node)
        else:
            continue
        inner, outer = (*body.inputs, *body.outputs), (*node.inputs, *node.outputs)
        for formal, actual in zip(inner, outer, strict=True):
            edges[formal].append(actual)

    def resolved(value: ir.Value | None) -> set[Sharding | None]:
        if value is None:
            return {None}
        if value in edges and sharding_of(value) is None:
            found[value] = set().union(found.get(value, ()), *map(resolved, edges.pop(value)))
        return found.get(value) or {sharding_of(value)}

    for value in list(edges):
        resolved(value)
