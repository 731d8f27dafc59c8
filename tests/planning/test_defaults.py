"""What `--devices` chooses for shapes that do not divide evenly, or name no sequence."""

import shardwright as sw
from models import tiny
from tests.support import parse


def test_uneven_heads_are_split_whole():
    """One layer, so the larger shares cannot go round. Each block still costs one all-reduce."""
    model = tiny.transformer(layers=1, width=192, heads=6)
    even, uneven = (sw.partition(model, devices=n).summary for n in (2, 4))
    assert uneven.mesh == {"tp": 4}
    assert [c.value for c in uneven.collectives] == [c.value for c in even.collectives]


def test_a_fixed_sequence_is_not_confused_with_longer_features():
    model = parse("(float[n,32,64] x) => (float[n,32,64] y) { y = MatMul(x, w) }", w=(64, 64))
    assert sw.plan(model, devices=2, strategy="sequence").shard == {"x": "?, sp, ?"}
