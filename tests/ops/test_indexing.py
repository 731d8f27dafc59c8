"""Splitting gathers and scatters."""

import tempfile

import numpy as np
import pytest

import shardwright as sw
from models import real
from tests.indexing import OPS, concatenated, ints, random_indexing
from tests.splitting import assert_same_when_split, kinds
from tests.support import parse, random_feeds


def on(axis, rank, name="tp"):
    return ", ".join(name if d == axis else "_" for d in range(rank))


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("op", OPS)
def test_each_dimension_of_each_operand(op, seed):
    model, feeds = random_indexing(op, seed)
    for name, array in feeds.items():
        for axis in range(array.ndim):
            shard = {name: on(axis, array.ndim)}
            assert_same_when_split(model, feeds, mesh={"tp": 2 + (seed + axis) % 2}, shard=shard)


@pytest.mark.parametrize("rows", [5, "n"])
def test_a_split_table_takes_negative_indices(rows):
    model = parse(f"(float[{rows},3] x, int64[4] i) => (float[4,3] y) {{ y = Gather(x, i) }}")
    feeds = [random_feeds(model) | {"i": ints(-1, -5, 2, -3)}]
    if rows == "n":
        feeds.append(random_feeds(model, n=1) | {"i": ints(-1, 0, 0, -1)})
    parts = assert_same_when_split(model, *feeds, mesh={"tp": 2}, shard={"x": "tp, _"})
    assert kinds(parts) == ["all_reduce"]


@pytest.mark.parametrize("rows", [6, "n"])
@pytest.mark.parametrize("reduction", ["none", "add", "mul", "min"])
def test_only_the_owner_writes(reduction, rows):
    model = parse(f"""(float[{rows},2] x, int64[3,1] i, float[3,2] u) => (float[{rows},2] y) {{
        y = ScatterND<reduction="{reduction}">(x, i, u) }}""")
    feeds = [random_feeds(model, n=n) | {"i": ints(2, -2, 0)[:, None]} for n in (6, 3)]
    parts = assert_same_when_split(model, *feeds, mesh={"tp": 4}, shard={"x": "tp, _"})
    assert kinds(parts) == []


@pytest.mark.parametrize("index", [6, -7])
def test_an_index_out_of_range_still_fails(index):
    model = parse("""(float[6] x, int64[1] i, float[1] u) => (float[6] y) {
        y = ScatterElements(x, i, u) }""")
    with tempfile.TemporaryDirectory() as folder:
        sw.partition(model, mesh={"tp": 2}, shard={"x": "tp"}).save(folder)
        with sw.Session(folder, threads=1) as session, pytest.raises(sw.ShardwrightError):
            session.run(None, random_feeds(model) | {"i": ints(index)})


def test_split_updates_add_the_operand_once():
    model = parse("""(float[4,2] x, int64[n,1] i, float[n,2] u) => (float[4,2] y) {
        y = ScatterND<reduction="add">(x, i, u) }""")
    shard = {"i": "tp, _", "u": "tp, _"}
    parts = assert_same_when_split(model, sizes=({"n": 7}, {"n": 1}), mesh={"tp": 3}, shard=shard)
    assert kinds(parts) == ["all_reduce"]


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("op", ["GatherND", "ScatterND"])
@pytest.mark.parametrize("devices", [2, 4])
def test_a_concatenated_range_splits_without_collectives(op, symbolic, devices):
    model, feeds = concatenated(op, (3, 7, 4), (3, 5), [0, None], symbolic=symbolic)
    shard = dict.fromkeys(feeds, "dp, ...")
    assert kinds(assert_same_when_split(model, feeds, mesh={"dp": devices}, shard=shard)) == []


@pytest.mark.parametrize("op", ["GatherND", "ScatterND"])
def test_a_factored_batch_and_a_split_table_on_one_mesh(op):
    model, feeds = concatenated(op, (6, 7, 4), (6, 5), [0, None])
    shard = {"x": "(3, 2:dp), tp, _"}
    parts = assert_same_when_split(model, feeds, mesh={"dp": 2, "tp": 2}, shard=shard)
    assert kinds(parts) == (["all_reduce"] if op == "GatherND" else [])


@pytest.mark.parametrize("name", ["x", "c1", "y"])
def test_a_range_along_another_axis_is_not_the_batch(name):
    model, feeds = concatenated("GatherND", (4, 7, 2), (4, 4), [1, None])
    assert_same_when_split(model, feeds, mesh={"dp": 2}, shard={name: "dp, ..."})


@pytest.mark.parametrize("mode", ["linear", "circular"])
@pytest.mark.parametrize("axis", range(4))
def test_tensor_scatter_needs_no_collective(axis, mode):
    text = f"""(float[2,3,7,4] x, float[2,3,3,4] u, int64[2] at) => (float[2,3,7,4] y) {{
        y = TensorScatter<mode="{mode}">(x, u, at) }}"""
    model = parse(text, 24)
    feeds = random_feeds(model) | {"at": np.array([2, 6 if mode == "circular" else 4])}
    parts = assert_same_when_split(model, feeds, mesh={"tp": 2}, shard={"x": on(axis, 4)})
    assert kinds(parts) == []


@pytest.mark.parametrize("kind", ["float16", "int8", "uint8", "int64", "bool"])
def test_tables_of_other_types(kind):
    model = parse(f"({kind}[5,3] x, int64[4] i) => ({kind}[4,3] y) {{ y = Gather(x, i) }}")
    parts = assert_same_when_split(model, mesh={"tp": 2}, shard={"x": "tp, _"})
    assert kinds(parts) == ["all_gather" if kind == "bool" else "all_reduce"]


@pytest.mark.real
@pytest.mark.parametrize("name", ["bert", "gpt2"])
def test_real_masks_split_on_the_batch_without_collectives(name):
    shard = dict.fromkeys(["input_ids", "attention_mask"], "dp, _")
    parts = sw.partition(real.path(name), mesh={"dp": 2}, shard=shard)
    assert kinds(parts) == [] and sw.validate(real.path(name), parts).passed
