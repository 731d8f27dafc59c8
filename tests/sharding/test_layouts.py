"""Layouts, checked against the positions that NumPy works out."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from shardwright import ShardwrightError
from shardwright.sharding import coverage, regrouping
from shardwright.sharding import sizes as sz
from shardwright.sharding.layout import Factor, even, layout_of
from shardwright.sharding.mesh import Mesh
from shardwright.sharding.reshard import reshard
from shardwright.sharding.spec import format_spec, parse_spec
from shardwright.sharding.tensor import Sharding

MESH = Mesh.of("a=2,b=3")
PLACES = [MESH.place(device) for device in range(MESH.size)]


@st.composite
def factors(draw, size):
    axes = draw(st.sampled_from([(), MESH.axes[:1], MESH.axes[1:], MESH.axes]))
    count = math.prod(axis.size for axis in axes)
    inner = draw(st.lists(st.integers(0, size), min_size=count - 1, max_size=count - 1))
    edges, overlap = [0, *sorted(inner), size], draw(st.sampled_from([0, 0, 1]))
    shares = [(max(a - overlap, 0), b) for a, b in itertools.pairwise(edges)]
    return Factor(size, axes, tuple(s if s[0] < s[1] else (0, 0) for s in shares) if axes else ())


@st.composite
def raw_parts(draw, size):
    first = draw(st.sampled_from([size, size, size, size // 2 or size]))
    parts = []
    for length in filter(None, (first, size - first)):
        major = draw(st.sampled_from([d for d in range(1, length + 1) if length % d == 0]))
        parts.append([draw(factors(major)), draw(factors(length // major))])
    return parts


def layouts(size):
    return raw_parts(size).map(layout_of)


def held(parts, place):
    """The positions that a device holds, straight from the definition."""
    found, offset = [], 0
    for part in parts:
        sizes = [factor.size for factor in part]
        block = np.arange(offset, offset + math.prod(sizes)).reshape(sizes)
        found += list(block[tuple(slice(*factor.share(place)) for factor in part)].flat)
        offset += block.size
    return found


@given(st.integers(1, 24).flatmap(raw_parts))
def test_the_normal_form_holds_the_same_positions(parts):
    size = sum(math.prod(factor.size for factor in part) for part in parts)
    for place in PLACES:
        assert list(layout_of(parts).indices(size, place)) == held(parts, place)


@settings(max_examples=300)
@given(layouts(24), st.sampled_from([(2, 12), (6, 4), (3, 2, 4), (24, 1)]))
def test_dividing_is_a_local_reshape(layout, shape):
    pieces = regrouping.divide(layout, shape)
    for place in PLACES if pieces else ():
        block = np.ix_(*(piece.indices(n, place) for piece, n in zip(pieces, shape, strict=True)))
        assert list(np.arange(24).reshape(shape)[block].flat) == list(layout.indices(24, place))


@given(layouts(4), layouts(6))
def test_multiplying_is_a_local_flatten(rows, columns):
    flat = regrouping.multiply((rows, columns), (4, 6))
    for place in PLACES if flat is not None else ():
        block = np.arange(24).reshape(4, 6)[
            np.ix_(rows.indices(4, place), columns.indices(6, place))
        ]
        assert list(flat.indices(24, place)) == list(block.flat)


@given(layouts(12), st.integers(1, 11))
def test_cutting_and_concatenating_are_local(layout, seam):
    pieces = regrouping.cut(layout, (seam, 12 - seam))
    for place in PLACES if pieces else ():
        joined = [*pieces[0].indices(seam, place), *pieces[1].indices(12 - seam, place) + seam]
        assert joined == list(layout.indices(12, place))
        assert joined == list(regrouping.concatenate(pieces, (seam, 12 - seam)).indices(12, place))


def counts(dims, devices):
    total = np.zeros((6, 4), int)
    for device in devices:
        total[np.ix_(dims[0].indices(6, PLACES[device]), dims[1].indices(4, PLACES[device]))] += 1
    return total


@settings(max_examples=300)
@given(layouts(6), layouts(4))
def test_coverage_counts_holders(rows, columns):
    group = MESH.group(0, [axis.name for axis in rows.axes | columns.axes])
    total = counts((rows, columns), group)
    assert coverage.covers((rows, columns)) == (total.min() > 0)
    assert (total == 1).all() or not coverage.disjoint((rows, columns))


def covering(size):
    return layouts(size).filter(lambda layout: coverage.covers((layout,)))


@given(covering(6), covering(6), st.sampled_from([even(4), even(4, MESH.axes[0])]))
def test_a_reshard_finds_its_data_within_its_group(before, after, columns):
    source, target = Sharding((before, columns)), Sharding((after, even(4)))
    assume(coverage.covers(source.dims) and source != target)
    (step,) = reshard(source, target)
    for device in range(MESH.size):
        pooled = counts(source.dims, MESH.group(device, [axis.name for axis in step.axes]))
        assert pooled[counts(target.dims, [device]) > 0].all()


@given(covering(24), st.sets(st.integers(0, 1)))
def test_a_spec_reads_back(layout, opened):
    sharding = Sharding((layout, even(3)), frozenset(opened))
    again = parse_spec(format_spec(sharding), (24, 3), MESH)
    assert again.open == sharding.open
    for place in PLACES:
        assert list(again.dims[0].indices(24, place)) == list(layout.indices(24, place))


@pytest.mark.parametrize("rows", range(8))
def test_a_symbolic_size_has_one_owner_for_each_row_and_no_empty_share(rows):
    (factor,) = even(sz.symbol("n"), *MESH.axes).factors
    shares = [[sz.evaluate(edge, {"n": rows}) for edge in factor.share(p)] for p in PLACES]
    owners = [sz.evaluate(factor.owned(place), {"n": rows}) for place in PLACES]
    owned = [
        row for share, owns in zip(shares, owners, strict=True) for row in range(*share) if owns
    ]
    assert owned == list(range(rows))
    assert all(0 <= start < stop <= rows for start, stop in shares) or rows == 0


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("a", [range(6), range(6, 12)]),
        ("(3:a[2,1], 4)", [range(8), range(8, 12)]),
        ("(3, 4:a)", [[0, 1, 4, 5, 8, 9], [2, 3, 6, 7, 10, 11]]),
        ("(8:a) | (4:a)", [[0, 1, 2, 3, 8, 9], [4, 5, 6, 7, 10, 11]]),
        ("(12:a[12,0])", [range(12), []]),
        ("(12:a[0:7,5:12])", [range(7), range(5, 12)]),
    ],
)
def test_what_an_entry_means(spec, expected):
    (layout,) = parse_spec(spec, (12,), MESH).dims
    assert [list(layout.indices(12, {"a": a})) for a in (0, 1)] == [list(e) for e in expected]


def test_open_dimensions_ellipsis_and_unreduced_axes():
    sharding = parse_spec("?, ..., a?; max(b)", (2, 2, 2, 2), MESH)
    assert format_spec(sharding) == "?, _, _, a?; max(b)"


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("c, _", "no axis 'c'"),
        ("a", "names 1 dimension"),
        ("a, a", "on no device"),
        ("(5:a), _", "come to 5"),
        ("(4:a[1,1]), _", "on no device"),
        ("(4:a[1,1,2]), _", "needs 2 shares"),
        ("(4:a, _", "brackets"),
        ("a, ", "is empty"),
        ("a, _; sum(a)", "both split and unreduced"),
    ],
)
def test_a_wrong_spec_says_why(spec, message):
    with pytest.raises(ShardwrightError, match=message):
        parse_spec(spec, (4, 4), MESH)


@settings(max_examples=1500)
@given(
    st.lists(st.sampled_from([*"ab_?()[],:|+;-*' 0124n", "...", "sum", "(4:a", "(n:"])).map("".join)
)
def test_any_text_is_a_spec_or_a_clear_error(text):
    try:
        assert coverage.covers(parse_spec(text, (4, sz.symbol("n")), MESH).dims)
    except ShardwrightError as error:
        assert str(error)
