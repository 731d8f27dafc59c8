"""`infer-batching-dims` and `expand-batching-dims`."""

import numpy as np
import pytest

import shardwright as sw
from models import real
from tests.indexing import OPS, concatenated, ints, random_indexing
from tests.rewriting.support import ops, proto, rewritten
from tests.support import parse

INFER, EXPAND = "infer-batching-dims", "expand-batching-dims"


def batch_dims(model):
    (node,) = (n for n in model.graph if n.op_type == "GatherND")
    return sw.setting(node, "batch_dims", 0)


@pytest.mark.parametrize("seed", range(20))
def test_leading_ranges_become_batch_dims_and_back(seed):
    rng = np.random.default_rng(seed)
    batch = [int(n) for n in rng.integers(1, 5, rng.integers(1, 3))]
    depth, window = int(rng.integers(1, 3)), [3][: rng.integers(2)]
    components = [*range(len(batch)), *[None] * depth]
    data = (*batch, *[6] * depth, *window)
    model, feeds = concatenated("GatherND", data, (*batch, 5), components, symbolic=seed % 2)
    inferred = rewritten(model, [INFER], feeds=feeds)
    assert batch_dims(inferred) == len(batch) and "Range" not in ops(inferred)
    expanded = rewritten(proto(inferred), [EXPAND], feeds=feeds)
    assert batch_dims(expanded) == 0
    assert batch_dims(rewritten(proto(expanded), [INFER], feeds=feeds)) == len(batch)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("op", OPS)
def test_expanding_then_inferring_keeps_the_numbers(op, seed):
    model, feeds = random_indexing(op, seed)
    expanded = rewritten(model, [EXPAND], feeds=feeds)
    assert "GatherElements" not in ops(expanded) or feeds["x"].ndim == 1
    rewritten(proto(expanded), [INFER], feeds=feeds)


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(
    ("data", "outer", "components"),
    [((4, 7), (4, 4), [1, None]), ((6, 7), (4, 3), [0, None]), ((3, 3, 7), (3, 3), [1, 0, None])],
    ids=["another axis", "shorter than the operand", "swapped"],
)
def test_other_ranges_are_left_alone(data, outer, components, symbolic):
    model, feeds = concatenated("GatherND", data, outer, components, symbolic=symbolic)
    result = rewritten(model, [INFER], feeds=feeds)
    assert ops(result) == [node.op_type for node in model.graph.node]


COUNTING = {
    "r = Range(zero, four, one)": True,
    "a = Range(one, five, one) r = Sub(a, one)": True,
    "a = Range(zero, five, one) r = Slice(a, first, last)": True,
    "a = Range(zero, four, one) b = Less(a, zero) c = Add(a, four) r = Where(b, c, a)": True,
    "a = Range(zero, four, one) r = Clip(a, zero, four)": True,
    "r = Constant<value=int64[4] {0, 1, 2, 3}>()": True,
    "r = Constant<value=int64[4] {0, 2, 1, 3}>()": False,
    "a = Range(zero, four, one) r = Clip(a, one, four)": False,
    "a = Range(zero, four, one) r = Min(a, one)": False,
    "a = Range(zero, four, one) r = Sub(a, one)": False,
    "a = Range(zero, four, one) r = Mul(a, zero)": False,
    "a = Range(zero, four, one) b = Less(a, one) r = Where(b, one, a)": False,
    "a = Range(zero, four, one) b = Cast<to=9>(a) r = Cast<to=7>(b)": False,
    "a = Range(zero, two, one) r = Tile(a, twice)": False,
    "a = Range(zero, two, one) r = Concat<axis=0>(a, a)": False,
}


@pytest.mark.parametrize("made", COUNTING)
def test_only_a_proved_range_counts(made):
    scalars = {"zero": 0, "one": 1, "two": 2, "four": 4, "five": 5}
    weights = {name: np.int64(n) for name, n in scalars.items()}
    weights |= {"first": ints(0), "last": ints(4), "twice": ints(2), "axes": ints(1, 2)}
    text = f"""(float[4,3] x, int64[4,k,1] j) => (float[4,k] y) {{ {made}
        column = Unsqueeze(r, axes) shape = Shape(j) rows = Expand(column, shape)
        i = Concat<axis=2>(rows, j) y = GatherND(x, i) }}"""
    assert batch_dims(rewritten(parse(text, **weights), [INFER])) == COUNTING[made]


def test_a_range_that_may_broadcast_is_left_alone():
    text = """(float[m,3] x, float[n] z, int64[m,1] j) => (float[m] y) {
        count = Size(z) r = Range(zero, count, one) column = Unsqueeze(r, axes)
        shape = Shape(j) rows = Expand(column, shape)
        i = Concat<axis=1>(rows, j) y = GatherND(x, i) }"""
    model = parse(text, zero=np.int64(0), one=np.int64(1), axes=ints(1))
    assert batch_dims(rewritten(model, [INFER], {"n": 1}, {})) == 0


def test_stored_indices_at_an_opset_without_batch_dims():
    indices = np.array([[0, 2], [1, 0], [2, 1]])
    model = parse("(float[3,4] x) => (float[3] y) { y = GatherND(x, i) }", 11, i=indices)
    assert batch_dims(rewritten(model, [INFER])) == 1


@pytest.mark.parametrize(
    ("op", "data", "outer", "components", "expected"),
    [
        ("GatherND", (6, 4), (3, 4), [None, 1], "GatherElements"),
        ("ScatterND", (4, 6), (4, 3), [0, None], "ScatterElements"),
        ("ScatterND", (4, 6, 2), (4, 3), [0, None], "ScatterND"),
    ],
)
def test_the_standard_op_that_can_say_it_is_used(op, data, outer, components, expected):
    model, feeds = concatenated(op, data, outer, components)
    assert ops(rewritten(model, [INFER], feeds=feeds))[-1] == expected


@pytest.mark.real
@pytest.mark.parametrize("name", real.RECIPES)
def test_real_models_survive(name):
    source = real.path(name)
    assert sw.validate(source, sw.rewrite(source, [INFER, EXPAND, INFER])).passed
