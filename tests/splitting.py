"""Splitting a model and comparing it with onnxruntime on the original."""

import tempfile

import shardwright as sw
from tests.support import assert_close, random_feeds, reference


def assert_same_when_split(model, *feeds, sizes=({},), tolerance=1e-5, **options):
    """Partition a ModelProto, and compare on these feeds, or on random ones of these sizes."""
    parts = sw.partition(model, **options)
    with tempfile.TemporaryDirectory() as folder:
        parts.save(folder)
        with sw.Session(folder, threads=1) as session:
            for each in feeds or [random_feeds(model, **chosen) for chosen in sizes]:
                assert_close(session.run(None, each), reference(model, each), tolerance)
    return parts


def kinds(parts):
    """The kinds of a partition's collectives, in order."""
    return [step.kind for step in parts.collectives]
