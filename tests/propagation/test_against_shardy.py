"""Sharded JAX programs, against Shardy's propagation, JAX's results and XLA's collectives."""

import pytest

import shardwright as sw
from tests.support import assert_close

pytest.importorskip("jax")

from benchmarks.shardy_agreement import compare, write_programs, xla_collectives
from models.jax_sharded import programs

# The kinds of value at which we differ. docs/shardy.md gives the reasons.
DIFFERENT = {
    "fused-projection": {"slice", "multiply", "tanh"},
    "ranges": {
        *("argument", "result", "gather", "iota", "broadcast_in_dim"),
        *("compare", "add", "select", "concatenate"),
    },
    "sequence-parallel": {"multiply"},
    "sharded-weights": {"dot_general", "result"},
    "sub-axes": {"result"},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_programs(made := tmp_path_factory.mktemp("jax"))
    return made


@pytest.mark.parametrize("name", programs())
def test_program(name, folder):
    found = compare(name, folder)
    assert found.compared >= 3
    assert {key.split()[0] for key in found.differences} == DIFFERENT.get(name, set())
    assert_close(found.outputs, found.expected)
    assert len(found.ours) <= len(found.xla)
    assert sum(size for _, size in found.ours) <= sum(size for _, size in found.xla)


@pytest.mark.parametrize("name", ["transformer", "scan", "control-flow", "experts"])
def test_xla_compiles_our_annotations_as_it_does_the_source(name, folder):
    ours, source = ((folder / f"{name}{end}").read_text() for end in (".ours.txt", ".hlo"))
    assert xla_collectives(ours) == xla_collectives(source)


@pytest.mark.parametrize(
    ("name", "rules"),
    [
        *((name, []) for name in ("transformer", "scan", "convolution", "loss", "scatter")),
        # Not the loss: unfused, its maximum over a split dimension takes a second all-reduce.
        *(
            (name, ["outline", "close-shardings"])
            for name in ("transformer", "scan", "convolution")
        ),
    ],
)
def test_the_annotated_program_splits_alike(name, rules, folder, tmp_path):
    source, annotated = folder / f"{name}.mlir", tmp_path / "annotated.mlir"
    sw.save(sw.annotate(source), annotated)
    if rules:
        sw.save(sw.rewrite(annotated, rules), annotated)
    before, after = (
        [(c.kind, c.axes, c.bytes) for c in sw.partition(path).collectives]
        for path in (source, annotated)
    )
    assert after == before


@pytest.mark.parametrize("name", ["transformer", "scan", "experts", "batched-gather"])
def test_what_shardy_has_propagated_is_split_as_cheaply(name, folder):
    before, after = (sw.partition(folder / f"{name}{end}.mlir") for end in ("", ".shardy"))
    assert [c.kind for c in after.collectives] == [c.kind for c in before.collectives]
