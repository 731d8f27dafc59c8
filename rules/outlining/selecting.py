"""The nodes that a user means by a scope, or by the values at a region's ends."""

from __future__ import annotations

import re
from collections.abc import Collection, Hashable, Sequence

import onnx_ir as ir

from shardwright.errors import ShardwrightError, nearest
from shardwright.graph.names import matching, module_path, values_by_name
from shardwright.graph.regions import Regions
from shardwright.graph.repeats import Layer
from shardwright.graph.structure import wiring_key
from shardwright.graph.values import stored


def in_scopes(graph: ir.Graph, patterns: Sequence[str]) -> list[list[Layer]]:
    """The outermost modules that match, grouped by structure."""
    enclosing = {node: _scopes_of(node) for node in graph}
    named = {scope: [scope] for scopes in enclosing.values() for scope in scopes}
    chosen: set[str] = set()
    for pattern in patterns:
        dotted = pattern.strip("/").replace("/", ".")
        if not (matches := matching(pattern, named) or matching(dotted, named)):
            raise ShardwrightError(f"{pattern!r} matches no scope. {nearest(dotted, named)}")
        chosen.update(matches)
    members: dict[str, list[ir.Node]] = {}
    for node, scopes in enclosing.items():
        if outermost := next((scope for scope in scopes if scope in chosen), None):
            members.setdefault(outermost, []).append(node)
    regions = Regions(graph)
    groups: dict[Hashable, list[Layer]] = {}
    for scope, nodes in members.items():
        layer = _checked(regions, nodes, f"the scope {scope!r}")
        groups.setdefault(wiring_key(layer), []).append(layer)
    return list(groups.values())


def _scopes_of(node: ir.Node) -> list[str]:
    """The modules around a node, outermost first. Without a record of them, its name tells."""
    path = module_path(node)
    parts = path.split(".") if path else re.split(r"[./]", node.name or "")[:-1]
    return [".".join(parts[: index + 1]) for index in range(len(parts))]


def between(model: ir.Model, sources: Sequence[str], targets: Sequence[str]) -> Layer:
    """The nodes between values. The ends are by default the model's inputs and outputs."""
    graph, regions = model.graph, Regions(model.graph)
    named = {
        name: own
        for name, values in values_by_name(model).items()
        if (own := [value for value in values if value.graph is graph])
    }

    def resolved(patterns: Sequence[str]) -> list[ir.Value]:
        for pattern in patterns:
            if not matching(pattern, named):
                raise ShardwrightError(f"{pattern!r} matches no value. {nearest(pattern, named)}")
        return list(dict.fromkeys(v for pattern in patterns for v in matching(pattern, named)))

    first, last = resolved(sources) or list(graph.inputs), resolved(targets) or list(graph.outputs)
    if sources and regions.reached_from(first).isdisjoint(last):
        raise ShardwrightError(
            f"no path leads from {first[0].name!r} to {last[0].name!r}. Are the two exchanged?"
        )
    about = f"the region that ends at {last[0].name!r}"
    return _checked(regions, regions.between(first, last).nodes, about)


def _checked(regions: Regions, nodes: Collection[ir.Node], about: str) -> Layer:
    layer = tuple(node for node in nodes if stored(node.outputs[0]) is None)
    if not layer or not regions.of(layer).outputs:
        raise ShardwrightError(f"{about} computes nothing that is used. Choose a larger one.")
    if not regions.is_convex(layer):
        outsider = min(node.name or node.op_type for node in regions.hull(layer) - set(layer))
        raise ShardwrightError(
            f"{about} is not convex, so it cannot be one call: a path leaves it and comes back "
            f"through the node {outsider!r}. Choose one that holds that node too."
        )
    return layer
