"""The steps of a conversion to float16: clamp, find what does not fit, and retype the rest."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import onnx_ir as ir
from msgspec import Struct

from shardwright.api.models import load
from shardwright.dimensions import DimSizes
from shardwright.errors import ShardwrightError
from shardwright.formats.onnx_reader import require_weights
from shardwright.graph.nodes import model_values
from shardwright.graph.shapes.inference import infer_shapes
from shardwright.rules.float16.choosing import half_operands, named_nodes
from shardwright.rules.float16.constants import Misfit, clamp, misfits
from shardwright.rules.float16.ranges import add_range_output, is_at_risk
from shardwright.rules.float16.retyping import to_float16
from shardwright.rules.inlining import inline
from shardwright.rules.opsets import OLDEST_TARGET, convert_opset

if TYPE_CHECKING:
    from shardwright.validation.recorded import Recordings
    from shardwright.validation.sessions import Values

_HARMLESS = 1e-3
"""The change in an output, as a fraction of its scale, that clamping may cause: one rounding."""


class Clamped(Struct, frozen=True):
    """A constant that was brought into float16's range."""

    value: str | None
    before: float
    after: float


class Kept(Struct, frozen=True):
    """A node that could have been float16, and is not."""

    node: str | None
    op: str
    reason: str


class Float16Record(Struct):
    """What a conversion to float16 did."""

    converted_nodes: int = 0
    clamped: list[Clamped] = []
    kept_float32: list[Kept] = []
    notes: list[str] = []


def halve(
    model: ir.Model,
    keep: Sequence[str],
    *,
    measure: bool,
    inputs: Recordings | None,
    dims: DimSizes | None,
) -> Float16Record:
    """Convert a model with inferred shapes, in place. With `measure`, run it to find overflows."""
    require_weights(model)
    if model.functions:  # the types in a function's body differ from call to call
        inline(model)
        infer_shapes(model)
    record = Float16Record()
    reasons = dict.fromkeys(named_nodes(model, keep), "--keep-float32")
    found = list(misfits(model))
    clamps = [m for m in found if m.clamped and reasons.keys().isdisjoint(m.value.consumers())]
    outside: dict[ir.Value, float] = {}
    if measure:
        clamps, outside = _measure(model, clamps, record, inputs, dims)
    for misfit in clamps:
        clamp(misfit)
        record.clamped.append(Clamped(misfit.value.name, misfit.extreme, misfit.clamped or 0))
    outside.update((m.value, m.extreme) for m in set(found) - set(clamps))
    for value in (v for v in model_values(model) if v in outside):
        how = "reaches" if abs(outside[value]) > 1 else "is at most"
        for node in filter(None, (value.producer(), *value.consumers())):
            reasons.setdefault(node, f"{value.name!r} {how} {outside[value]:.3g}")
    movable = half_operands(model, ())
    record.kept_float32 = [Kept(n.name, n.op_type, reasons[n]) for n in movable if n in reasons]
    record.converted_nodes = len(movable) - len(record.kept_float32)
    defaults = [
        v for v in model.graph.inputs if v.is_initializer() and v.dtype == ir.DataType.FLOAT
    ]
    if defaults:
        record.notes.append(
            f"{len(defaults):,} weights, such as {defaults[0].name!r}, are also inputs, "
            "and so stay float32. Export it without them as inputs to halve them."
        )
    to_float16(model, reasons)
    return record


def _measure(
    model: ir.Model,
    clamps: list[Misfit],
    record: Float16Record,
    inputs: Recordings | None,
    dims: DimSizes | None,
) -> tuple[list[Misfit], dict[ir.Value, float]]:
    """The clamps that do no harm, and the values that leave float16's range once they are made."""
    from shardwright.api.validating import sample_values

    outputs = [value.name or "" for value in model.graph.outputs]
    try:
        cases = sample_values(model, outputs, inputs=inputs, dims=dims)
    except ShardwrightError as error:
        raise ShardwrightError(
            f"{error}\nThe model is run to find what overflows float16. To convert it unchecked, "
            "use --no-validate (find_overflows=False)."
        ) from error
    outside, agrees = _try(model, clamps, cases)
    if clamps and not agrees:
        names = ", ".join(repr(misfit.value.name) for misfit in clamps[:3])
        record.notes.append(
            f"Clamping {names}{', ...' * bool(clamps[3:])} would change the outputs, so nothing is "
            "clamped and what depends on the large values stays float32."
        )
        return [], _try(model, [], cases)[0]
    return clamps, outside


def _try(
    model: ir.Model, clamps: list[Misfit], cases: list[Values]
) -> tuple[dict[ir.Value, float], bool]:
    from shardwright.api.validating import runner
    from shardwright.validation.comparing import Tolerance, compare

    trial = load(model)
    values = map(model_values, (model, trial))
    copies = dict(zip(*values, strict=True))
    for misfit in clamps:
        clamp(Misfit(copies[misfit.value], misfit.extreme, misfit.clamped))
    originals = {copy: value for value, copy in copies.items()}
    if trial.opset_imports.get("", 0) < OLDEST_TARGET:  # measuring needs Where
        convert_opset(trial, OLDEST_TARGET)
    name, measured = add_range_output(trial)
    run, tolerance = runner(trial), Tolerance(rtol=_HARMLESS)
    outside: dict[ir.Value, float] = {}
    agrees = True
    for case in cases:
        results = dict(run({v.name: case[v.name] for v in trial.graph.inputs if v.name in case}))
        for value, size in zip(measured, results.pop(name).tolist(), strict=True):
            if value in originals and is_at_risk(value, size):
                outside[originals[value]] = max(size, outside.get(originals[value], 0))
        agrees &= all(compare(k, got, case[k], tolerance).passed for k, got in results.items())
    return outside, agrees
