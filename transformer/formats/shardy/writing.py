"""Putting the annotations in `meta` where the StableHLO writer finds them, in Shardy's words."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from shardwright.errors import ShardwrightError
from shardwright.formats.shardy import notation
from shardwright.formats.shardy.notation import ATTRIBUTE, Grid
from shardwright.formats.shardy.reading import (
    STATED,
    functions,
    is_constraint,
    places,
    strip_attributes,
)
from shardwright.formats.shardy.translating import MAIN_GRID, Translator
from shardwright.formats.stablehlo import dialects
from shardwright.graph import editing
from shardwright.graph.names import Names
from shardwright.graph.nodes import all_graphs, all_nodes, producer
from shardwright.graph.values import dims, mesh_of, sharding_of, stage_of, stored
from shardwright.sharding.hints import HINTS, IMPLIED, Hints
from shardwright.sharding.mesh import Mesh
from shardwright.sharding.spec import format_spec
from shardwright.sharding.tensor import Sharding

_PARTITIONS = "mhlo.num_partitions"


def write_shardings(model: ir.Model) -> None:
    """Prepare a StableHLO model for writing, in place. What has not changed keeps its spelling."""
    mesh, source = mesh_of(model), model.graph.meta.get(MAIN_GRID)
    if mesh is None and source is None:
        return
    nodes = all_nodes(model)
    if any(stage_of(node) is not None for node in nodes):
        raise ShardwrightError(
            "the model has pipeline stages, which Shardy cannot express. Write it as .onnx."
        )
    was_lowered = dialects.DECLARATIONS not in model.graph.meta
    is_same = source is not None and not was_lowered and Translator(source).mesh == mesh
    if not is_same:
        strip_attributes(model)
        _drop_meshes(model, nodes)
    for node in filter(is_constraint, nodes):
        if sharding_of(node.outputs[0]) is None:
            _become(node, "", "Identity")
    if mesh is None:
        return
    grid = source if source and is_same else Grid(tuple(mesh.sizes.items()))
    writer = _Writer(_declare(model, grid, mesh, is_new=not is_same), Translator(grid), is_same)
    returned = {value for graph in functions(model) for value in writer.interface(graph)}
    for graph in all_graphs(model):
        _spell_out_weights(graph)
        for node in graph:
            if not (node.op_type == "Identity" and node.outputs[0] in returned):
                writer.node(node)


def _drop_meshes(model: ir.Model, nodes: Sequence[ir.Node]) -> None:
    for node in nodes:
        if node.domain == dialects.SDY and not places(node) and node.op_type != "sharding_group":
            raise ShardwrightError(
                f"{dialects.full_name(node)} depends on the program's mesh, which therefore "
                "cannot change. Keep the mesh, or export the program again."
            )
    meta = model.graph.meta
    texts = meta.get(dialects.DECLARATIONS, ())
    meta[dialects.DECLARATIONS] = tuple(t for t in texts if not notation.parse_declaration(t))
    given = meta.get(dialects.MODULE_ATTRIBUTES, {})
    meta[dialects.MODULE_ATTRIBUTES] = {k: text for k, text in given.items() if k != _PARTITIONS}


def _declare(model: ir.Model, grid: Grid, mesh: Mesh, *, is_new: bool) -> str | Grid:
    """What shardings call a mesh by."""
    meta = model.graph.meta
    if not is_new:
        declared = filter(None, map(notation.parse_declaration, meta[dialects.DECLARATIONS]))
        return next((symbol for symbol, each in declared if each == grid), grid)
    symbol = "@" + Names(graph.name for graph in functions(model)).fresh("mesh")
    meta[dialects.DECLARATIONS] += (notation.declaration(symbol, grid),)
    meta[dialects.MODULE_ATTRIBUTES][_PARTITIONS] = f"{mesh.size} : i32"
    return symbol


def _become(node: ir.Node, domain: str, op_type: str) -> None:
    node.domain, node.op_type = domain, op_type
    node.attributes.clear()


def _spell_out_weights(graph: ir.Graph) -> None:
    """Only an op can carry a sharding, so an annotated initializer becomes a constant."""
    for value in list(graph.initializers.values()):
        if sharding_of(value) is not None and (tensor := stored(value)) is not None:
            node = ir.Node("", "Constant", [], [ir.AttrTensor("value", tensor)])
            del graph.initializers[str(value.name)]
            editing.inherit(node.outputs[0], value)
            editing.move_uses(value, node.outputs[0])
            if len(graph):
                graph.insert_before(graph[0], node)
            else:
                graph.append(node)


class _Writer:
    def __init__(self, symbol: str | Grid, translator: Translator, is_same_mesh: bool) -> None:
        self.symbol, self.translator, self.is_same_mesh = symbol, translator, is_same_mesh

    def _unchanged(self, value: ir.Value) -> Hints | None:
        hints: Hints | None = value.meta.get(HINTS)
        is_kept = hints is not None and hints.sharding == sharding_of(value)
        return hints if is_kept and self.is_same_mesh else None

    def _has_say(self, value: ir.Value) -> bool:
        """A scalar lies only one way, so that goes without saying."""
        return sharding_of(value) is not None and bool(dims(value) or self._unchanged(value))

    def _words(self, value: ir.Value) -> tuple[str, str]:
        """Shardy's text for a value, and our spec if that text does not say all."""
        sharding = sharding_of(value) or Sharding.undecided(len(dims(value) or ()))
        hints: Hints | None = value.meta.get(HINTS)
        rest = (hints.priorities, hints.replicated) if hints else ()
        said, is_exact = self.translator.notation(self.symbol, sharding, *rest)
        if value.meta.get(IMPLIED) == sharding:
            return str(said), notation.IMPLIED_WORD
        if (kept := self._unchanged(value)) is not None:
            read = notation.parse_sharding(kept.text)
            is_ours = not is_exact and read is not None and read.dims == said.dims
            return kept.text, format_spec(sharding) if is_ours else ""
        return str(said), "" if is_exact else format_spec(sharding)

    def _attributes(self, key: str, values: Sequence[ir.Value], *, listed: bool) -> dict[str, str]:
        texts, specs = zip(*map(self._words, values), strict=True)
        found = {key: notation.join_per_value(texts) if listed else texts[0]}
        if any(specs):
            found[notation.exact_key(key)] = f"[{', '.join(map(notation.quoted, specs))}]"
        return found

    def interface(self, graph: ir.Graph) -> list[ir.Value]:
        """Annotate a function's arguments and results. Return the results that need no more."""
        for value in filter(self._has_say, graph.inputs):
            own = self._attributes(ATTRIBUTE, [value], listed=False)
            value.meta[dialects.ATTRIBUTES] = value.meta.get(dialects.ATTRIBUTES, {}) | own
        results = list(graph.meta.get(dialects.RESULT_ATTRIBUTES, ()))
        if len(results) != len(graph.outputs):
            results = [{} for _ in graph.outputs]
        for index, value in enumerate(graph.outputs):
            # What the file said of an op's result, it did not say of the function's.
            is_own = producer(value, "Identity") or not self._unchanged(value)
            if self._has_say(value) and is_own:
                results[index] = results[index] | self._attributes(ATTRIBUTE, [value], listed=False)
        graph.meta[dialects.RESULT_ATTRIBUTES] = results
        return [value for value in graph.outputs if not value.uses()]

    def node(self, node: ir.Node) -> None:
        """Annotate an op. An alias with a sharding of its own becomes a constraint."""
        if not node.domain:
            result = node.outputs[0]
            if not self._has_say(result):
                return
            if (tensor := stored(result)) is not None:
                _become(node, dialects.STABLEHLO, "constant")
                node.attributes.add(dialects.attribute("value", tensor))
            elif node.inputs[0] is not None and sharding_of(node.inputs[0]) != sharding_of(result):
                _become(node, dialects.SDY, "sharding_constraint")
            else:
                return
        for key, values in places(node):
            if node.op_type == "while" and (key == ATTRIBUTE) != (STATED in node.meta):
                continue
            if is_constraint(node) or any(map(self._has_say, values)):
                found = self._attributes(key, values, listed=key != "sharding")
                for name, text in found.items():
                    node.attributes.add(dialects.attribute(name, text))
