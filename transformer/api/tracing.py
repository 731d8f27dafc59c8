"""Bringing the shardings that were found on a lowered program back to its StableHLO ops."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Hashable
from pathlib import Path

import onnx_ir as ir

from shardwright.api.models import ModelLike, load
from shardwright.formats.annotations.fitting import fit_to_mesh
from shardwright.formats.soundness import check_structure
from shardwright.formats.stablehlo import sniffing
from shardwright.formats.stablehlo.dialects import is_stablehlo
from shardwright.graph.names import Names
from shardwright.graph.nodes import all_nodes, model_values
from shardwright.graph.origins import nested_nodes, nested_values
from shardwright.graph.values import (
    MESH,
    SHARDING,
    dims,
    drop_implied_sharding,
    sharding_of,
    stage_of,
)
from shardwright.rewriting.scopes import callers_first
from shardwright.sharding.hints import SOURCE
from shardwright.sharding.tensor import Sharding

_ORIGINAL = "shardwright.original"
"""In the `meta` of a function's graph: the name of the function that it is a copy of."""


def traced_program(source: ModelLike) -> ir.Model | None:
    """A copy of a StableHLO program with its values numbered. None for an ONNX model."""
    if isinstance(source, str | os.PathLike):
        is_program = Path(source).is_file() and sniffing.is_stablehlo_file(Path(source))
    else:
        is_program = is_stablehlo(source) if isinstance(source, ir.Model) else False
    if not is_program and not sniffing.is_exported(source):
        return None
    program = load(source)
    _copy_for_each_call(program)
    for number, value in enumerate(model_values(program)):
        value.meta[SOURCE] = number
    return program


def carried_back(lowered: ir.Model, program: ir.Model) -> ir.Model:
    """The program with the shardings of its lowering; or that itself, if it has pipeline stages."""
    from shardwright.rules.stablehlo.completing import complete_shardings

    if any(stage_of(node) is not None for node in lowered.graph):
        return lowered
    fit_to_mesh(program, lowered.graph.meta[MESH])
    values, whole = model_values(program), set()
    found: defaultdict[int, set[Sharding | None]] = defaultdict(set)
    for value in model_values(lowered):
        if (number := value.meta.get(SOURCE)) is not None:
            found[number].add(sharding_of(value))
    for value in values:
        drop_implied_sharding(value)
        # A composite's body, or a loop's condition, may have been lowered more than once.
        if len(shardings := found[value.meta.pop(SOURCE)]) == 1:
            if (sharding := shardings.pop()) is None:
                whole.add(value)
            elif len(sharding.dims) == len(dims(value) or ()):
                value.meta[SHARDING] = sharding
    complete_shardings(program, whole)
    _merge_copies(program)
    return program


def _copy_for_each_call(program: ir.Model) -> None:
    """Two calls of a function may lie differently, so each gets a function of its own."""
    check_structure(program, "the program")
    functions = program.functions
    names = Names([program.graph.name, *(function.name for function in functions.values())])
    called, pending = set(), [program.graph]
    for graph in pending:
        for node in nested_nodes(graph):
            if (function := functions.get(node.op_identifier())) is None:
                continue
            original = function.graph.meta.setdefault(_ORIGINAL, function.name)
            if function.identifier() in called:
                function = function.clone()
                function.name = node.op_type = names.fresh(original)
                functions[function.identifier()] = function
            called.add(function.identifier())
            pending.append(function.graph)


def _merge_copies(program: ir.Model) -> None:
    """Of the copies of a function that were annotated alike, one stays."""
    first: dict[Hashable, ir.Function] = {}
    kept: dict[ir.OperatorIdentifier, ir.Function] = {}
    for function in reversed(callers_first(program)):
        nodes = list(nested_nodes(function))
        callees = tuple([kept.get(node.op_identifier()) for node in nodes])
        shardings = tuple(map(sharding_of, (*function.inputs, *nested_values(function))))
        original = function.graph.meta.pop(_ORIGINAL, function.name)
        kept[function.identifier()] = first.setdefault((original, callees, shardings), function)
    # The earliest copy gives its name: that of the original is known to composites too.
    names = {kept[key]: key for key in reversed(program.functions)}
    for node in all_nodes(program):
        if (called := kept.get(node.op_identifier())) is not None:
            node.op_type = names[called][1]
    for key in list(program.functions):
        if names[kept[key]] != key:
            del program.functions[key]
