"""Writing a StableHLO model as text or bytecode."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import onnx_ir as ir

from shardwright.errors import ShardwrightError
from shardwright.formats.stablehlo import dialects, tensors
from shardwright.formats.stablehlo.bindings import context, mlir
from shardwright.formats.stablehlo.dialects import SDY
from shardwright.graph.nodes import bodies
from shardwright.graph.values import stored


def write_file(model: ir.Model, path: Path) -> None:
    """Write a model: as bytecode if the path ends in `.mlirbc`, and otherwise as text."""
    with context(f"{path.name} would not be valid StableHLO"):
        operation = write_module(model).operation
        with path.open("wb") as out:
            if path.suffix.lower() == ".mlirbc":
                operation.write_bytecode(out)
            else:
                operation.print(file=out, binary=True, enable_debug_info=True)


def write_module(model: ir.Model) -> Any:
    """A model as a verified MLIR module, in the current context. Names become locations."""
    meta = model.graph.meta
    module = mlir.Module.parse("module {" + "\n".join(meta.get(dialects.DECLARATIONS, ())) + "}")
    writer = _Writer(model)
    for name, attribute in writer.parsed(meta.get(dialects.MODULE_ATTRIBUTES, {})).items():
        module.operation.attributes[name] = attribute
    with mlir.InsertionPoint(module.body):
        writer.function(entry_name(model), model.graph, is_main=True)
        for key, function in model.functions.items():
            writer.function(writer.symbols[key], function.graph, is_main=False)
    module.operation.verify()
    return module


def entry_name(model: ir.Model) -> str:
    """The name of the function that the main graph becomes."""
    return str(model.graph.name) if dialects.ATTRIBUTES in model.graph.meta else "main"


def _location(name: str | None) -> Any:
    return mlir.Location.name(name) if name else mlir.Location.unknown()


class _Writer:
    def __init__(self, model: ir.Model) -> None:
        self.symbols = {key: ".".join(filter(None, key[1:])) for key in model.functions}
        self.values: dict[ir.Value, Any] = {}
        self._parse_type = cache(mlir.Type.parse)
        self._parse_attribute = cache(mlir.Attribute.parse)

    def parsed(self, texts: Mapping[str, str]) -> dict[str, Any]:
        return {name: self._parse_attribute(text) for name, text in texts.items()}

    def _types(self, values: Any) -> list[Any]:
        return [self._parse_type(tensors.type_text(value)) for value in values]

    def function(self, name: str, graph: ir.Graph, *, is_main: bool) -> None:
        signature = mlir.FunctionType.get(self._types(graph.inputs), self._types(graph.outputs))
        default = {} if is_main else {"sym_visibility": '"private"'}
        attributes = self.parsed(graph.meta.get(dialects.ATTRIBUTES, default))
        attributes["sym_name"] = mlir.StringAttr.get(name)
        attributes["function_type"] = mlir.TypeAttr.get(signature)
        arguments = [self.parsed(v.meta.get(dialects.ATTRIBUTES, {})) for v in graph.inputs]
        results = self._result_attributes(graph, is_main)
        for key, each in (("arg_attrs", arguments), ("res_attrs", results)):
            if any(each):
                attributes[key] = mlir.ArrayAttr.get([mlir.DictAttr.get(one) for one in each])
        operation = mlir.Operation.create("func.func", attributes=attributes, regions=1)
        self._region(operation.regions[0], graph, "func.return")

    def _result_attributes(self, graph: ir.Graph, is_main: bool) -> list[dict[str, Any]]:
        count = len(graph.outputs)
        given = graph.meta.get(dialects.RESULT_ATTRIBUTES, ())
        results = [self.parsed(given[i] if len(given) == count else {}) for i in range(count)]
        for index, value in enumerate(graph.outputs if is_main else ()):
            label = results[index].get(dialects.RESULT_NAME)
            if value.name != dialects.result_name(label.value if label else "", index, count):
                results[index][dialects.RESULT_NAME] = mlir.StringAttr.get(value.name)
        return results

    def _region(self, region: Any, graph: ir.Graph, terminator: str) -> None:
        locations = [_location(value.name) for value in graph.inputs]
        block = mlir.Block.create_at_start(region, self._types(graph.inputs), locations)
        self.values.update(zip(graph.inputs, block.arguments, strict=True))
        with mlir.InsertionPoint(block):
            for value in graph.initializers.values():
                if not value.is_graph_input():
                    self._constant(value)
            for node in graph:
                self._node(node)
            mlir.Operation.create(terminator, operands=[self.values[v] for v in graph.outputs])

    def _constant(self, value: ir.Value) -> None:
        tensor = stored(value)
        assert tensor is not None
        elements = tensors.write_elements(tensor)
        self.values[value] = mlir.Operation.create(
            "stablehlo.constant",
            results=[mlir.Type.parse(tensors.tensor_type(tensor.dtype, tensor.shape))],
            attributes={"value": elements},
            loc=_location(value.name),
        ).result

    def _node(self, node: ir.Node) -> None:
        operands = [self.values[value] for value in node.inputs if value is not None]
        if not node.domain:
            self._standard(node, operands)
            return
        name, regions = dialects.full_name(node), bodies(node)
        given = (a for a in node.attributes.values() if a.name != dialects.REGIONS)
        attributes = {attribute.name: self._attribute(attribute) for attribute in given}
        if node.domain == dialects.CALLS or node.op_identifier() in self.symbols:
            callee = self.symbols.get(node.op_identifier(), node.op_type)
            name, attributes["callee"] = "func.call", mlir.FlatSymbolRefAttr.get(callee)
        operation = mlir.Operation.create(
            name,
            results=self._types(node.outputs),
            operands=operands,
            attributes=attributes,
            regions=len(regions),
            loc=_location(node.outputs[0].name if node.outputs else None),
        )
        self.values.update(zip(node.outputs, operation.results, strict=True))
        terminator = f"{node.domain if node.domain in (SDY, 'mhlo') else 'stablehlo'}.return"
        for region, graph in zip(operation.regions, regions, strict=True):
            self._region(region, graph, terminator)

    def _standard(self, node: ir.Node, operands: list[Any]) -> None:
        """The two ONNX ops that generic rewrites leave in a StableHLO program."""
        if node.op_type == "Identity":
            self.values[node.outputs[0]] = operands[0]
        elif stored(node.outputs[0]) is not None:
            self._constant(node.outputs[0])
        else:
            raise ShardwrightError(
                f"the node {node.name!r} is the ONNX op {node.op_type}, which cannot stand in a "
                "StableHLO program. Write the model as .onnx."
            )

    def _attribute(self, attribute: ir.Attr) -> Any:
        match attribute.type:
            case ir.AttributeType.INT:
                return mlir.IntegerAttr.get(self._parse_type("i64"), attribute.value)
            case ir.AttributeType.INTS:
                return mlir.DenseI64ArrayAttr.get(list(attribute.value))
            case ir.AttributeType.TENSOR:
                return tensors.write_elements(attribute.value)
        return self._parse_attribute(attribute.value)
