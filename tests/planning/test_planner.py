"""The planner's choices, against exhaustive search, hand-written plans and onnxruntime."""

import itertools
import re

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import shardwright as sw
from models import tiny
from shardwright.api.preparing import prepare
from shardwright.formats.plans import Plan
from shardwright.planning import tensor
from shardwright.planning.hardware import Hardware
from shardwright.planning.pipeline import Stager
from shardwright.planning.profiling import profile
from shardwright.planning.workload import Workload
from shardwright.sharding.mesh import Axis, Mesh
from shardwright.sharding.spec import format_spec
from tests.splitting import assert_same_when_split, kinds
from tests.support import assert_close, parse, reference, shardwright

SMALL = tiny.transformer(layers=4)
LARGE = tiny.transformer(layers=8, width=2048, heads=16, vocabulary=32_000, seed=None)
CALLS = [tiny.tokens(3, 7), tiny.tokens(1, 1)]


def workload(model, link=None, **sizes):
    prepared = prepare(model)
    return Workload(
        prepared.model, prepared.rules, {**prepared.sizes, **sizes}, Hardware.of(link, None)
    )


def chain(seed):
    """Products of random widths, so that neighbouring directions conflict."""
    widths = [int(n) for n in np.random.default_rng(seed).choice([6, 40, 300, 1000], 6)]
    nodes = "  ".join(f"m{i} = MatMul(h{i}, w{i})  h{i + 1} = Relu(m{i})" for i in range(5))
    weights = {f"w{i}": (widths[i], widths[i + 1]) for i in range(5)}
    return parse(f"(float[n,{widths[0]}] h0) => (float[n,{widths[5]}] h5) {{ {nodes} }}", **weights)


@pytest.mark.parametrize("seed", range(6))
def test_the_tensor_plan_costs_what_exhaustive_search_finds(seed):
    """Every allowed set of directions is scheduled in full, and none beats the solver's."""
    work, axis = workload(chain(seed), n=16), Axis("tp", 2)
    search = tensor.TensorSearch(work)
    options = search.options(axis)

    def scheduled(chosen):
        shard = {w.name: format_spec(s) for w, (s, _) in search.shardings(chosen, axis).items()}
        return profile(work, Plan(Mesh((axis,)), shard), "tp").seconds.sum()

    subsets = [c for n in range(len(options) + 1) for c in itertools.combinations(options, n)]
    allowed = [c for c in subsets if not tensor.conflicts(c)]
    assert len(allowed) > 8
    assert scheduled(tensor.fastest(options)) == pytest.approx(min(map(scheduled, allowed)))


@pytest.mark.parametrize("stages", [2, 3, 4])
def test_the_cuts_are_those_that_exhaustive_search_finds(stages):
    work = workload(chain(stages), n=16)
    stager = Stager(work, profile(work, Plan(Mesh.of("tp=1")), "tp"), cutting=True)
    every = [stager.at([0, *cuts]) for cuts in itertools.combinations(range(1, 10), stages - 1)]
    for memory in (np.inf, min(each.memory for each in every)):
        best = min(each.period for each in every if each.memory <= memory)
        assert best <= stager.balanced(stages, memory, np.inf).period <= best * 1.02


def test_a_transformer_gets_two_all_reduces_a_layer_in_a_short_commented_plan():
    plan = sw.plan(LARGE, devices=4)
    assert plan.mesh.sizes == {"tp": 4}
    assert plan.forecasts[0].collectives == 2 * 8 + 1
    assert len(plan.forecasts) > 1
    assert plan.shard["layers.*.mlp.up.weight"] == "_, tp"
    assert len(plan.shard) == 7
    assert "# A factor of 16 in 8 places" in plan.to_toml()


def test_it_is_no_costlier_than_a_hand_written_plan():
    work, mesh = workload(LARGE, batch=1, seq=128), Mesh.of("tp=2")
    by_hand = {"*.q.weight": "_, tp", "*.up.weight": "_, tp", "embedding.weight": "tp, _"}
    planned = profile(work, sw.plan(LARGE, devices=2), "tp").seconds.sum()
    assert planned <= profile(work, Plan(mesh, by_hand), "tp").seconds.sum() * 1.0001


@pytest.mark.parametrize(
    ("options", "mesh"),
    [
        ({"link": "nvlink"}, {"tp": 2}),
        ({"link": "wifi"}, {"pp": 2}),
        ({"latency": 0.1}, {"pp": 2}),
        ({"link": "1gbe", "objective": "throughput", "memory": "1.5GiB"}, {"pp": 2}),
        ({"objective": "throughput", "dims": {"batch": 8}}, {"dp": 2}),
    ],
)
def test_the_hardware_and_the_objective_decide(options, mesh):
    assert sw.plan(LARGE, devices=2, **options).mesh.sizes == mesh


@pytest.mark.parametrize("devices", [2, 4])
@pytest.mark.parametrize(
    ("strategy", "expected"),
    [("tensor", {"all_reduce"}), ("data", set()), ("pipeline", {"send"}), ("sequence", None)],
)
def test_each_strategy_computes_the_same(strategy, expected, devices):
    parts = assert_same_when_split(SMALL, *CALLS, devices=devices, strategy=strategy)
    assert parts.summary.outputs[0].sharding != "_, _, _" or strategy == "pipeline"
    assert expected in (None, set(kinds(parts)))


def test_uneven_shares_alternate_so_that_devices_come_out_level():
    parts = sw.partition(tiny.transformer(layers=4, width=48, heads=3, vocabulary=10), devices=2)
    first, second = (device.weight_bytes for device in parts.summary.devices)
    assert abs(first - second) < 0.01 * first


def test_with_fewer_kv_heads_than_devices_each_is_held_by_several():
    model = tiny.transformer(heads=8, kv_heads=2)
    parts = assert_same_when_split(model, *CALLS, devices=4, strategy="tensor")
    assert parts.plan.shard["layers.*.attention.q.weight"] == "_, tp"
    assert parts.plan.shard["layers.*.attention.k.weight"] == "_, (16:tp[0:8,0:8,8:16,8:16])"
    assert kinds(parts) == ["all_reduce"] * 5


def test_stages_are_plain_models_that_recompute_the_mask(tmp_path):
    model = tiny.transformer(layers=4, width=256)
    parts = sw.partition(model, devices=2, strategy="pipeline")
    parts.save(tmp_path / "out")
    values = dict(CALLS[0])
    for device in ("device_0", "device_1"):
        (file,) = (tmp_path / "out" / device).glob("*.onnx")
        stage = ort.InferenceSession(file)
        results = stage.run(None, {port.name: values[port.name] for port in stage.get_inputs()})
        values.update(zip([port.name for port in stage.get_outputs()], results, strict=True))
    assert_close([values["logits"]], reference(model, CALLS[0]))
    assert all(step.value.startswith("layers.") for step in parts.collectives)


def test_a_cut_never_falls_inside_a_qdq_group():
    layers = "  ".join(
        f"q{i} = QuantizeLinear(h{i}, s)  d{i} = DequantizeLinear(q{i}, s) "
        f"h{i + 1} = MatMul(d{i}, w{i})"
        for i in range(4)
    )
    weights = {f"w{i}": (64, 64) for i in range(4)}
    model = parse(
        f"(float[n,64] h0) => (float[n,64] h4) {{ {layers} }}", s=np.float32(0.1), **weights
    )
    parts = assert_same_when_split(model, devices=2, strategy="pipeline")
    assert [step.value[0] for step in parts.collectives] == ["q"]


def test_the_users_annotations_and_stages_are_kept_and_the_rest_filled_in():
    shard = {"*.mlp.up.weight": "_, _"}
    plan = sw.plan(LARGE, devices=2, mesh={"tp": 2}, shard=shard)
    assert plan.shard["*.mlp.up.weight"] == "_, _"
    assert plan.shard["layers.*.attention.q.weight"] == "_, tp"
    staged = Plan(Mesh.of("pp=2,tp=2"), stages={"layers.3.*": 1})
    parts = assert_same_when_split(SMALL, *CALLS, devices=4, plan=staged)
    assert parts.plan.stages == staged.stages
    assert {"send", "all_reduce"} == set(kinds(parts))


def test_a_bare_mesh_is_filled_in_by_its_axes_names():
    parts = assert_same_when_split(SMALL, *CALLS, mesh="pp=2,dp=2,tp=2")
    assert parts.summary.inputs[0].sharding == "dp, _"
    assert {"send", "all_reduce"} == set(kinds(parts))


def test_a_budget_alone_finds_the_fewest_devices():
    plan = sw.plan(LARGE, memory="800MiB")
    assert plan.forecasts[0].memory_bytes <= 800 * 2**20
    with pytest.raises(sw.Infeasible):
        sw.plan(LARGE, devices=plan.mesh.size - 1, memory="800MiB")
    assert sw.plan(LARGE, memory="100GB").mesh.size == 1


def test_an_impossible_budget_names_the_smallest_that_does(tmp_path):
    onnx.save(LARGE, tmp_path / "model.onnx")
    line = [
        "plan",
        tmp_path / "model.onnx",
        "--devices",
        2,
        "-o",
        tmp_path / "plan.toml",
        "--memory",
    ]
    done = shardwright(*line, "500MB")
    assert done.code == 1
    assert "tensor in the way is" in done.err
    least = int(re.search(r"would do is (\d+)MiB", done.err)[1])
    assert shardwright(*line, f"{least - 1}MiB").code == 1
    assert shardwright(*line, f"{least}MiB").code == 0


def test_a_model_without_weights_has_nothing_to_split(tmp_path):
    onnx.save(parse("(float[n,4] x) => (float[n,4] y) { y = Relu(x) }"), tmp_path / "model.onnx")
    done = shardwright("partition", tmp_path / "model.onnx", "--devices", 2, "-o", tmp_path / "out")
    assert (done.code, "nothing to split" in done.err, (tmp_path / "out").exists()) == (
        1,
        True,
        False,
    )


@pytest.mark.parametrize("options", [[], ["--strategy", "pipeline"], ["--memory", "81MiB"]])
def test_plan_and_then_partition_give_the_same_bytes(tmp_path, options):
    onnx.save(tiny.transformer(layers=3, width=48, heads=3), model := tmp_path / "model.onnx")
    options = ["--devices", 2, *options]
    assert shardwright("plan", model, *options, "-o", tmp_path / "plan.toml").code == 0
    folders = []
    for name, how in (("direct", options), ("planned", ["--plan", tmp_path / "plan.toml"])):
        assert (
            shardwright("partition", model, *how, "--no-validate", "-o", tmp_path / name).code == 0
        )
        folders.append([path.read_bytes() for path in sorted((tmp_path / name).rglob("*.*"))])
    assert folders[0] == folders[1]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"strategy": "pipline"}, "Did you mean 'pipeline'"),
        ({"link": "nvlnk"}, "Did you mean 'nvlink'"),
        ({"memory": "lots"}, "is not a size"),
        ({"bandwidth": 0}, "positive"),
    ],
)
def test_a_wrong_option(options, said):
    with pytest.raises(sw.ShardwrightError, match=said):
        sw.plan(SMALL, devices=2, **options)


def test_planning_needs_no_data_file_even_for_small_weights(tmp_path):
    onnx.save(tiny.transformer(), tmp_path / "m.onnx", save_as_external_data=True, location="w")
    expected = sw.plan(tmp_path / "m.onnx", devices=2)
    (tmp_path / "w").unlink()
    assert sw.plan(tmp_path / "m.onnx", devices=2) == expected


def test_a_tiled_and_quantized_model_needs_no_more_collectives():
    model = parse(
        "(float[n,64] x) => (float[n,64] y) { h = MatMul(x, w1)  r = Relu(h)  y = MatMul(r, w2) }",
        w1=(64, 128),
        w2=(128, 64),
    )
    tiled = sw.tile(model, ["w?:0=16", "w?:1=8"], bits=8)
    assert kinds(sw.partition(tiled, devices=2)) == kinds(sw.partition(model, devices=2))


def test_a_layer_unlike_the_others_is_split_too_however_little_of_the_model_it_is():
    nodes = "  ".join(
        f"u{i} = MatMul(h{i}, up{i})  a{i} = {'Relu' if i else 'Tanh'}(u{i})  "
        f"d{i} = MatMul(a{i}, down{i})  h{i + 1} = Softmax(d{i})"
        for i in range(60)
    )
    weights = {f"up{i}": (8, 64) for i in range(60)} | {f"down{i}": (64, 8) for i in range(60)}
    model = parse(f"(float[n,8] h0) => (float[n,8] h60) {{ {nodes} }}", **weights)
    assert kinds(sw.partition(model, devices=2)) == ["all_reduce"] * 60
