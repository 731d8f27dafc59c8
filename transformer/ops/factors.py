"""Factor rules: which dimensions of an op's operands and results correspond, as in an einsum."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeAlias

import onnx_ir as ir
from msgspec import Struct

from shardwright.graph.values import Dims, dims
from shardwright.sharding import regrouping
from shardwright.sharding import sizes as sz
from shardwright.sharding.coverage import disjoint, has_empty_share
from shardwright.sharding.layout import WHOLE, Layout
from shardwright.sharding.sizes import Size
from shardwright.sharding.tensor import Combiner, Sharding

Label: TypeAlias = str | int
"""The name of a factor, within one rule."""

Layouts: TypeAlias = Mapping[Label, Layout]
"""The layouts of the factors that are split."""


class Parts(Struct, frozen=True):
    """A dimension that is several products of factors, end to end."""

    parts: tuple[tuple[Label, ...], ...]

    @classmethod
    def of(cls, parts: Iterable[Label | tuple[Label, ...]]) -> Parts:
        """From a factor, or a product, for each part."""
        return cls(tuple(part if isinstance(part, tuple) else (part,) for part in parts))


class Derived(Struct, frozen=True):
    """A dimension that follows a factor without having its size, such as a convolution's input."""

    label: Label

    def from_factor(self, layout: Layout) -> Layout | None:
        """What the dimension must be when the factor is split so; None if that cannot be."""
        raise NotImplementedError

    def to_factor(self, layout: Layout) -> Layout | None:
        """How the factor is best split when the dimension comes split so."""
        raise NotImplementedError


Entry: TypeAlias = Label | tuple[Label, ...] | Parts | Derived | None
"""One dimension: a factor, a product of factors (major first), or None if it is needed whole."""

Entries: TypeAlias = tuple[Entry, ...]


def parts_of(entry: Entry) -> tuple[tuple[Label, ...], ...]:
    """Any entry as products of factors, end to end."""
    if entry is None:
        return ()
    if isinstance(entry, Parts):
        return entry.parts
    if isinstance(entry, Derived):
        return ((entry.label,),)
    return (entry,) if isinstance(entry, tuple) else ((entry,),)


def labels_of(entries: Iterable[Entry]) -> list[Label]:
    """The factors of these dimensions."""
    return [label for entry in entries for part in parts_of(entry) for label in part]


class FactorRule(Struct, frozen=True, cache_hash=True):
    """The factors of one node. Make it with `signature`, which explains the fields."""

    operands: tuple[Entries, ...]
    results: tuple[Entries, ...]
    sizes: tuple[tuple[Label, Size], ...] = ()
    whole: frozenset[Label] = frozenset()
    reduced: frozenset[Label] = frozenset()
    combiner: Combiner = "sum"
    exchanged: frozenset[Label] = frozenset()
    contiguous: frozenset[Label] = frozenset()
    occupied: frozenset[Label] = frozenset()
    linear: tuple[tuple[int, ...], ...] = ()
    accepts: Callable[[Layouts], bool] | None = None
    reason: str = ""
    """Why the op has no factors, if it has none."""

    @property
    def tensors(self) -> tuple[Entries, ...]:
        """The operands, then the results."""
        return self.operands + self.results

    def size(self, label: Label) -> Size:
        """A factor's size."""
        return dict(self.sizes)[label]

    def allows(self, label: Label, layout: Layout) -> bool:
        """Whether one factor may be split so, whatever happens to the others."""
        return not (
            label in self.whole
            or (label in self.contiguous and not layout.contiguous)
            or (label in self.occupied and has_empty_share(layout))
            or (label in self.reduced | self.exchanged and not disjoint((layout,)))
        )

    def decompose(self, entry: Entry, layout: Layout) -> Layouts | None:
        """The factors' layouts that give a dimension this layout, if there are any."""
        if not layout:
            return {}
        if entry is None:
            return None
        if isinstance(entry, Derived):
            followed = entry.to_factor(layout)
            return {entry.label: followed} if followed else None
        if isinstance(entry, str | int):
            return {entry: layout}
        found: dict[Label, Layout] = {}
        parts = parts_of(entry)
        sizes = [tuple(map(self.size, part)) for part in parts]
        if (pieces := regrouping.cut(layout, tuple(map(sz.product, sizes)))) is None:
            return None
        for part, factors, piece in zip(parts, sizes, pieces, strict=True):
            if (layouts := regrouping.divide(piece, factors)) is None:
                return None
            for label, own in zip(part, layouts, strict=True):
                if found.setdefault(label, own) != own:
                    return None
        return {label: own for label, own in found.items() if own}

    def compose(self, entry: Entry, layouts: Layouts) -> Layout | None:
        """A dimension's layout when its factors have these, if a layout can say it."""
        if entry is None or isinstance(entry, str | int):
            return WHOLE if entry is None else layouts.get(entry, WHOLE)
        if isinstance(entry, Derived):
            return entry.from_factor(layouts[entry.label]) if entry.label in layouts else WHOLE
        pieces, lengths = [], []
        for part in parts_of(entry):
            sizes = tuple(map(self.size, part))
            piece = regrouping.multiply(tuple(layouts.get(label, WHOLE) for label in part), sizes)
            if piece is None:
                return None
            pieces.append(piece)
            lengths.append(sz.product(sizes))
        return regrouping.concatenate(pieces, lengths)


@dataclass(frozen=True)
class Choice:
    """How a node runs: its split factors, and the shardings of its operands and results."""

    rule: FactorRule
    layouts: Layouts
    operands: tuple[Sharding, ...]
    results: tuple[Sharding, ...]
    once: tuple[int, ...] = ()
    """Operands that are added to unreduced ones, and so count on only one of the devices."""


def signature(
    node: ir.Node,
    operands: Sequence[Iterable[Entry] | None],
    results: Sequence[Iterable[Entry] | None],
    *,
    sizes: Mapping[Label, Size] | None = None,
    whole: Collection[Label] = (),
    reduced: Collection[Label] = (),
    combiner: Combiner = "sum",
    exchanged: Collection[Label] = (),
    dropped: Collection[Label] = (),
    contiguous: Collection[Label] = (),
    linear: Iterable[Iterable[int]] = (),
    accepts: Callable[[Layouts], bool] | None = None,
) -> FactorRule:
    """A node's rule, from an entry for each dimension of each operand and result.

    A tensor that is None, or left off the end, is whole. A factor passes through unless it is:

    - `whole`: it is never split;
    - `reduced`: each device's results are partial, and `combiner` joins them;
    - `exchanged`: the local form itself exchanges statistics along it;
    - `dropped`: no result depends on it, as with what a Slice cuts off.

    `sizes` gives the factors that are nowhere a dimension of their own. `contiguous` factors are
    split only into single ranges, and `accepts` may refuse any other combination. `linear` lists
    the groups of operands in which the op is jointly linear.

    The rule is checked against the shapes. A dimension of size 1 that broadcasts loses its factor.
    A factor is whole if its sizes are not provably equal, if the data decides its size, if it is on
    a diagonal, or if it vanishes without being declared to.
    """

    def padded(given: Sequence[Iterable[Entry] | None], count: int) -> tuple[Entries | None, ...]:
        listed = [None if entries is None else tuple(entries) for entries in given[:count]]
        return (*listed, *[None] * (count - len(listed)))

    return _checked(
        (*padded(operands, len(node.inputs)), *padded(results, len(node.outputs))),
        tuple([dims(value) for value in (*node.inputs, *node.outputs)]),
        len(node.inputs),
        tuple((sizes or {}).items()),
        frozenset(whole),
        frozenset(dropped),
        reduced=frozenset(reduced),
        combiner=combiner,
        exchanged=frozenset(exchanged),
        contiguous=frozenset(contiguous),
        linear=tuple(map(tuple, linear)),
        accepts=accepts,
    )


def opaque(node: ir.Node, reason: str) -> FactorRule:
    """The rule that is always right: every operand and result is whole."""
    operands = tuple((None,) * len(dims(value) or ()) for value in node.inputs)
    results = tuple((None,) * len(dims(value) or ()) for value in node.outputs)
    return FactorRule(operands, results, reason=reason)


@lru_cache(maxsize=8192)
def _checked(
    given: tuple[Entries | None, ...],
    shapes: tuple[Dims | None, ...],
    operands: int,
    declared: tuple[tuple[Label, Size], ...],
    never_split: frozenset[Label],
    dropped: frozenset[Label],
    **fields: Any,
) -> FactorRule:
    whole, sizes = set(never_split), dict(declared)
    tensors: list[list[tuple[Entry, Size]]] = []
    for entries, shape in zip(given, shapes, strict=True):
        if entries is None or shape is None:
            entries = (None,) * len(shape or ())
        elif len(entries) != len(shape):
            whole.update(labels_of(entries))
            entries = (None,) * len(shape)
        tensors.append(list(zip(entries, shape or (), strict=True)))
    for tensor in (*tensors[operands:], *tensors[:operands]):
        for entry, size in tensor:
            if isinstance(entry, str | int) and sizes.get(entry, 1) == 1:
                sizes[entry] = size
    for index, tensor in enumerate(tensors):
        for axis, (entry, size) in enumerate(tensor):
            if entry is None or isinstance(entry, Derived):
                continue
            if sz.total(sz.product(sizes[f] for f in part) for part in parts_of(entry)) != size:
                tensor[axis] = None, size
                if size != 1 or index >= operands:
                    whole.update(labels_of([entry]))
        counts = Counter(label for entry, _ in tensor for label in set(labels_of([entry])))
        whole.update(label for label, count in counts.items() if count > 1)
    described = tuple(tuple(entry for entry, _ in tensor) for tensor in tensors)
    kept = {*dropped, *fields["reduced"], *fields["exchanged"]}
    kept.update(label for entries in described[operands:] for label in labels_of(entries))
    whole.update(f for f, size in sizes.items() if f not in kept or not sz.is_known(size))
    # A device without work makes up its results, which needs their sizes, and joins no exchange.
    sized = all(sz.is_known(size) for tensor in tensors[operands:] for _, size in tensor)
    return FactorRule(
        described[:operands],
        described[operands:],
        tuple(sizes.items()),
        frozenset(whole),
        occupied=fields["exchanged"] if sized else frozenset(sizes),
        **fields,
    )
