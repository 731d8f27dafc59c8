"""Any graph, mesh and annotations compute what the unsplit graph does."""

import os
import tempfile

import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st

import shardwright as sw
from shardwright.formats.plans import Plan
from shardwright.sharding.mesh import Mesh
from tests.partitioning.random_graphs import RandomGraph
from tests.support import random_feeds, reference

EXAMPLES = int(os.environ.get("SHARDWRIGHT_RANDOM_GRAPHS", "200"))


def check(seed):
    graph = RandomGraph(seed)
    model, (mesh, shard, stages) = graph.model(), graph.plan()
    with tempfile.TemporaryDirectory() as folder:
        sw.partition(model, plan=Plan(Mesh.of(mesh), shard, stages)).save(folder)
        with sw.Session(folder, threads=1, optimize=False) as session:
            for sizes in ({"n": 5, "m": 7}, {"n": 1, "m": 2}):
                feeds = random_feeds(model, **sizes)
                for got, want in zip(
                    session.run(None, feeds), reference(model, feeds), strict=True
                ):
                    # Operands are of order 1, so a sum that cancels still has their rounding.
                    scale = max(1, np.abs(want).max())
                    np.testing.assert_allclose(got, want, rtol=0, atol=1e-4 * scale, strict=True)


@settings(max_examples=EXAMPLES)
@example(914689)  # a sum that is deferred on one stage and read on the next
@given(st.integers(0, 2**32))
def test_a_random_graph_splits_any_way(seed):
    check(seed)
