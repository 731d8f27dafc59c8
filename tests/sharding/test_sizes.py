"""Symbolic sizes agree with plain integer arithmetic."""

import operator

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardwright import ShardwrightError
from shardwright.sharding import sizes as sz

NAMES = ["n", "m", "past + 1"]
PAIRS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (sz.minimum, min),
    (sz.maximum, max),
    (lambda a, b: sz.floor_divide(a, b * b + 1), lambda a, b: a // (b * b + 1)),
    (lambda a, b: sz.floor_divide(a + b, 3), lambda a, b: (a + b) // 3),
]
trees = st.recursive(
    st.integers(-4, 9) | st.sampled_from(NAMES),
    lambda inner: st.tuples(st.sampled_from(PAIRS), inner, inner),
    max_leaves=6,
)
bindings = st.fixed_dictionaries(dict.fromkeys(NAMES, st.integers(0, 7)))


def both(tree, numbers):
    """A tree as a size, and as a number."""
    if isinstance(tree, tuple):
        (symbolic, numeric), left, right = tree[0], both(tree[1], numbers), both(tree[2], numbers)
        return symbolic(left[0], right[0]), numeric(left[1], right[1])
    return (tree, tree) if isinstance(tree, int) else (sz.symbol(tree), numbers[tree])


@given(trees, bindings)
def test_a_size_evaluates_as_its_arithmetic_does_and_survives_text(tree, numbers):
    size, number = both(tree, numbers)
    assert sz.evaluate(size, numbers) == number
    assert sz.evaluate(sz.parse_size(str(size)), numbers) == number


@given(trees, trees, bindings)
def test_what_is_proved_holds(first, second, numbers):
    (a, x), (b, y) = both(first, numbers), both(second, numbers)
    assert x <= y or not sz.at_most(a, b)
    quotient = sz.exact_quotient(a, b)
    assert quotient is None or sz.evaluate(quotient, numbers) * y == x


def test_a_symbol_that_may_be_one_does_not_decide_a_broadcast():
    n, m = sz.symbol("n"), sz.symbol("m")
    assert sz.evaluate(sz.broadcast(n, m), {"n": 1, "m": 4}) == 4
    assert sz.broadcast(n, sz.minimum(n, 512)) == n


@pytest.mark.parametrize("text", ["", "n +", "2**99", "open('x')", "min(1)", "1.5", "(" * 500])
def test_text_that_is_no_size_is_refused(text):
    with pytest.raises(ShardwrightError, match="is not a size"):
        sz.parse_size(text)
