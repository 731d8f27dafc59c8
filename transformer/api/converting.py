"""Converting a model, and cutting a part out of one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import onnx_ir as ir
from msgspec import Struct

from shardwright.api.halving import Float16Record, halve
from shardwright.api.models import STABLEHLO_DIMS, ModelLike, as_onnx, load
from shardwright.api.pacing import rare_collections
from shardwright.dimensions import DimSizes, ends
from shardwright.errors import ShardwrightError
from shardwright.formats.onnx_reader import EXTERNAL
from shardwright.graph.extraction import named_region
from shardwright.graph.nodes import all_values
from shardwright.graph.values import written_shape
from shardwright.rules.ir_versions import convert_ir_version
from shardwright.rules.opsets import convert_opset
from shardwright.rules.sizes import change_dims, restore_output_sizes

if TYPE_CHECKING:
    from shardwright.validation.recorded import Recordings


class Conversion(Struct):
    """A converted model, and what there is to tell about it."""

    model: ir.Model
    float16: Float16Record | None = None


def convert(
    model: ModelLike,
    *,
    opset: int | None = None,
    ir_version: int | None = None,
    fix_dim: Mapping[str, int] | None = None,
    rename_dim: Mapping[str, str] | None = None,
    float16: bool = False,
    keep_float32: str | Sequence[str] = (),
    find_overflows: bool = True,
    inputs: Recordings | None = None,
    dims: DimSizes | None = None,
    external_data: bool | None = None,
) -> ir.Model:
    """A model at another opset or IR version, with other sizes, or in float16.

    `sw.save` then chooses the format by suffix, and writes StableHLO at the sizes `dims`. With
    `float16` and `find_overflows` the model is run, on `inputs` or on generated ones of the sizes
    `dims`, and the nodes whose values leave float16's range stay float32.
    """
    result = convert_with_record(
        model,
        opset=opset,
        ir_version=ir_version,
        fix_dim=fix_dim,
        rename_dim=rename_dim,
        float16=float16,
        keep_float32=keep_float32,
        find_overflows=find_overflows,
        inputs=inputs,
        dims=dims,
    ).model
    if external_data is not None:
        result.graph.meta[EXTERNAL] = external_data
    return result


@rare_collections()
def convert_with_record(
    source: ModelLike,
    *,
    opset: int | None = None,
    ir_version: int | None = None,
    fix_dim: Mapping[str, int] | None = None,
    rename_dim: Mapping[str, str] | None = None,
    float16: bool = False,
    keep_float32: str | Sequence[str] = (),
    find_overflows: bool = True,
    inputs: Recordings | None = None,
    dims: DimSizes | None = None,
) -> Conversion:
    """`convert`, with the record of what it clamped and kept."""
    fixed, renamed, keep = fix_dim or {}, rename_dim or {}, _listed(keep_float32)
    if keep and not float16:
        raise ShardwrightError("--keep-float32 does nothing without --float16. Add that.")
    loaded = load(source)
    free = {renamed.get(k, k): size for k, size in (dims or {}).items() if k not in fixed}
    if free:
        loaded.graph.meta[STABLEHLO_DIMS] = free
    if opset is None and ir_version is None and not (fixed or renamed or float16):
        return Conversion(loaded)
    declared = [written_shape(value) for value in loaded.graph.outputs]
    model = as_onnx(loaded)
    result = Conversion(model)
    if fixed or renamed:
        change_dims(model, fixed, renamed)
    _convert_versions(model, opset, ir_version)
    if float16:
        result.float16 = halve(model, keep, measure=find_overflows, inputs=inputs, dims=free)
    restore_output_sizes(model, declared, fixed)
    return result


def _convert_versions(model: ir.Model, opset: int | None, ir_version: int | None) -> None:
    """Try both, so that one error has every reason."""
    problems = []
    for step, target in (convert_opset, opset), (convert_ir_version, ir_version):
        try:
            if target is not None:
                step(model, target)
        except ShardwrightError as problem:
            problems.append(str(problem))
    if problems:
        raise ShardwrightError("\n".join(problems))


def sizes_to_compare_at(dims: DimSizes, fixed: Mapping[str, int]) -> DimSizes:
    """The sizes at which a model and its conversion with `fixed` sizes both run."""
    for name in dims.keys() & fixed.keys():
        if set(ends(dims[name])) != {fixed[name]}:
            raise ShardwrightError(f"--dim and --fix-dim disagree about {name!r}. Leave out --dim.")
    return {**dims, **fixed}


class Extraction(Struct):
    """A part of a model, and the names of the inputs that it needed besides those asked for."""

    model: ir.Model
    added_inputs: list[str]


def extract(
    model: ModelLike,
    inputs: str | Sequence[str] = (),
    outputs: str | Sequence[str] = (),
    *,
    module: str | Sequence[str] = (),
) -> ir.Model:
    """The part of a model from `inputs` to `outputs`: names of values, globs or module paths.

    Any other value that the part needs becomes an input too. Without `inputs` it starts at the
    model's inputs, and without `outputs` it ends at the model's outputs. `module` stands for both.
    """
    return extract_with_record(model, inputs, outputs, module=module).model


@rare_collections()
def extract_with_record(
    source: ModelLike,
    inputs: str | Sequence[str] = (),
    outputs: str | Sequence[str] = (),
    *,
    module: str | Sequence[str] = (),
) -> Extraction:
    """`extract`, with the inputs that it added."""
    loaded = load(source)
    # A file's inputs and outputs need a rank. Where none can be inferred, the source may state one.
    declared = {value.name: value.shape for value in all_values(loaded.graph)}
    model = as_onnx(loaded)
    region, added = named_region(model, _listed(inputs), _listed(outputs), _listed(module))
    for value in (*region.inputs, *region.outputs):
        if value.shape is None:
            value.shape = declared.get(value.name)
    return Extraction(region.to_model(model), [value.name or "" for value in added])


def _listed(names: str | Sequence[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())
