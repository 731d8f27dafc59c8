"""Shardings flow through If, Loop and Scan, and their bodies may hold collectives."""

import numpy as np
import pytest

import shardwright as sw
from shardwright import manifest as mf
from tests.splitting import assert_same_when_split, kinds
from tests.support import parse, random_feeds

TP = {"tp": 2}
MLP = {"up": "_, tp", "down": "tp, _"}

BRANCHES = """(float[n,6] x, bool c) => (float[n,6] y) {
    y = If(c) <
        then_branch = a () => (float[n,6] t) {
            h = MatMul(x, up)  r = Relu(h)  t = MatMul(r, down) },
        else_branch = b () => (float[n,6] t) { h = Neg(x)  t = Add(h, x) }>
}"""

LOOP = """(float[n,6] x, int64 trips) => (float[n,6] y, float[t,n,10] seen) {
    y, seen = Loop(trips, "", x) <
        body = b (int64 i, bool go, float[n,6] s) => (bool on, float[n,6] next, float[n,10] h) {
            on = Identity(go)
            z = MatMul(s, up)  h = Tanh(z)  d = MatMul(h, down)  next = Add(s, d)
        }>
}"""


def feeds(model, name, values, **sizes):
    return [{**random_feeds(model, **sizes), name: np.array(value)} for value in values]


def steps(parts, tmp_path):
    parts.save(tmp_path / "out")
    return [type(step) for step in mf.read_manifest(tmp_path / "out").devices[0].steps]


def test_a_branch_holds_a_collective_on_weights_that_it_alone_reads(tmp_path):
    model = parse(BRANCHES, up=(6, 10), down=(10, 6))
    parts = assert_same_when_split(model, *feeds(model, "c", [True, False]), mesh=TP, shard=MLP)
    assert kinds(parts) == ["all_reduce"]
    assert mf.Branch in steps(parts, tmp_path)
    assert [device.weight_bytes for device in parts.summary.devices] == [240, 240]


def test_control_flow_without_a_collective_stays_in_its_segment(tmp_path):
    model = parse(BRANCHES, up=(6, 10), down=(10, 6))
    calls = [*feeds(model, "c", [True, False]), *feeds(model, "c", [True], n=1)]
    parts = assert_same_when_split(model, *calls, mesh=TP, shard={"x": "tp, _"})
    assert steps(parts, tmp_path) == [mf.Segment]
    assert parts.summary.outputs[0].sharding == "tp, _"


@pytest.mark.parametrize("shard", [MLP, {"x": "dp, _"}, {**MLP, "x": "dp, _"}, {"x": "dp, tp"}])
def test_a_loop_carries_and_stacks_split_values(shard):
    model = parse(LOOP, up=(6, 10), down=(10, 6))
    calls = [*feeds(model, "trips", [1, 3]), *feeds(model, "trips", [2], n=1)]
    assert_same_when_split(model, *calls, mesh={"dp": 2, "tp": 3}, shard=shard, tolerance=1e-4)


def test_a_collective_in_a_loop_is_listed_once():
    parts = sw.partition(parse(LOOP, up=(6, 10), down=(10, 6)), devices=2)
    assert [(step.kind, step.in_loop) for step in parts.collectives] == [("all_reduce", True)]


def test_a_loop_that_never_runs(tmp_path):
    model = parse(LOOP, up=(6, 10), down=(10, 6))
    sw.partition(model, mesh=TP, shard=MLP).save(tmp_path / "out")
    (call,) = feeds(model, "trips", [0])
    outputs = sw.run(tmp_path / "out", call)
    np.testing.assert_array_equal(outputs["y"], call["x"])
    assert outputs["seen"].shape == (0, 5, 10)


def test_a_condition_that_needs_a_collective_ends_every_device_together():
    model = parse("""(float[n] x) => (float[n] y)
        <bool yes = {1}, float two = {2}, float most = {99}> {
        y = Loop("", yes, x) <body = b (int64 i, bool go, float[n] s) => (bool on, float[n] next) {
            next = Mul(s, two)  top = ReduceL1<keepdims=0>(next)  on = Less(top, most)
        }>
    }""")
    parts = assert_same_when_split(
        model, sizes=[{"n": 7}, {"n": 1}], mesh={"tp": 3}, shard={"x": "tp"}
    )
    assert kinds(parts) == ["all_reduce"]


def test_a_captured_value_is_gathered_once_before_the_loop():
    model = parse("""(float[4,4] x) => (float[4,4] y) <int64 trips = {3}> {
        y = Loop(trips, "", x) <
        body = b (int64 i, bool go, float[4,4] s) => (bool on, float[4,4] o) {
            on = Identity(go)  d = Det(x)  o = Add(s, d)
        }>
    }""")
    parts = assert_same_when_split(model, mesh=TP, shard={"x": "tp, _"})
    assert [(step.kind, step.in_loop) for step in parts.collectives] == [("all_gather", False)]


@pytest.mark.parametrize("shard", [MLP, {"xs": "tp, _, _"}, {"xs": "_, tp, _"}, {"xs": "_, _, tp"}])
def test_a_scan_along_any_axis_and_in_either_direction(shard):
    model = parse(
        """(float[n,6] x, float[n,t,6] xs) => (float[n,6] y, float[n,10,t] hs) {
        y, hs = Scan(x, xs) <num_scan_inputs = 1, scan_input_axes = [1],
            scan_input_directions = [1],
            scan_output_axes = [-1], scan_output_directions = [1],
            body = b (float[n,6] s, float[n,6] row) => (float[n,6] next, float[n,10] h) {
                a = Add(s, row)  z = MatMul(a, up)  h = Tanh(z)  next = MatMul(h, down)
            }>
        }""",
        up=(6, 10),
        down=(10, 6),
    )
    assert_same_when_split(
        model, sizes=[{"t": 3}, {"n": 1, "t": 1}], mesh=TP, shard=shard, tolerance=1e-4
    )


def test_a_branch_within_a_loop_whose_value_grows():
    model = parse(
        """(float[2,6] x) => (float[m,6] y) <int64 trips = {3}, int64 one = {1}> {
        y = Loop(trips, "", x) <
        body = b (int64 i, bool go, float[k,6] s) => (bool on, float[j,6] o) {
            on = Identity(go)
            odd = Equal(i, one)
            more = If(odd) <
                then_branch = p () => (float[k,6] t) { h = MatMul(s, up)  t = MatMul(h, down) },
                else_branch = q () => (float[2,6] t) { t = Neg(x) }>
            o = Concat<axis=0>(s, more)
        }>
        }""",
        up=(6, 10),
        down=(10, 6),
    )
    assert_same_when_split(model, mesh={"dp": 2, "tp": 2}, shard={**MLP, "x": "dp, _"})
