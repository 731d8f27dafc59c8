"""Joining dimensions that correspond, and refining them into the factors that they share.

One op says that 576 is 9 × 64, another that 9 is 3 × 3. Unifying all such statements leaves trees
whose leaves can each be split on their own, everywhere that they occur, without moving data.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from shardwright.sharding import regrouping
from shardwright.sharding import sizes as sz
from shardwright.sharding.layout import WHOLE, Layout
from shardwright.sharding.sizes import Size

Kind = Literal["leaf", "product", "parts"]

_DEEPEST = 16
"""Rolling a dimension by one would refine it into single elements, which help nobody."""


@dataclass(eq=False, slots=True)
class Extent:
    """A set of corresponding dimensions or factors: a leaf, or two smaller extents."""

    size: Size
    kind: Kind = "leaf"
    children: tuple[Extent, ...] = ()
    parent: Extent | None = None
    tangled: bool = False
    """It is regrouped in ways that share no factor, so splitting it moves data."""

    def root(self) -> Extent:
        """The set's representative."""
        root = self
        while root.parent is not None:
            root = root.parent
        member = self
        while member.parent is not None:
            member.parent, member = root, member.parent
        return root

    def leaves(self) -> Iterator[Extent]:
        """Its smallest factors, major first."""
        root = self.root()
        if not root.children:
            yield root
        for child in root.children:
            yield from child.leaves()

    def layout(self, split: Mapping[Extent, Layout]) -> Layout | None:
        """Its layout when these leaves are split so."""
        root = self.root()
        if not root.children:
            return split.get(root, WHOLE)
        found = [child.layout(split) for child in root.children]
        layouts = tuple(layout for layout in found if layout is not None)
        if len(layouts) < len(found):
            return None
        sizes = tuple(child.size for child in root.children)
        join = regrouping.multiply if root.kind == "product" else regrouping.concatenate
        return join(layouts, sizes)


def combined(kind: Kind, extents: Sequence[Extent]) -> Extent:
    """The product, or the concatenation, of extents."""
    neutral = 1 if kind == "product" else 0
    kept = [extent for extent in extents if extent.size != neutral]
    if len(kept) < 2:
        return kept[0] if kept else Extent(neutral)
    left, right = combined(kind, kept[: len(kept) // 2]), combined(kind, kept[len(kept) // 2 :])
    size = left.size * right.size if kind == "product" else left.size + right.size
    return Extent(size, kind, (left, right))


def unify(a: Extent, b: Extent, depth: int = 0) -> None:
    """Record that two extents of one size are the same."""
    a, b = a.root(), b.root()
    if a is b:
        return
    if b.children and (not a.children or (a.kind == "product" and b.kind == "parts")):
        a, b = b, a
    if not b.children:
        _absorb(a, b)
        return
    # Either both are of one kind, or `a` is in parts and `b` is a product.
    first, second = a.children
    halves = _halves(b, a.kind, first.size, second.size, depth)
    if halves is None and a.kind == b.kind == "product":
        halves = _share_a_major_factor(a, b)
    elif halves is not None:
        if b.kind == "product" and a.kind == "parts":
            a, b = b, a  # The product says more: its minor factor is common to all the parts.
        _absorb(a, b)
        unify(first, halves[0], depth + 1)
        unify(second, halves[1], depth + 1)
    if halves is None:
        for leaf in (*a.leaves(), *b.leaves()):
            leaf.tangled = True


def _absorb(kept: Extent, other: Extent) -> None:
    if other.tangled:
        for leaf in kept.leaves():
            leaf.tangled = True
    other.parent = kept


def _share_a_major_factor(a: Extent, b: Extent) -> tuple[Extent, Extent] | None:
    """6 × 4 and 4 × 6 still have a major factor of 2 in common."""
    x, y = a.children[0].size, b.children[0].size
    if not (isinstance(x, int) and isinstance(y, int)) or (shared := math.gcd(x, y)) in (1, x, y):
        return None
    ours, theirs = (_halves(e, "product", shared, a.size // shared) for e in (a, b))
    if ours is None or theirs is None:
        return None
    unify(ours[0], theirs[0])
    for leaf in (*ours[1].leaves(), *theirs[1].leaves()):
        leaf.tangled = True
    return ours


def _halves(
    extent: Extent, kind: Kind, first: Size, second: Size, depth: int = 0
) -> tuple[Extent, Extent] | None:
    """An extent as a product, or a concatenation, of these two sizes; refined if need be."""
    if depth > _DEEPEST:
        return None
    extent = extent.root()
    if not extent.children:
        extent.kind = kind
        extent.children = (
            Extent(first, tangled=extent.tangled),
            Extent(second, tangled=extent.tangled),
        )
    left, right = extent.children
    if extent.kind != kind:
        return _across_kinds(extent, first, second)
    if left.size == first:
        return left, right
    if (rest := _remainder(kind, left.size, first)) is not None:
        pair = _halves(left, kind, first, rest, depth + 1)
        return pair and (pair[0], combined(kind, [pair[1], right]))
    if (rest := _remainder(kind, first, left.size)) is not None:
        pair = _halves(right, kind, rest, second, depth + 1)
        return pair and (combined(kind, [left, pair[0]]), pair[1])
    return None


def _remainder(kind: Kind, whole: Size, part: Size) -> Size | None:
    if kind == "product":
        return sz.exact_quotient(whole, part)
    return whole - part if sz.at_most(part, whole) else None


def _across_kinds(extent: Extent, first: Size, second: Size) -> tuple[Extent, Extent] | None:
    left, right = extent.children
    if extent.kind == "product":  # Cut the major factor, and keep the minor one in both parts.
        before, after = (sz.exact_quotient(size, right.size) for size in (first, second))
        pair = None if before is None or after is None else _halves(left, "parts", before, after)
        return pair and (
            combined("product", [pair[0], right]),
            combined("product", [pair[1], right]),
        )
    minor, majors = Extent(second), []
    for part in (left, right):  # Take the same minor factor out of both parts.
        if (count := sz.exact_quotient(part.size, second)) is None:
            return None
        majors.append(Extent(count))
        unify(part, combined("product", [majors[-1], minor]))
    return combined("parts", majors), minor
