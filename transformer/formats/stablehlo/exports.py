"""What `jax.export` wraps around a program: its container, calling convention and named sizes."""

from __future__ import annotations

import re
import struct
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import onnx_ir as ir

from shardwright.errors import ShardwrightError
from shardwright.formats.stablehlo.attributes import option
from shardwright.formats.stablehlo.bindings import brief, mlir, stablehlo
from shardwright.formats.stablehlo.sniffing import BYTECODE
from shardwright.formats.stablehlo.tensors import tensor_type
from shardwright.graph.values import Dim
from shardwright.sharding import sizes as sz

WRAPPED_MAIN = "_wrapped_jax_export_main"
"""The function that `main` calls, once it has checked the symbolic sizes."""

_SPECIFICATION = re.compile(r"shapes specifications: (.*?\))\.( |$)")
_SHAPE = re.compile(r"\.shape = \((.*?)\)(?=,(?:kw)?args|$)")


def is_portable(data: bytes) -> bool:
    """Whether bytecode is a portable artifact, whose ops are versioned."""
    return data.startswith(BYTECODE) and b"StableHLO_v" in data[:32]


def module_of_artifact(data: bytes, where: str) -> Any:
    """The module in a portable artifact."""
    problems = []

    def note(diagnostic: Any) -> bool:
        problems.append(diagnostic.message)
        return True

    with mlir.Context.current.attach_diagnostic_handler(note):
        try:
            return stablehlo.deserialize_portable_artifact(mlir.Context.current, data)
        except ValueError as error:
            raise ShardwrightError(
                f"{where} is cut short, or needs a StableHLO later than "
                f"{stablehlo.get_current_version()}: {brief([*problems, error][0])}. "
                "Export it again, or upgrade jax."
            ) from None


def module_of_object(exported: Any, where: str) -> Any:
    """The module in an `Exported`, with the arguments of the function that was exported."""
    module = module_of_artifact(exported.mlir_module_serialized, where)
    _restore_arguments(module, exported.platforms, exported.in_avals, exported.module_kept_var_idx)
    return module


def module_of_file(data: bytes, where: str) -> Any:
    """`module_of_object` for a serialized `Exported`.

    `jax.export.deserialize` would need the user's pytree classes, which we have no use for.
    """
    from jax import export
    from jax._src.export import serialization, serialization_generated

    try:
        root = serialization_generated.Exported.GetRootAsExported(data)
        artifact = root.MlirModuleSerializedAsNumpy().tobytes()
        platforms = [root.Platforms(i).decode() for i in range(root.PlatformsLength())]
        kept = [root.ModuleKeptVarIdx(i) for i in range(root.ModuleKeptVarIdxLength())]
        stored = [root.UniqueAvals(root.InAvalsIdxs(i)) for i in range(root.InAvalsIdxsLength())]
        stored = stored or [root.InAvals(i) for i in range(root.InAvalsLength())]
        scope = export.SymbolicScope(())
        avals = [serialization._deserialize_aval(a, scope=scope, sharding=None) for a in stored]
    except (struct.error, AttributeError, KeyError, TypeError, ValueError, AssertionError):
        raise ShardwrightError(
            f"{where} is not a jax.export file, or is cut short. Export the function again."
        ) from None
    module = module_of_artifact(artifact, where)
    _restore_arguments(module, platforms, avals, kept)
    return module


def _restore_arguments(
    module: Any, platforms: Sequence[str], avals: Sequence[Any], kept: Sequence[int]
) -> None:
    """Choose the platform, and put back the arguments that JAX dropped as unused."""
    from jax._src.core import physical_aval

    main = mlir.SymbolTable(module.operation)["main"]
    block = main.entry_block
    if len(platforms) == 1 and len(kept) == len(avals):
        return
    old = list(block.arguments)
    attributes = list(main.attributes.get("arg_attrs") or [mlir.DictAttr.get({})] * len(old))
    if len(platforms) > 1:
        index = platforms.index("cpu") if "cpu" in platforms else 0
        dtype = f"i{old[0].type.element_type.width // 8}"
        with mlir.InsertionPoint.at_block_begin(block):
            chosen = stablehlo.constant(mlir.DenseElementsAttr.get(np.array(index, dtype)))
        old[0].replace_all_uses_with(chosen)
    tokens = range(len(platforms) > 1, len(old) - len(kept))
    places = dict(zip(kept, range(len(old) - len(kept), len(old)), strict=True))
    wanted = [(t, None) for t in tokens], [(places.get(i), aval) for i, aval in enumerate(avals)]
    new_attributes = []
    aval: Any
    for place, aval in chain(*wanted):
        if place is None:
            aval = physical_aval(aval)
            kind = tensor_type(ir.DataType.from_numpy(aval.dtype), aval.shape)
            block.add_argument(mlir.Type.parse(kind), mlir.Location.unknown())
            new_attributes.append(mlir.DictAttr.get({}))
        else:
            source = old[place]
            source.replace_all_uses_with(block.add_argument(source.type, source.location))
            new_attributes.append(attributes[place])
    for _ in old:
        block.erase_argument(0)
    signature = mlir.FunctionType.get(list(block.arguments.types), main.type.results)
    main.attributes["function_type"] = mlir.TypeAttr.get(signature)
    main.attributes["arg_attrs"] = mlir.ArrayAttr.get(new_attributes)


def name_dimensions(model: ir.Model) -> None:
    """Give the inputs' dynamic sizes the names that they had in JAX.

    In every form of a program, those survive in the messages of its shape assertions.
    """
    dynamic = [v for v in model.graph.inputs if v.shape is not None and v.shape.is_dynamic()]
    messages = (option(n, "error_message", "") for n in model.graph if n.op_type == "custom_call")
    found = next(filter(None, (_SPECIFICATION.search(str(text)) for text in messages)), None)
    shapes = [_split(text) for text in _SHAPE.findall(found[1])] if found else []
    if [len(shape) for shape in shapes] != [len(value.shape or ()) for value in dynamic]:
        return
    for value, labels in zip(dynamic, shapes, strict=True):
        pairs = zip(value.shape or (), labels, strict=True)
        value.shape = ir.Shape([d if isinstance(d, int) else _dim(label) for d, label in pairs])


def _split(sizes: str) -> list[str]:
    """The entries of `b, max(b, 2),`."""
    return [size.strip() for size in re.split(r",(?![^(]*\))", sizes) if size.strip()]


def _dim(label: str) -> Dim:
    try:
        return Dim(sz.parse_size(label), label)
    except ShardwrightError:
        return Dim(sz.symbol(label), label)
