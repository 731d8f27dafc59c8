"""Plans as people write and save them."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardwright as sw
from shardwright.formats.plans import Plan, read_plan
from shardwright.sharding.mesh import Mesh
from tests.support import parse

CLEAN = 'version = 1\n\n[mesh]\ntp = 2\n\n[shard]\n"mlp.up" = "_, tp"\n'


def read(tmp_path, content):
    (tmp_path / "plan.toml").write_bytes(
        content if isinstance(content, bytes) else content.encode()
    )
    return read_plan(tmp_path / "plan.toml")


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace('"', "'"),
        CLEAN.replace(" = ", "\t=  ").replace("[mesh]", "  [ mesh ]  # two"),
        CLEAN.replace('"mlp.up"', "mlp.up"),
        CLEAN.replace("version = 1", "").rstrip(),
        'mesh = {tp = 2}\nshard = {"mlp.up" = "_, tp"}',
    ],
)
def test_other_ways_of_saving_and_typing(tmp_path, text):
    assert read(tmp_path, text) == Plan(Mesh.of("tp=2"), {"mlp.up": "_, tp"})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("[shard]", "[shards]"), "no key 'shards'. Did you mean 'shard'"),
        (CLEAN.replace("version = 1", "version = 2"), "has version 2"),
        (CLEAN.replace("tp = 2", "tp = 0"), "axis 'tp' has size 0"),
        (CLEAN.replace("tp = 2", "tp = 1000000000"), "The limit is 4096"),
        (CLEAN.replace('"_, tp"', "3"), "spec of 'mlp.up'"),
        (CLEAN.replace('"mlp.up"', "*.up"), "is not TOML.*line 7"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        ("", "has no mesh"),
    ],
)
def test_a_wrong_plan_names_its_file_and_the_cause(tmp_path, content, message):
    with pytest.raises(sw.ShardwrightError, match=f"plan.toml.*{message}"):
        read(tmp_path, content)


@given(st.text(min_size=1), st.text())
def test_any_name_and_comment_survive_a_plan_file(tmp_path_factory, name, comment):
    plan = Plan(Mesh.of("pp=2,tp=2"), {name: "_, tp"}, {name: -1}, {name: comment, "": comment})
    assert read(tmp_path_factory.mktemp("plan"), plan.to_toml()) == plan


WORDS = ["[mesh]", "[shard]", "[stages]", "[[mesh]]", "\n", "\n", "version", "tp", "pp", "w", "="]
WORDS += ["2", "-1", "true", "1.5", '"tp"', '"any"', "[]", "{}", '"*"', "tp = 2\n", "."]


@settings(max_examples=400)
@given(st.lists(st.sampled_from(WORDS)).map("".join))
def test_any_text_is_a_plan_or_a_clear_error(tmp_path_factory, text):
    try:
        assert read(tmp_path_factory.mktemp("plan"), text).mesh.size >= 1
    except sw.ShardwrightError as error:
        assert "plan.toml" in str(error)


def shardings(shard, names):
    model = parse("(float[4] a, float[4] b, float[4] c) => (float[4] y) { y = Sum(a, b, c) }")
    for index, name in enumerate(names):
        model.graph.input[index].name = model.graph.node[0].input[index] = name
    parts = sw.partition(model, mesh={"tp": 2}, shard=shard)
    return [port.sharding for port in parts.summary.inputs]


def test_an_exact_name_wins_over_a_glob_and_a_later_glob_over_an_earlier():
    names = ["x[0]", "x0", "a=b/c:0"]
    assert shardings({"x[0]": "tp", "*": "_"}, names) == ["tp", "_", "_"]
    assert shardings({"*": "_", "x[0-3]": "tp", "a=b/c:0": "tp"}, names) == ["_", "tp", "tp"]
    assert shardings({"x*": "tp", "*0": "_"}, names) == ["tp", "_", "_"]


def test_numbers_may_be_in_quotes(tmp_path):
    (path := tmp_path / "plan.toml").write_text(
        'version = "1"\n[mesh]\npp = "2"\n[stages]\na = "1"'
    )
    plan = read_plan(path)
    assert (plan.mesh.sizes, plan.stages) == ({"pp": 2}, {"a": 1})
