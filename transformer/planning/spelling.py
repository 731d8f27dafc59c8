"""Writing the planner's decisions as a person would: short, with globs and comments."""

from __future__ import annotations

import re
from collections.abc import Mapping

import onnx_ir as ir

from shardwright.graph.names import matching, nodes_by_name, values_by_name, weight_aliases
from shardwright.graph.values import dims
from shardwright.planning.tensor import Option
from shardwright.sharding.mesh import Axis
from shardwright.sharding.sizes import Size
from shardwright.sharding.spec import format_spec
from shardwright.sharding.tensor import Sharding


def weight_entries(
    model: ir.Model, shardings: Mapping[ir.Value, tuple[Sharding, Option]]
) -> tuple[dict[str, str], dict[str, str]]:
    """A spec for each name or glob, and a comment above the first of each direction."""
    named, aliases = values_by_name(model), weight_aliases(model.graph)
    specs = {weight: format_spec(sharding) for weight, (sharding, _) in shardings.items()}
    entries: dict[str, str] = {}
    comments: dict[str, str] = {}
    covered: dict[str, bool] = {}
    explained: set[Option] = set()
    for weight, (_, option) in shardings.items():
        name = aliases.get(weight) or weight.name or ""
        glob = re.sub(r"(?<=[./_])\d+(?=[./_])", "*", name, count=1)
        if glob not in covered:
            alike = [specs.get(value) == specs[weight] for value in matching(glob, named)]
            covered[glob] = len(alike) > 1 and all(alike)
        if not covered[glob] and any(specs.get(other) != specs[weight] for other in named[name]):
            continue  # Two subgraphs have a weight of this name, and propagation must decide.
        key = glob if covered[glob] else name
        entries[key] = specs[weight]
        if option not in explained:
            explained.add(option)
            comments[key] = _explanation(option)
    return entries, comments


def _explanation(option: Option) -> str:
    sizes = " × ".join(str(direction.size) for direction in option.bundles[0])
    places = f" in {len(option.bundles)} places" if option.bundles[1:] else ""
    cost = f"{option.collectives} collective{'s' * (option.collectives != 1)}"
    return (
        f"A factor of {sizes}{places}: {option.saved / 1e6:,.1f} MB less on a device, for {cost}."
    )


def input_entries(model: ir.Model, splits: Mapping[Axis, tuple[int, Size]]) -> dict[str, str]:
    """Specs that split, over each axis, the dimension of that index and size in every input."""
    entries = {}
    for value in model.graph.inputs:
        shape = dims(value) or ()
        spec = ["?"] * len(shape)
        for axis, (index, size) in splits.items():
            # A symbol is the same dimension wherever it stands; a number only in the same place.
            places = [i for i, own in enumerate(shape) if own == size and spec[i] == "?"]
            for place in places[:1] if not isinstance(size, int) else set(places) & {index}:
                spec[place] = axis.name
        if set(spec) - {"?"}:
            entries[value.name or ""] = ", ".join(spec)
    return entries


def stage_entries(model: ir.Model, stages: Mapping[ir.Node, int]) -> dict[str, int]:
    """A stage for each node, under a name that only it has."""
    named = nodes_by_name(model)
    entries = {}
    for node, stage in sorted(stages.items(), key=lambda entry: entry[1]):
        names = [name for name in (node.name, *(value.name for value in node.outputs)) if name]
        entries[min(names, key=lambda name: len(named[name]))] = stage
    return entries
