"""Fresh names for new values and nodes, and the names by which users know existing ones."""

from __future__ import annotations

import ast
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import TypeVar

import onnx_ir as ir

from shardwright.graph.internals import listed
from shardwright.graph.nodes import all_graphs, all_values, nested_graphs

T = TypeVar("T")

_SCOPES = "pkg.torch.onnx.name_scopes"
_NAMELESS = re.compile(r"(val|onnx::\w+|_?(permute|transpose|t|const))_?\d*")


class Names:
    """Hands out names that nothing in a model has, in any scope."""

    def __init__(self, taken: Iterable[str | None] = ()) -> None:
        self._taken = set(taken)
        self._counts: dict[str, int] = {}

    @classmethod
    def of(cls, model: ir.Model) -> Names:
        """Names that clash with none of a model's values or nodes."""
        names = []
        for graph in all_graphs(model):
            names += [value._name for value in all_values(graph)]
            names += [node._name for node in listed(graph)]
        return cls(names)

    def copy(self) -> Names:
        """An independent pool with the same names taken."""
        return Names(self._taken)

    def fresh(self, hint: str) -> str:
        """`hint`, with a number after it if it is taken."""
        name = hint
        while name in self._taken:
            count = self._counts[hint] = self._counts.get(hint, 0) + 1
            name = f"{hint}_{count}"
        self._taken.add(name)
        return name


def module_path(node: ir.Node) -> str | None:
    """The module of the source program that a node came from, if the exporter recorded it."""
    if scopes := node.metadata_props.get(_SCOPES):
        try:
            return str(ast.literal_eval(scopes)[-2]) or None
        except (ValueError, SyntaxError, IndexError, TypeError, KeyError, RecursionError):
            return None
    if node.name and node.name.startswith("/"):
        return ".".join(node.name.split("/")[1:-1]) or None
    return None


def weight_aliases(graph: ir.Graph) -> dict[ir.Value, str]:
    """`module.path.weight` for each matrix that the exporter left nameless."""
    aliases = {}
    for name, value in graph.initializers.items():
        if _NAMELESS.fullmatch(name) and value.shape is not None and len(value.shape) > 1:
            readers = value.consumers()
            if len(readers) == 1 and (path := module_path(readers[0])):
                aliases[value] = f"{path}.weight"
    counts = Counter([*aliases.values(), *graph.initializers])
    return {value: alias for value, alias in aliases.items() if counts[alias] == 1}


@lru_cache(maxsize=1024)
def _glob(pattern: str) -> re.Pattern[str]:
    escaped = re.escape(pattern).replace(r"\*", ".*").replace(r"\?", ".")
    classes = re.sub(r"\\\[((?:\d|\\-)+)\\\]", lambda m: _digits(m[1].replace("\\", "")), escaped)
    return re.compile(re.sub(r"(\.\*)+", ".*", classes), re.DOTALL)


def _digits(members: str) -> str:
    """Brackets around digits match one of them, or themselves: names hold `[0]` too."""
    spans = re.findall(r"(\d)(?:-(\d))?", members)
    listed = [str(d) for low, high in spans for d in range(int(low), int(high or low) + 1)]
    return f"(?:{'|'.join([*listed, re.escape(f'[{members}]')])})"


def matching(pattern: str, named: Mapping[str, Sequence[T]]) -> list[T]:
    """What has exactly that name or, failing that, a name that the glob matches."""
    if pattern in named:
        return list(named[pattern])
    glob = _glob(pattern)
    return list(dict.fromkeys(x for name, xs in named.items() if glob.fullmatch(name) for x in xs))


def values_by_name(model: ir.Model) -> dict[str, list[ir.Value]]:
    """Every value of the main graph and its subgraphs, under its name and its alias."""
    named: dict[str, list[ir.Value]] = {}
    for graph in nested_graphs(model.graph):
        for value in all_values(graph):
            if value.name:
                named.setdefault(value.name, []).append(value)
    for value, alias in weight_aliases(model.graph).items():
        named.setdefault(alias, [value])
    return named


def nodes_by_name(model: ir.Model) -> dict[str, list[ir.Node]]:
    """Every node of the main graph, under its name, its results' names and its module's path."""
    named: dict[str, list[ir.Node]] = {}
    for node in model.graph:
        for name in {node.name, module_path(node), *(value.name for value in node.outputs)}:
            if name:
                named.setdefault(name, []).append(node)
    return named
