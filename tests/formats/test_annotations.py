import itertools

import numpy as np
import onnx
import pytest

import shardwright as sw
from models import real, tiny
from shardwright.formats.plans import Plan
from shardwright.graph.nodes import all_graphs, all_values
from shardwright.graph.values import mesh_of, sharding_of
from shardwright.sharding.mesh import Mesh
from shardwright.sharding.spec import format_spec
from tests.rewriting.support import proto
from tests.splitting import assert_same_when_split, kinds
from tests.support import assert_close, parse, reference, shardwright


def product(columns=12):
    text = f"(float[n,8] x) => (float[n,{columns}] y) {{ h = MatMul(x, w) y = Relu(h) }}"
    return parse(text, w=(8, columns))


def specs(model):
    found = (v for graph in all_graphs(sw.load(model)) for v in all_values(graph))
    return {v.name: format_spec(s) for v in found if (s := sharding_of(v)) is not None}


def files(model, folder, **options):
    sw.partition(model, **options).save(folder)
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def held(spec, shape):
    """The elements that each device holds, by the standard's words alone."""
    by_axis = {dim.axis: dim.simple_sharding for dim in spec.sharded_dim}
    factors = [
        factor
        for axis, size in enumerate(shape)
        for factor in ([(s.dim_value, s.num_shards) for s in by_axis.get(axis, [])] or [(size, 1)])
    ]
    whole = np.arange(np.prod(shape)).reshape([size for size, _ in factors])
    blocks = itertools.product(*(np.split(np.arange(size), count) for size, count in factors))
    groups = {entry.key: entry.value for entry in spec.index_to_device_group_map}
    return {
        device: whole[np.ix_(*block)].ravel().tolist()
        for key, block in zip(spec.device, blocks, strict=True)
        for device in groups.get(key, [key])
    }


EXACT = [
    "_, tp",
    "tp, dp",
    "_, tp+dp",
    "dp, (3, 2:tp, 2)",
    "_, _",
    "_, (12:dp+tp[0:6,6:12,6:12,0:6])",
]
INEXACT = ["_, (12:tp[5,7])", "_, (8:tp) | (4:tp)", "_, (3:tp, 4)"]


@pytest.mark.parametrize("spec", EXACT + INEXACT)
def test_onnx_annotations_say_what_each_device_holds_or_nothing(spec):
    annotated = sw.annotate(product(), mesh="dp=2,tp=2", shard={"w": spec})
    saved = proto(annotated)
    assert (saved.ir_version, saved.configuration[0].num_devices) == (11, 4)
    assert specs(saved) == specs(annotated)
    said = [s for c in saved.graph.node[0].device_configurations for s in c.sharding_spec]
    said = [s for s in said if s.tensor_name == "w"]
    if spec in INEXACT:
        assert not said
        return
    layouts, mesh = sharding_of(annotated.graph.initializers["w"]).dims, mesh_of(annotated)
    for device in range(4):
        rows, columns = (
            x.indices(n, mesh.place(device)) for x, n in zip(layouts, (8, 12), strict=True)
        )
        assert held(said[0], (8, 12))[device] == np.add.outer(rows * 12, columns).ravel().tolist()
    del saved.metadata_props[:]
    assert specs(saved)["w"] == specs(annotated)["w"]


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ({}, {"devices": 2}),
        ({"fused": True, "kv_heads": 2, "cache": True}, {"devices": 3}),
        ({}, {"mesh": "dp=2,tp=2", "shard": {"input_ids": "dp, _", "*.up.weight": "_, tp"}}),
        ({}, {"mesh": "tp=2", "shard": {"input_ids": "?, tp", "*.q.weight": "?, tp"}}),
        ({}, {"plan": Plan(Mesh.of("pp=2,tp=2"), {"*.up.weight": "_, tp"}, {"layers.1.*": 1})}),
    ],
)
def test_an_annotated_model_runs_and_partitions_to_the_same_bytes(tmp_path, model, options):
    source = tiny.transformer(**model)
    sw.save(sw.annotate(source, **options), tmp_path / "annotated.onnx")
    onnx.checker.check_model(tmp_path / "annotated.onnx", full_check=True)
    if not model:
        feeds = tiny.tokens(2, 5)
        assert_close(reference(tmp_path / "annotated.onnx", feeds), reference(source, feeds), 0)
    source.ir_version = 11  # segments take the version of their source
    onnx.save(source, tmp_path / "source.onnx")
    expected = files(tmp_path / "source.onnx", tmp_path / "b", **options)
    assert files(tmp_path / "annotated.onnx", tmp_path / "a") == expected


def test_annotations_survive_text_rewriting_and_converting(tmp_path):
    annotated = sw.annotate(product(), mesh="dp=2,tp=2", shard={"x": "dp, ?", "w": INEXACT[1]})
    sw.save(annotated, tmp_path / "a.onnxtxt")
    sw.save(sw.rewrite(tmp_path / "a.onnxtxt", "simplify"), tmp_path / "b.onnx")
    ran = shardwright("convert", tmp_path / "b.onnx", "-o", tmp_path / "c.onnx", "--fix-dim", "n=6")
    assert ran.code == 0, ran.err
    assert specs(tmp_path / "c.onnx") == specs(annotated)
    assert kinds(assert_same_when_split(onnx.load(tmp_path / "c.onnx"))) == []


def test_values_of_one_name_in_two_branches_keep_their_own():
    text = """(float[4,8] x, bool c) => (float[4,8] y) { y = If(c) <
        then_branch = t() => (float[4,8] a) { s = MatMul(x, u) a = Neg(s) },
        else_branch = e() => (float[4,8] b) { s = MatMul(v, x) b = Neg(s) }> }"""
    model = parse(text, u=(8, 8), v=(4, 4))
    annotated = sw.annotate(model, mesh="tp=2", shard={"u": "_, tp", "v": "tp, _", "y": "_, _"})
    branches = sw.load(proto(annotated)).graph.subgraphs()
    assert [format_spec(sharding_of(b[0].outputs[0])) for b in branches] == ["?, tp?", "tp?, ?"]


def test_an_input_with_a_default_stays_an_input():
    model = product()
    model.graph.input.append(onnx.helper.make_tensor_value_info("w", 1, [8, 12]))
    saved = proto(sw.annotate(model, mesh="tp=2", shard={"w": "_, tp"}))
    assert [value.name for value in saved.graph.input] == ["x", "w"]
    assert specs(saved)["y"] == "?, tp?"


def test_another_mesh_replaces_the_annotations():
    annotated = sw.annotate(product(), mesh="tp=2", shard={"w": "_, tp"})
    again = sw.annotate(annotated, mesh="tp=3", shard={"x": "tp, _"})
    assert specs(again) == {"x": "tp, _", "h": "tp?, ?", "y": "tp?, ?"}


def foreign(devices=2, name="w", device=(0, 1), split=((1, 12, 2),), groups=None, model=None):
    """A model annotated as another tool would. Each split is an axis, its size and its shards."""
    model = model or product()
    if not model.configuration:
        model.ir_version = 11
        model.configuration.add(name="cluster", num_devices=devices)
        model.graph.node[0].device_configurations.add(configuration_id="cluster")
    spec = model.graph.node[0].device_configurations[0].sharding_spec.add(tensor_name=name)
    spec.device.extend(device)
    for key, group in (groups or {}).items():
        spec.index_to_device_group_map.add(key=key, value=group)
    for axis, size, shards in split:
        spec.sharded_dim.add(axis=axis).simple_sharding.add(dim_value=size, num_shards=shards)
    return model


@pytest.mark.parametrize(
    ("model", "mesh", "spec"),
    [
        (foreign(), "tp=2", "_, tp"),
        (foreign(split=[(-2, None, 2)]), "tp=2", "tp, _"),
        (foreign(device=(1, 0)), "tp=2", "_, (12:tp[6:12,0:6])"),
        (foreign(3, device=(0, 2)), "tp=3", "_, (12:tp[6,0,6])"),
        (foreign(5, device=(), split=[(1, 12, 5)]), "tp=5", "_, tp"),
        (
            foreign(4, device=range(4), split=[(0, 8, 2), (1, 12, 2)]),
            "axis0=2,axis1=2",
            "axis0, axis1",
        ),
        (
            foreign(4, device=(-1, -2), groups={-1: (0, 2), -2: (1, 3)}),
            "axis0=2,axis1=2",
            "_, axis1",
        ),
        (foreign(name="x", split=[(0, None, 2)]), "tp=2", None),
    ],
)
def test_annotations_of_other_tools_are_carried_out(model, mesh, spec):
    before = model.SerializeToString()
    assert (str(mesh_of(sw.load(model))), specs(model).get("w")) == (mesh, spec)
    assert_same_when_split(model)
    assert model.SerializeToString() == before


def test_stages_of_other_tools_are_carried_out():
    model = foreign(device=(), split=())
    model.graph.node[0].device_configurations[0].pipeline_stage = 1
    model.graph.node[1].device_configurations.add(configuration_id="cluster", pipeline_stage=2)
    assert kinds(assert_same_when_split(model)) == ["send"]


def undeclared():
    model = foreign()
    model.configuration[0].name = "other"
    return model


def damaged(old, new):
    model = proto(sw.annotate(product(), mesh="tp=2", shard={"w": "_, tp"}))
    model.metadata_props[0].value = model.metadata_props[0].value.replace(old, new)
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: foreign(device=(0, 7)), "no device 7"),
        (lambda: foreign(device=(0,)), "2 shards, and devices for 1"),
        (lambda: foreign(device=(0, 0)), "holds two shards"),
        (lambda: foreign(split=[(2, 12, 2)]), "no axis 2"),
        (lambda: foreign(split=[(1, 10, 2)]), "has size 12"),
        (lambda: foreign(split=[(1, 12, 0)]), "0 shards"),
        (lambda: foreign(split=[(1, 12, 2**40)]), "shards on 2 devices"),
        (lambda: foreign(split=[(1, 12, 2), (-1, 12, 1)]), "listed twice"),
        (lambda: foreign(name="y"), "neither reads nor makes"),
        (lambda: foreign(10**6), "from 1 to"),
        (lambda: foreign(name="x", device=(1, 0), split=[(0, None, 2)]), "symbolic size n"),
        (undeclared, "not declared"),
        (lambda: damaged('"version":1', '"version":2'), "Upgrade"),
        (lambda: damaged("{", "["), "damaged"),
        (lambda: damaged("_, tp", "_, xx"), "no axis 'xx'"),
    ],
)
def test_nonsense_is_refused_for_splitting_and_can_be_removed(make, message):
    model = make()
    with pytest.raises(sw.ShardwrightError, match=message):
        sw.partition(model)
    assert sw.validate(model).passed
    cleared = proto(sw.rewrite(model, "clear-shardings"))
    assert not cleared.configuration and not cleared.metadata_props
    assert_same_when_split(cleared, mesh="tp=2", shard={"w": "_, tp"})


def test_onnx_annotations_that_were_edited_win_over_the_record():
    model = proto(sw.annotate(product(), mesh="tp=2", shard={"w": "_, tp"}))
    said = model.graph.node[0].device_configurations[0].sharding_spec
    (dim,) = next(spec for spec in said if spec.tensor_name == "w").sharded_dim
    dim.axis, dim.simple_sharding[0].dim_value = 0, 8
    assert specs(model)["w"] == "tp, _"


def test_sizes_that_another_tool_changed_are_followed_or_refused():
    def resized(spec):
        model = product(16)
        model.metadata_props.extend(
            proto(sw.annotate(product(), mesh="tp=2", shard={"w": spec})).metadata_props
        )
        return model

    assert_same_when_split(resized("_, tp"))
    with pytest.raises(sw.ShardwrightError, match=r"'w'.*does not fit float32\[8, 16\]"):
        sw.partition(resized("_, (3, 4:tp)"))


def test_the_command(tmp_path):
    onnx.save(product(), tmp_path / "in.onnx")
    line = ("annotate", tmp_path / "in.onnx", "-o", tmp_path / "out.onnx")
    split = ("--mesh", "tp=2", "--shard", "w=_, tp")
    assert shardwright(*line).code == 2
    result = shardwright(*line, *split, "--json").json
    assert (result["split_values"], result["validation"]["passed"]) == (3, True)
    assert shardwright(*line, *split).code == 2
    assert "3 of 4 values are split" in shardwright(*line, *split, "--force").out
    ran = shardwright("partition", tmp_path / "out.onnx", "-o", tmp_path / "parts", "--json")
    assert ran.json["devices"][0]["weight_bytes"] == 8 * 6 * 4


@pytest.mark.real
@pytest.mark.parametrize("name", ["minilm", "bert", "gpt2", "smollm2", "smollm2-int4"])
def test_real_annotated_models_partition_alike(tmp_path, name):
    sw.save(sw.annotate(real.path(name), devices=2), tmp_path / "annotated.onnx")
    expected = sw.partition(real.path(name), devices=2).summary
    assert sw.partition(tmp_path / "annotated.onnx").summary == expected
