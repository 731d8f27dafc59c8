"""Running a StableHLO model under XLA on one CPU device: the reference for validation."""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from shardwright.errors import ShardwrightError
from shardwright.formats.stablehlo.bindings import all_operations, brief, context, mlir, stablehlo
from shardwright.formats.stablehlo.writer import entry_name, write_module
from shardwright.graph.values import describe

_SHARDING_ATTRIBUTES = ("sdy.sharding", "mhlo.sharding", "mhlo.num_partitions")
_SHARDING_OPS = ("sdy.sharding_constraint", "sdy.reshard", "sdy.propagation_barrier")


class XlaProgram:
    """A StableHLO model, compiled once for each set of input shapes. Shardings are ignored."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._executables: dict[tuple[tuple[int, ...], ...], Any] = {}

    def run(self, feeds: Mapping[str, Any]) -> dict[str, NDArray[Any]]:
        """The outputs, by name and in order."""
        import jax

        arrays = [_checked(value, feeds) for value in self._model.graph.inputs]
        shapes = tuple(array.shape for array in arrays)
        try:
            if shapes not in self._executables:
                self._executables[shapes] = _compile(self._model, shapes)
            with jax.enable_x64(True):
                buffers = [jax.device_put(array, _client().devices()[0]) for array in arrays]
                results = list(map(np.asarray, self._executables[shapes].execute(buffers)))
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            raise ShardwrightError(f"XLA cannot run the program: {brief(error)}") from None
        names = [str(value.name) for value in self._model.graph.outputs]
        return dict(zip(names, results, strict=True))


def _checked(value: ir.Value, feeds: Mapping[str, Any]) -> NDArray[Any]:
    if value.name not in feeds:
        raise ShardwrightError(f"the input {value.name!r}, {describe(value)}, is not given.")
    array, shape = np.asarray(feeds[str(value.name)]), value.shape or ()
    fits = len(shape) == array.ndim and all(
        size == given for size, given in zip(shape, array.shape, strict=True) if type(size) is int
    )
    if not fits or value.dtype is None or array.dtype != value.dtype.numpy():
        raise ShardwrightError(
            f"the input {value.name!r} is {describe(value)}, but was given as "
            f"{array.dtype.name}{list(array.shape)}."
        )
    return array


@cache
def _client() -> Any:
    """A client of our own, so that the user's JAX backends stay as they are, or unstarted."""
    from jaxlib import xla_client

    return xla_client.make_cpu_client(num_devices=1)


def _compile(model: ir.Model, shapes: Sequence[Sequence[int]]) -> Any:
    from jaxlib import _jax

    with context("XLA cannot run the program"):
        module = write_module(model)
        main = mlir.SymbolTable(module.operation)[entry_name(model)]
        main.attributes["sym_name"] = mlir.StringAttr.get("main")
        _prepare(module)
        is_dynamic = _fix_sizes(main, shapes)
        out = io.BytesIO()
        module.operation.write_bytecode(out)
    code = out.getvalue()
    if is_dynamic or "jax.uses_shape_polymorphism" in module.operation.attributes:
        code = _jax.mlir.refine_polymorphic_shapes(code)
    return _client().compile_and_load(code, _client().devices(), _jax.CompileOptions())


def _prepare(module: Any) -> None:
    """Take out what concerns several devices, and the checks of StableHLO's own test programs."""
    for operation in all_operations(module):
        name, attributes = operation.name, operation.attributes
        target = attributes["call_target_name"].value if name == "stablehlo.custom_call" else ""
        if target.startswith("lapack_"):
            from jaxlib.cpu import _lapack

            _lapack.initialize()
        for key in _SHARDING_ATTRIBUTES:
            if key in attributes:
                del attributes[key]
        if name == "func.func":
            # Besides shardings these hold layouts, and donations that would consume the inputs.
            for key in {"arg_attrs", "res_attrs"}.intersection(attributes):
                del attributes[key]
        elif name == "sdy.manual_computation":
            raise ShardwrightError(
                "the program holds a shard_map (sdy.manual_computation), which cannot run on one "
                "device. Export it with jit and sharding constraints."
            )
        elif name == "sdy.named_computation":
            _splice(operation)
        elif name in _SHARDING_OPS or target == "Sharding":
            operation.result.replace_all_uses_with(operation.operands[0])
            operation.erase()
        elif name == "sdy.constant":
            with mlir.InsertionPoint(operation):
                operation.result.replace_all_uses_with(stablehlo.constant(attributes["value"]))
            operation.erase()
        elif name in ("sdy.mesh", "sdy.sharding_group") or target.startswith("check."):
            operation.erase()


def _splice(operation: Any) -> None:
    """Put an op's one region in its place."""
    block = operation.regions[0].blocks[0]
    for argument, operand in zip(block.arguments, operation.operands, strict=True):
        argument.replace_all_uses_with(operand)
    *inner, terminator = block.operations
    for each in inner:
        each.move_before(operation)
    for result, returned in zip(operation.results, terminator.operands, strict=True):
        result.replace_all_uses_with(returned)
    operation.erase()


def _fix_sizes(main: Any, shapes: Sequence[Sequence[int]]) -> bool:
    """Make `main` take arguments of these shapes. Returns whether any was dynamic."""
    is_dynamic, block = False, main.entry_block
    for argument, shape in zip(block.arguments, shapes, strict=True):
        if not (declared := argument.type).has_static_shape:
            is_dynamic = True
            argument.set_type(mlir.RankedTensorType.get(list(shape), declared.element_type))
            with mlir.InsertionPoint.at_block_begin(block):
                loosened = stablehlo.convert(declared, argument)
            argument.replace_all_uses_except(loosened, loosened.owner.operation)
    signature = mlir.FunctionType.get(list(block.arguments.types), main.type.results)
    main.attributes["function_type"] = mlir.TypeAttr.get(signature)
    return is_dynamic
