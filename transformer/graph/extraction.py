"""Finding the region that a user names by values, globs or modules, and making a model of it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import onnx_ir as ir

from shardwright.errors import ShardwrightError, nearest
from shardwright.graph.builder import Builder
from shardwright.graph.names import Names, matching, module_path, values_by_name
from shardwright.graph.nodes import bodies, reads
from shardwright.graph.regions import Region, Regions
from shardwright.graph.values import contents, dims
from shardwright.sharding import sizes as sz
from shardwright.sharding.sizes import Size


def module_members(graph: ir.Graph) -> dict[str, list[ir.Node]]:
    """The nodes of each module of the source program, with those of the modules inside it."""
    members: dict[str, list[ir.Node]] = {}
    for node in graph:
        parts = path.split(".") if (path := module_path(node)) else []
        for depth in range(len(parts)):
            members.setdefault(".".join(parts[: depth + 1]), []).append(node)
    return members


def named_region(
    model: ir.Model, sources: Sequence[str], targets: Sequence[str], modules: Sequence[str]
) -> tuple[Region, list[ir.Value]]:
    """The region between the named values, and those of its inputs that `sources` left out.

    A module stands for what it reads among the sources, and for what it gives among the targets.
    The model is consumed: the region's nodes may be changed to compute sizes for themselves.
    """
    if not (sources or targets or modules):
        raise ShardwrightError("nothing says what to extract. Give --from, --to or --module.")
    finder = _Finder(model)
    whole = finder.module(modules, "--module")
    given = {pattern: finder.values(pattern, "--from") for pattern in sources}
    starts = _joined(_tensors(whole.inputs), *given.values())
    ends = _joined(_tensors(whole.outputs), *(finder.values(name, "--to") for name in targets))
    if not ends:
        reached = finder.regions.reached_from(starts)
        ends = _joined([value for value in model.graph.outputs if value in reached])
    region = _without_unused(finder.regions.between(starts, ends), given)
    named = set(starts)
    region = _with_sizes_computed(region, model, named)
    for value in (*region.inputs, *region.outputs):
        if value.type is None:
            raise ShardwrightError(
                f"the type of {value.name!r} is neither declared nor inferable, so it cannot be "
                "an input or an output. Cut the model elsewhere."
            )
    return region, [value for value in region.inputs if named and value not in named]


def _joined(*lists: Sequence[ir.Value]) -> list[ir.Value]:
    return list(dict.fromkeys(value for values in lists for value in values))


def _tensors(boundary: Sequence[ir.Value]) -> list[ir.Value]:
    """A module's boundary without the sizes that an optimizer has shared between modules."""
    return [value for value in boundary if contents(value) is None] or list(boundary)


class _Finder:
    """Turns patterns into values and modules of the main graph."""

    def __init__(self, model: ir.Model) -> None:
        self.regions = Regions(model.graph)
        self._graph, self._values = model.graph, values_by_name(model)
        self._modules = module_members(model.graph)

    def values(self, pattern: str, option: str) -> list[ir.Value]:
        is_module = pattern in self._modules and pattern not in self._values
        values = [] if is_module else matching(pattern, self._values)
        if outer := [value for value in values if value.graph is self._graph]:
            return outer
        if values:
            raise ShardwrightError(
                f"{option} {pattern!r} is inside a branch or a loop's body. "
                "Name an input or a result of the If, Loop or Scan around it."
            )
        if not self._members(pattern):
            raise ShardwrightError(
                f"{option} {pattern!r} matches no value or module. "
                + nearest(pattern, [*self._values, *self._modules])
            )
        module = self.module([pattern], option)
        return _tensors(module.inputs if option == "--from" else module.outputs)

    def _members(self, pattern: str) -> list[ir.Node]:
        """A path may be written with slashes, or by its end if only one module ends so."""
        dotted = pattern.strip("/").replace("/", ".")
        longer = [path for path in self._modules if path.endswith(f".{dotted}")]
        return matching(dotted, self._modules) or (
            self._modules[longer[0]] if len(longer) == 1 else []
        )

    def module(self, patterns: Sequence[str], option: str) -> Region:
        nodes: list[ir.Node] = []
        for pattern in patterns:
            if not (members := self._members(pattern)):
                way_out = "The model records none: name values with --from and --to."
                raise ShardwrightError(
                    f"{option} {pattern!r} matches no module. "
                    + (nearest(pattern, self._modules) if self._modules else way_out)
                )
            nodes += members
        # Optimizers leave some of a module's nodes without its name.
        inside = self.regions.hull(nodes)
        outputs = self.regions.of(inside).outputs
        return self.regions.of(self.regions.with_constants(inside), outputs=outputs)


def _without_unused(region: Region, given: dict[str, list[ir.Value]]) -> Region:
    """Drop what a glob or a module gave that the region does not read. Each must be of some use."""
    read = {*region.outputs, *(value for node in region.nodes for value in reads(node))}
    for pattern, values in given.items():
        if read.isdisjoint(values):
            raise ShardwrightError(
                f"the outputs do not depend on --from {pattern!r}, or only through another --from. "
                "Leave it out, or check that --from and --to are not swapped."
            )
    if not region.nodes:
        raise ShardwrightError("no node lies between --from and --to. Name a later value in --to.")
    return replace(region, inputs=tuple(value for value in region.inputs if value in read))


def _with_sizes_computed(region: Region, model: ir.Model, named: set[ir.Value]) -> Region:
    """Exporters compute a Reshape's target once for all layers: it should not be an input."""
    tensors = [value for value in region.inputs if value in named or contents(value) is None]
    places = {
        size: (value, axis)
        for value in reversed(tensors)
        for axis, size in enumerate(dims(value) or ())
        if not isinstance(size, int)
    }
    op = Builder(model.opset_imports, Names.of(model))

    def factors(size: Size) -> list[Size] | None:
        if isinstance(size, int) or size in places:
            return [size]
        quotients = ((known, sz.exact_quotient(size, known)) for known in places)
        known, rest = next(((k, q) for k, q in quotients if q is not None), (1, None))
        return None if rest is None or (others := factors(rest)) is None else [known, *others]

    def vector(size: Size) -> ir.Value:
        if isinstance(size, int):
            return op.constant([size])
        return op.Gather(op.Shape(places[size][0]), [places[size][1]])

    computed = {}
    for value in region.inputs:
        if value in tensors or (elements := contents(value)) is None or not elements.size:
            continue
        if not all(products := [factors(size) for size in elements.flat]):
            continue
        result = op.Concat(*(reduce(op.Mul, map(vector, p or ())) for p in products), axis=0)
        result = result if elements.ndim == 1 else op.Reshape(result, list(elements.shape))
        computed[value] = result if value.dtype == result.dtype else op.Cast(result, to=value.dtype)
    for node in region.nodes:
        for inner in (node, *(n for body in bodies(node) for n in body.all_nodes())):
            for index, operand in enumerate(inner.inputs):
                if operand in computed:
                    inner.replace_input_with(index, computed[operand])
    inputs = tuple(value for value in region.inputs if value not in computed)
    return replace(region, nodes=(*op.nodes, *region.nodes), inputs=inputs)
