"""Seeded samples of the standard's node tests. `python -m tests.ops.sweep` takes them all."""

import os
import random
from dataclasses import replace
from functools import cache

import onnx
import pytest

from shardwright.api.models import load_with_shapes
from shardwright.graph.values import dims
from shardwright.sharding.sizes import is_known
from tests.ops.node_tests import Case, agree, forms, is_independent, session, standard_tests
from tests.ops.sweep import examine, false_shapes, outcome, split, table
from tests.support import parse, random_feeds, reference

ROUNDS = int(os.environ.get("SHARDWRIGHT_NODE_TESTS", "1"))
MESH = {"a": 2, "b": 3}


@cache
def by_op():
    found = {}
    for test in standard_tests():
        if len(test.model.graph.node) == 1 and "expanded" not in test.name:
            found.setdefault(test.model.graph.node[0].op_type, []).append(test)
    return list(found.values())


def test_a_sample_splits_on_every_dimension():
    rng = random.Random(0)
    cases = [case for tests in rng.sample(by_op(), 40) for case in forms(rng.choice(tests))]
    records = [examine(case) for case in cases]
    assert [(r["case"], r["failures"]) for r in records if r["failures"]] == []
    free = [any(f for _, f in r["dims"]) for r in records if r["dims"] and r["form"] != "given"]
    assert len(free) > 15 and sum(free) >= 0.9 * len(free)
    assert "0 wrong" in table(records)


@pytest.mark.parametrize(
    ("name", "split_input"),
    [
        ("test_scan_sum", "x"),  # opset 8, with a batch axis
        ("test_affine_grid_2d_expanded", "theta"),  # branches of different ranks
        ("test_groupedmatmul_zero_selections_expanded", "weights"),  # an Expand to nothing
    ],
)
def test_unusual_graphs(name, split_input):
    (test,) = [test for test in standard_tests() if test.name == name]
    found = [split(case, split_input, 0, 2) for case in forms(test)]
    assert found and not any(isinstance(each, str) for each in found), found


def with_symbolic_sizes(case, rng):
    """The case with some of its sizes named, if onnxruntime still runs it; and their values."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    sizes = sorted({case.feeds[name].shape[axis] for name, axis in case.dimensions()})
    bindings = {f"n{size}": size for size in sizes if rng.random() < 0.5}
    for value in model.graph.output:
        value.type.tensor_type.ClearField("shape")
    for dim in (dim for value in model.graph.input for dim in value.type.tensor_type.shape.dim):
        if f"n{dim.dim_value}" in bindings:
            dim.dim_param = f"n{dim.dim_value}"
    try:
        assert agree(session(model).run(None, case.feeds), case.outputs)
    except Exception:
        return case, {}
    return replace(case, model=model), bindings


def random_entry(size, axis, rng):
    """Even, uneven, overlapping or factored shares."""
    if not isinstance(size, int) or size < 2 or "+" in axis or rng.random() < 0.3:
        return axis
    if divisors := [d for d in range(2, size) if size % d == 0 and rng.random() < 0.3]:
        return f"({divisors[0]}, {size // divisors[0]}:{axis})"
    edges = [0, *sorted(rng.randint(0, size) for _ in range(MESH[axis] - 1)), size]
    shares = [
        f"{edges[i]}:{min(edges[i + 1] + (rng.random() < 0.2), size)}" for i in range(MESH[axis])
    ]
    return f"({size}:{axis}[{','.join(shares)}])"


def random_annotations(model, rng):
    graph = load_with_shapes(model).graph
    values = [value for value in (*graph.inputs, *graph.outputs) if dims(value)]
    shard = {}
    for value in rng.sample(values, min(len(values), rng.randint(1, 2))):
        entries, sizes = ["_"] * len(dims(value)), dims(value)
        axes = rng.choice([["a"], ["b"], ["a", "b"], ["b", "a"], ["b+a"]])
        for axis, index in zip(axes, rng.sample(range(len(sizes)), len(sizes)), strict=False):
            if is_known(sizes[index]):
                entries[index] = random_entry(sizes[index], axis, rng)
        shard[value.name] = ", ".join(entries)
    return shard


@pytest.mark.parametrize("seed", range(ROUNDS))
def test_every_op_takes_any_layout_and_symbolic_sizes(seed):
    failures, tried = [], 0
    for tests in by_op():
        rng = random.Random(f"{tests[0].name}{seed}")
        for case in forms(rng.choice(tests))[-1:]:
            case, bindings = with_symbolic_sizes(case, rng)
            failures += [(case.name, bindings, wrong) for wrong in false_shapes(case, bindings)]
            if shard := random_annotations(case.model, rng):
                tried += 1
                if isinstance(found := outcome(case, MESH, shard), str):
                    failures.append((case.name, bindings, shard, found))
    assert not failures, "\n".join(map(str, failures))
    assert tried > 100


def test_independence_is_measured_by_running():
    model = parse("(float[4,3] x, float[4,1] s) => (float[4,3] y) { t = Mul(x, s) y = Softmax(t) }")
    feeds = random_feeds(model)
    case = Case("", "", "plain", model, feeds, reference(model, feeds))
    assert [is_independent(case, "x", axis) for axis in (0, 1)] == [True, False]
