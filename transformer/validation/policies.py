"""The limits that a team may set on a model or a partition."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Sequence

import onnx_ir as ir

from shardwright.dimensions import DimSizes, ends
from shardwright.errors import ShardwrightError
from shardwright.formats.onnx_reader import read_onnx
from shardwright.graph.nodes import all_graphs, all_values
from shardwright.summary import summarize
from shardwright.validation.partitions import PartitionSubject
from shardwright.validation.programs import weight_bytes
from shardwright.validation.results import Check
from shardwright.validation.subjects import Subject


def check_limits(
    model: ir.Model,
    subject: Subject,
    dims: DimSizes,
    max_opset: int | None,
    allowed_ops: Collection[str] | None,
    max_memory: int | None,
    max_traffic: int | None,
) -> Iterator[Check]:
    """A check for each limit that is set. An unsplit model is one device with no traffic."""

    def graphs() -> Iterator[ir.Model]:
        if isinstance(subject, PartitionSubject):
            return (read_onnx(path) for _, path in subject.segments())
        return iter([model])

    if max_opset is not None:
        if not subject.optimizes:
            raise ShardwrightError(f"{subject.label} is StableHLO, and has no opset to limit.")
        version = max((each.opset_imports.get("", 0) for each in graphs()), default=0)
        yield Check(f"opset at most {max_opset}", version <= max_opset, f"it is {version}")
    if allowed_ops is not None:
        allowed = {allowed_ops} if isinstance(allowed_ops, str) else set(allowed_ops)
        others = Counter(
            name
            for each in graphs()
            for node in each.graph.all_nodes()
            if (name := f"{node.domain}.{node.op_type}".lstrip(".")) not in allowed
            if node.op_type not in allowed
        )
        listed = ", ".join(f"{name} ({count})" for name, count in others.most_common())
        yield Check("only allowed ops", not others, f"it also has {listed}" if others else "")
    if max_memory is None and max_traffic is None:
        return
    held, moved = _loads(model, subject, dims)
    if max_memory is not None:
        detail = f"device {held.index(max(held))} holds {max(held):,} bytes of weights"
        yield Check(f"at most {max_memory:,} bytes a device", max(held) <= max_memory, detail)
    if max_traffic is not None:
        detail = f"{len(moved)} collectives move {sum(moved):,} bytes"
        yield Check(f"at most {max_traffic:,} bytes of traffic", sum(moved) <= max_traffic, detail)


def _loads(model: ir.Model, subject: Subject, dims: DimSizes) -> tuple[list[int], Sequence[int]]:
    """The bytes of weights on each device, and those of each collective."""
    if not isinstance(subject, PartitionSubject):
        return [sum(weight_bytes(all_values(graph)) for graph in all_graphs(model))], ()
    summary = summarize(subject.manifest, {name: ends(size)[1] for name, size in dims.items()})
    return [d.weight_bytes for d in summary.devices], [c.bytes for c in summary.collectives]
