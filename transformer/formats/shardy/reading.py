"""Moving a program's `sdy` annotations into `meta`, where rules and propagation find them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from shardwright.errors import ShardwrightError
from shardwright.formats.annotations.translating import PROBLEM
from shardwright.formats.shardy import notation
from shardwright.formats.shardy.notation import ATTRIBUTE, CONSTRAINTS, EXACT, Grid, Notation
from shardwright.formats.shardy.translating import MAIN_GRID, Translator
from shardwright.formats.stablehlo import dialects
from shardwright.formats.stablehlo.attributes import decode
from shardwright.graph.names import Names
from shardwright.graph.nodes import all_graphs, all_nodes, bodies
from shardwright.graph.values import MESH, SHARDING, Dims, dims, sharding_of
from shardwright.sharding import sizes as sz
from shardwright.sharding.hints import HINTS, IMPLIED, Hints
from shardwright.sharding.spec import parse_spec
from shardwright.sharding.tensor import Sharding

STATED = "shardy.stated"
"""In a loop's `meta`: its file gave it Shardy's own attribute, which it therefore keeps."""


@dataclass(frozen=True)
class _Site:
    """One annotation. For a function's result, `result` is its index."""

    value: ir.Value
    text: str
    exact: str = ""
    result: int | None = None


def read_shardings(model: ir.Model, where: str) -> ir.Model:
    """Annotate a program that has just been read, in place, and return it.

    As in ONNX files, annotations that make no sense stay, and are an error for whoever needs them.
    """
    texts = model.graph.meta.get(dialects.DECLARATIONS, ())
    declared = dict(filter(None, map(notation.parse_declaration, texts)))
    sites = list(_sites(model))
    said = {site.text: notation.parse_sharding(site.text) for site in sites}
    meshes = {each.mesh for each in said.values() if each is not None}
    grids = {m: m if isinstance(m, Grid) else declared.get(m, Grid(())) for m in meshes}
    uses = Counter(grids[each.mesh] for site in sites if (each := said[site.text]) is not None)
    # The mesh with the most axes can say the most of what the others do.
    main = max(uses, key=lambda grid: (len(grid.axes), uses[grid]), default=None)
    if main is None or not main.axes:
        return model
    try:
        translator = Translator(main)
        read = []
        for site in sites:
            if (each := said[site.text]) is None:
                raise ShardwrightError(f"{site.text}, on {site.value.name!r}, is not a sharding.")
            read.append(_hints(site, each, grids[each.mesh], translator))
    except ShardwrightError as error:
        model.graph.meta[PROBLEM] = f"{where} has Shardy annotations that cannot be used: {error}"
        return model
    model.graph.meta.update({MESH: translator.mesh, MAIN_GRID: main})
    for node in all_nodes(model):
        if node.op_type == "while" and ATTRIBUTE in node.attributes:
            node.meta[STATED] = True
    strip_attributes(model)
    names = Names.of(model)
    for site, hints in zip(sites, read, strict=True):
        value = site.value if site.result is None else _returned(site.value, site.result, names)
        value.meta.update({SHARDING: hints.sharding, HINTS: hints})
        if site.exact == notation.IMPLIED_WORD and len(hints.sharding.open) == len(
            hints.priorities
        ):
            value.meta[IMPLIED] = hints.sharding
    _apply_unused_constraints(model)
    return model


def functions(model: ir.Model) -> list[ir.Graph]:
    """The graphs that are functions in MLIR, whose arguments and results have attributes."""
    return [model.graph, *(function.graph for function in model.functions.values())]


def is_constraint(node: ir.Node) -> bool:
    """Whether a node only says how its operand is to lie from there on."""
    return node.domain == dialects.SDY and node.op_type in CONSTRAINTS


def is_named_computation(node: ir.Node) -> bool:
    """Whether a node is a region that is run once, with shardings at its edges."""
    return node.domain == dialects.SDY and node.op_type == "named_computation"


def _sites(model: ir.Model) -> Iterator[_Site]:
    for graph in functions(model):
        for value in graph.inputs:
            if ATTRIBUTE in (given := value.meta.get(dialects.ATTRIBUTES, {})):
                yield _Site(value, given[ATTRIBUTE], _specs(given.get(EXACT), 1)[0])
        for index, given in enumerate(graph.meta.get(dialects.RESULT_ATTRIBUTES, ())):
            if ATTRIBUTE in given:
                exact = _specs(given.get(EXACT), 1)[0]
                yield _Site(graph.outputs[index], given[ATTRIBUTE], exact, index)
    for graph in all_graphs(model):
        for node in graph:
            for key, values in places(node):
                if (found := node.attributes.get(key)) is not None:
                    own = node.attributes.get(notation.exact_key(key))
                    specs = _specs(own and own.value, len(values))
                    texts = notation.split_per_value(str(found.value))
                    yield from map(_Site, values, texts, specs)


def places(node: ir.Node) -> list[tuple[str, Sequence[ir.Value]]]:
    """The attributes in which a node can hold shardings, each with the values that it is about."""
    if is_constraint(node):
        return [("sharding", node.outputs)]
    if is_named_computation(node):
        return [("in_shardings", bodies(node)[0].inputs), ("out_shardings", node.outputs)]
    if node.domain == dialects.SDY and node.op_type not in ("constant", "propagation_barrier"):
        return []  # Shardy's collectives and manual computations stay as they are written.
    if node.op_type == "while":
        return [(notation.LOOP, node.outputs), (ATTRIBUTE, node.outputs)]
    return [(ATTRIBUTE, node.outputs)]


def _specs(text: object, count: int) -> list[str]:
    specs = decode(text) if isinstance(text, str) else None
    return (
        list(map(str, specs)) if isinstance(specs, list) and len(specs) == count else [""] * count
    )


def _sizes(value: ir.Value, rank: int) -> Dims:
    """Sizes without a name get one, the same everywhere. Lowering finds out what they are."""
    sizes = dims(value)
    if sizes is None:
        return (0,) * rank
    if len(sizes) != rank:
        raise ShardwrightError(f"{value.name!r} has {len(sizes)} dimensions, not {rank}.")
    return tuple([size if sz.is_known(size) else sz.symbol("dynamic") for size in sizes])


def _hints(site: _Site, said: Notation, grid: Grid, translator: Translator) -> Hints:
    sizes = _sizes(site.value, len(said.dims))
    sharding = translator.sharding(said, grid, sizes)
    if site.exact and (exact := _exact(site.exact, said, sizes, translator)):
        sharding = exact
    priorities = tuple([dim.priority for dim in said.dims])
    return Hints(sharding, priorities, translator.whole_axes(said.replicated, grid), site.text)


def _exact(spec: str, said: Notation, sizes: Dims, translator: Translator) -> Sharding | None:
    """Our own record of a sharding, unless Shardy's has been changed since."""
    try:
        sharding = parse_spec(spec, sizes, translator.mesh)
    except ShardwrightError:
        return None
    return sharding if translator.notation(said.mesh, sharding)[0].dims == said.dims else None


def strip_attributes(model: ir.Model) -> None:
    """Remove the text of all shardings but those of constraints, which are not valid without."""

    def without(given: dict[str, str]) -> dict[str, str]:
        return {key: text for key, text in given.items() if key not in (ATTRIBUTE, EXACT)}

    for graph in functions(model):
        for value in graph.inputs:
            value.meta[dialects.ATTRIBUTES] = without(value.meta.get(dialects.ATTRIBUTES, {}))
        results = graph.meta.get(dialects.RESULT_ATTRIBUTES, ())
        graph.meta[dialects.RESULT_ATTRIBUTES] = list(map(without, results))
    for graph in all_graphs(model):
        for node in graph:
            for key, _ in places(node):
                for name in node.attributes.keys() & {key, notation.exact_key(key)} - {"sharding"}:
                    del node.attributes[name]


def _returned(value: ir.Value, index: int, names: Names) -> ir.Value:
    """A function's result as a value of its own: it may lie otherwise than the op's result."""
    maker, graph = value.producer(), value.graph
    assert maker is not None and graph is not None
    if not maker.domain:
        return value
    alias = ir.Value(name=value.name, type=value.type, shape=value.shape)
    alias.meta.update(value.meta)
    value.name = names.fresh(maker.op_type)
    graph.append(ir.Node("", "Identity", [value], outputs=[alias], name=names.fresh("return")))
    graph.outputs[index] = alias
    return alias


def _apply_unused_constraints(model: ir.Model) -> None:
    """In Shardy, a constraint whose result nothing reads is about its operand."""
    for graph in all_graphs(model):
        for node in filter(is_constraint, graph):
            (operand,), (result,) = node.inputs, node.outputs
            is_unused = not result.uses() and not result.is_graph_output()
            if is_unused and operand is not None and sharding_of(operand) is None:
                operand.meta.update({key: result.meta[key] for key in (SHARDING, HINTS)})
