"""Models and partitions as tables."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from shardwright.cli.terminal import show, show_table, size

if TYPE_CHECKING:
    from shardwright.formats.plans import Plan
    from shardwright.planning.overview import DirectionSummary, ModelSummary, ValueSummary
    from shardwright.summary import CollectiveSummary, PartitionSummary

_ROWS = 12


def _some(names: Sequence[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if names[1:] else "")


def _pairs(mapping: dict[str, int]) -> str:
    return ", ".join(f"{name}={number}" for name, number in mapping.items())


def _table(headers: Sequence[str], rows: Sequence[Sequence[object]], most: int = _ROWS) -> None:
    if rows:
        show_table(headers, rows[:most])
    if rows[most:]:
        show(f"... and {len(rows) - most} more (--json lists all)")


def show_partition(summary: PartitionSummary) -> None:
    """Weights on each device, collectives and their bytes, what stayed whole and why."""
    count = len(summary.devices)
    show(f"Mesh {_pairs(summary.mesh)}: {count} device{'s' * (count > 1)}")
    devices = [(i, size(d.weight_bytes), d.segments) for i, d in enumerate(summary.devices)]
    _table([">Device", ">Weights", ">Segments"], devices, most=16)
    groups: dict[tuple[str, str], list[CollectiveSummary]] = {}
    for step in summary.collectives:
        kind = step.kind + " (in a loop)" * step.in_loop
        groups.setdefault((kind, "+".join(step.axes)), []).append(step)
    at = f" at {_pairs(summary.dims)}" if summary.dims else ""
    rows = [
        (*key, len(steps), size(sum(s.bytes for s in steps)), _some([s.value for s in steps]))
        for key, steps in groups.items()
    ]
    _table(["Collective", "Over", ">Count", f">Bytes{at}", "Of"], rows)
    if not rows:
        show("\nNo collectives.")
    elif summary.dims and any(step.bytes == 0 for step in summary.collectives):
        show("Some values are empty at these sizes. Give real ones with --dim.")
    whole = [(each.reason, size(each.bytes), _some(each.values)) for each in summary.whole]
    _table(["Stayed whole", ">Bytes", "Values"], whole, most=6)


def _pattern(name: str) -> str:
    return re.sub(r"(?<=[./])\d+(?=[./])", "*", name)


def show_model(summary: ModelSummary) -> None:
    """A model's edge, ops, weights and directions, with the rows of repeated layers folded."""
    opsets = ", ".join(f"{domain} {version}" for domain, version in summary.opsets.items())
    show(f"{summary.nodes:,} nodes, {size(summary.weight_bytes)} of weights")
    show(f"Opset {opsets}; IR version {summary.ir_version}")
    show("Ops: " + ", ".join(f"{op} {count}" for op, count in summary.ops.items()))
    if summary.ops_without_rules:
        show("Ops that take whole operands: " + ", ".join(summary.ops_without_rules))
    if summary.mesh:
        show(f"Mesh {_pairs(summary.mesh)}")
    for title, ports in (("Input", summary.inputs), ("Output", summary.outputs)):
        _table([title, "Type", "Sharding"], [(p.name, p.type, p.sharding or "") for p in ports])
    weights: dict[tuple[str, str, str], list[ValueSummary]] = {}
    for weight in sorted(summary.weights, key=lambda weight: -(weight.bytes or 0)):
        key = _pattern(weight.alias or weight.name), weight.type, weight.sharding or ""
        weights.setdefault(key, []).append(weight)
    rows = [
        (
            name if same[1:] else same[0].alias or same[0].name,
            _some([weight.name for weight in same]) if same[0].alias else "",
            kind,
            len(same),
            size(sum(weight.bytes or 0 for weight in same)),
            spec,
        )
        for (name, kind, spec), same in weights.items()
    ]
    _table(["Weight", "Stored as", "Type", ">Count", ">Bytes", "Sharding"], rows, most=20)
    directions: dict[tuple[object, str, int], list[DirectionSummary]] = {}
    for direction in summary.directions:
        names = [*map(_pattern, direction.values)]
        directions.setdefault((direction.size, _some(names), direction.collectives), []).append(
            direction
        )
    folded = [
        (length, names, len(same), size(sum(d.weight_bytes for d in same)), cost)
        for (length, names, cost), same in directions.items()
    ]
    _table([">Splits along", "Of", ">Times", ">Weights", ">Collectives each"], folded)


def show_forecasts(plan: Plan) -> None:
    """What the planner predicts for its choice, and for the runners-up."""
    rows = [
        (
            _pairs(forecast.mesh) + " (chosen)" * (forecast is plan.forecasts[0]),
            size(forecast.weight_bytes),
            size(forecast.memory_bytes),
            forecast.collectives,
            size(forecast.traffic_bytes),
            f"{forecast.seconds * 1e3:,.1f} ms",
            f"{forecast.calls_per_second:,.1f}",
        )
        for forecast in plan.forecasts
    ]
    if rows:
        at = f" at {_pairs(dict(plan.sizes))}" if plan.sizes else ""
        show(f"Predicted{at}; weights and memory are those of the fullest device")
    _table(
        ["Mesh", ">Weights", ">Memory", ">Collectives", ">Traffic", ">A call", ">Calls a second"],
        rows,
    )
