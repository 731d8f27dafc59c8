"""Reading StableHLO text, bytecode, portable artifacts and `jax.export` programs into the IR."""

from __future__ import annotations

import re
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from shardwright.errors import ShardwrightError
from shardwright.formats.stablehlo import dialects, exports, sniffing, tensors
from shardwright.formats.stablehlo.attributes import decode
from shardwright.formats.stablehlo.bindings import context, mlir, stablehlo
from shardwright.formats.stablehlo.dialects import CALLS, STABLEHLO
from shardwright.graph.names import Names
from shardwright.graph.nodes import stamp_versions
from shardwright.graph.shapes.inference import DECLARED_DOMAINS

_SIGNATURE = ("sym_name", "function_type", "arg_attrs", "res_attrs")
_TRACING = re.compile(r"(p?jit|xla_call)\([^/]*\)(/|$)")


def read_file(path: Path) -> ir.Model:
    """The program in a file of any of StableHLO's forms."""
    data = path.read_bytes()
    if not data.strip():
        raise ShardwrightError(f"{path} is empty. Export the program again.")
    with context(f"{path} is not valid StableHLO"):
        if sniffing.is_export_file(path):
            module = exports.module_of_file(data, str(path))
        elif exports.is_portable(data):
            module = exports.module_of_artifact(data, str(path))
        else:
            module = mlir.Module.parse(data.removeprefix(b"\xef\xbb\xbf"))
        return read_module(module, str(path))


def read_exported(exported: Any) -> ir.Model:
    """The program in a `jax.export.Exported`."""
    where = f"the exported function {exported.fun_name!r}"
    with context(f"{where} is not valid StableHLO"):
        return read_module(exports.module_of_object(exported, where), where)


def read_module(module: Any, where: str) -> ir.Model:
    """The IR of an MLIR module, whose context is the current one."""
    return _Reader(module, where).model()


def _texts(attributes: Any) -> dict[str, str]:
    if isinstance(attributes, mlir.DictAttr):
        return {entry.name: str(entry.attr) for entry in attributes}
    return {name: str(attributes[name]) for name in attributes}


def _each(function: Any, name: str, count: int) -> list[dict[str, str]]:
    """The attributes of each of a function's arguments or results."""
    if name not in function.attributes:
        return [{} for _ in range(count)]
    return [_texts(attributes) for attributes in function.attributes[name]]


def _location_name(location: Any) -> str | None:
    """What JAX calls an argument or an op: `params['w']`, `encoder/dense/dot_general`."""
    while isinstance(location, mlir.NameLoc):
        if not location.name_str.endswith(":"):
            return _TRACING.sub("", location.name_str) or None
        location = location.child_loc
    return None


def _argument_name(function: Any, index: int) -> str | None:
    """The name of an argument, which a wrapper leaves to the function that it calls."""
    argument = function.arguments[index]
    given = function.arg_attrs[index] if "arg_attrs" in function.attributes else {}
    if "jax.arg_info" in given:
        return str(given["jax.arg_info"].value)
    if name := _location_name(argument.location):
        return name
    for use in argument.uses:
        if use.owner.operation.name == "func.call":
            callee = use.owner.attributes["callee"].value
            if callee == exports.WRAPPED_MAIN != function.name.value:
                symbols = mlir.SymbolTable(function.operation.parent)
                return _argument_name(symbols[callee], use.operand_number)
    return None


def _result_names(function: Any) -> list[str]:
    each = _each(function, "res_attrs", len(function.type.results))
    labels = [str(decode(given.get(dialects.RESULT_NAME, '""'))) for given in each]
    return [dialects.result_name(label, i, len(labels)) for i, label in enumerate(labels)]


def _flatten_results(function: Any) -> None:
    """Return the elements of a tuple in its place: neither ONNX nor XLA's runtime has tuples."""
    if not any(isinstance(kind, mlir.TupleType) for kind in function.type.results):
        return

    def leaves(value: Any) -> list[Any]:
        if not isinstance(value.type, mlir.TupleType):
            return [value]
        parts = (stablehlo.get_tuple_element(value, i) for i in range(value.type.num_types))
        return [leaf for part in parts for leaf in leaves(part)]

    terminator = function.entry_block.operations[-1]
    with mlir.InsertionPoint(terminator):
        results = [leaf for value in terminator.operands for leaf in leaves(value)]
        mlir.Operation.create("func.return", operands=results)
    terminator.erase()
    signature = mlir.FunctionType.get(function.type.inputs, [value.type for value in results])
    function.attributes["function_type"] = mlir.TypeAttr.get(signature)
    if "res_attrs" in function.attributes:
        del function.attributes["res_attrs"]


class _Reader:
    def __init__(self, module: Any, where: str) -> None:
        self.module, self.where = module, where
        self.names = Names()
        self.values: dict[Any, ir.Value] = {}
        self.opsets = {"": dialects.OPSET, STABLEHLO: 1, CALLS: 1}

    def model(self) -> ir.Model:
        functions, declarations = [], []
        for item in self.module.body.operations:
            if item.operation.name == "func.func" and not item.is_external:
                functions.append(item)
            else:
                declarations.append(item.get_asm(use_local_scope=True))
        entry = self._entry(functions)
        main = self._main(entry)
        others = [self._function(function) for function in functions if function != entry]
        main.meta[dialects.MODULE_ATTRIBUTES] = _texts(self.module.operation.attributes)
        main.meta[dialects.DECLARATIONS] = tuple(declarations)
        for graph in (main, *others):
            graph.opset_imports.update(self.opsets)
        model = ir.Model(
            main,
            ir_version=dialects.IR_VERSION,
            producer_name="shardwright",
            functions=[ir.Function(CALLS, str(g.name), graph=g, attributes=()) for g in others],
        )
        DECLARED_DOMAINS.update(self.opsets.keys() - {""})
        stamp_versions(model)
        exports.name_dimensions(model)
        return model

    def _entry(self, functions: list[Any]) -> Any:
        named = [f for f in functions if f.name.value == "main"]
        public = [f for f in functions if "private" not in str(f.attributes.get("sym_visibility"))]
        if len(candidates := named or public) != 1:
            raise ShardwrightError(
                f"{self.where} has no function @main, and {len(public)} public functions. "
                "Name the one to use @main."
            )
        if not candidates[0].type.results:
            raise ShardwrightError(f"{self.where} has no results. Return what it should compute.")
        return candidates[0]

    def _main(self, function: Any) -> ir.Graph:
        _flatten_results(function)
        # The interface takes its names before any op can.
        count = len(function.arguments)
        inputs = [self.names.fresh(_argument_name(function, i) or f"arg{i}") for i in range(count)]
        outputs = [self.names.fresh(name) for name in _result_names(function)]
        graph = self._function(function)
        for value, name in zip([*graph.inputs, *graph.outputs], inputs + outputs, strict=True):
            value.name = name
        return graph

    def _function(self, function: Any) -> ir.Graph:
        graph = self._region(function.body, function.name.value)
        own = _texts(function.attributes)
        graph.meta[dialects.ATTRIBUTES] = {k: v for k, v in own.items() if k not in _SIGNATURE}
        graph.meta[dialects.RESULT_ATTRIBUTES] = _each(function, "res_attrs", len(graph.outputs))
        given = _each(function, "arg_attrs", len(graph.inputs))
        for value, attributes in zip(graph.inputs, given, strict=True):
            value.meta[dialects.ATTRIBUTES] = attributes
        return graph

    def _region(self, region: Any, name: str) -> ir.Graph:
        if len(region.blocks) != 1:
            raise ShardwrightError(
                f"{self.where}: {name} has {len(region.blocks)} blocks, and StableHLO allows one."
            )
        block = region.blocks[0]
        inputs = [self._define(argument, "argument") for argument in block.arguments]
        *operations, terminator = block.operations
        is_nested = terminator.operation.name != "func.return"
        nodes = [self._node(operation.operation, is_nested) for operation in operations]
        unreturned = {value for node in nodes for value in node.outputs}
        outputs = []
        for operand in terminator.operands:
            value = self.values[operand]
            if value not in unreturned:
                alias = ir.Value(name=self.names.fresh("returned"))
                tensors.set_type(alias, operand.type)
                nodes.append(ir.Node("", "Identity", [value], outputs=[alias], name=alias.name))
                value = alias
            unreturned.discard(value)
            outputs.append(value)
        return ir.Graph(inputs, outputs, nodes=nodes, name=name)

    def _define(self, result: Any, hint: str) -> ir.Value:
        value = self.values[result] = ir.Value(name=self.names.fresh(hint))
        tensors.set_type(value, result.type)
        return value

    def _node(self, operation: Any, is_nested: bool) -> ir.Node:
        domain, op_type = operation.name.split(".", 1)
        keys = list(operation.attributes)
        if operation.name == "func.call":
            op_type = operation.attributes["callee"].value
            keys.remove("callee")
        self.opsets[domain] = 1
        attributes = [self._attribute(operation, key) for key in keys]
        if regions := [self._region(region, operation.name) for region in operation.regions]:
            attributes.append(ir.AttrGraphs(dialects.REGIONS, regions))
        hint = _location_name(operation.location) or op_type
        if is_nested and operation.location == operation.parent.location:
            hint = f"{hint}/{op_type}"  # The name is that of the op around it, as in a `reduce`.
        inputs = [self.values[operand] for operand in operation.operands]
        outputs = [self._define(result, hint) for result in operation.results]
        scope, slash, own = hint.rpartition("/")
        name = self.names.fresh(f"{scope}{slash}node_{own}")
        return ir.Node(domain, op_type, inputs, attributes, outputs=outputs, name=name)

    def _attribute(self, operation: Any, name: str) -> ir.Attr:
        try:
            found = operation.attributes[name]
        except TypeError:  # The bindings have no class for dense elements that are complex.
            kind = operation.results[0].type
            tensor = tensors.read_elements(None, kind, lambda: str(operation))
            return dialects.attribute(name, tensor)
        if isinstance(found, mlir.DenseI64ArrayAttr):
            return dialects.attribute(name, list(found))
        if isinstance(found, mlir.IntegerAttr) and str(found.type) == "i64":
            return dialects.attribute(name, found.value)
        if isinstance(found, mlir.DenseElementsAttr):
            tensor = tensors.read_elements(found, found.type, lambda: str(found))
            if tensor is not None:
                return dialects.attribute(name, tensor)
        text = str(found)
        if resource := re.match(r"dense_resource<(.*)> : ", text):
            return dialects.attribute(name, self._resource(resource[1], found.type))
        return dialects.attribute(name, text)

    @cached_property
    def _resources(self) -> dict[str, bytes]:
        return tensors.read_resources(self.module)

    def _resource(self, key: str, kind: Any) -> ir.Tensor[Any]:
        dtype, data = tensors.DTYPES.get(str(kind.element_type)), self._resources.get(key)
        size = int(np.prod(kind.shape))
        if dtype is None or data is None or len(data) != size * dtype.numpy().itemsize:
            raise ShardwrightError(
                f"{self.where} lacks the data of the constant {key} of type {kind}. "
                "Print the program again without eliding its constants."
            )
        return ir.Tensor(np.frombuffer(data, dtype.numpy()).reshape(kind.shape), dtype)
