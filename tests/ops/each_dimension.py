"""Splitting each dimension of each operand of a small model in turn."""

import ml_dtypes
import numpy as np
import onnx

from shardwright.api.preparing import prepare
from shardwright.graph.values import dims
from shardwright.sharding.sizes import evaluate
from tests.splitting import assert_same_when_split
from tests.support import random_feeds, reference


def integers(dtype, *shape):
    """Seeded numbers from all of a type's range."""
    limits = ml_dtypes.iinfo(dtype)
    drawn = np.random.default_rng(sum(shape)).integers(limits.min, int(limits.max) + 1, shape)
    return drawn.astype(dtype)


def assert_true_shapes(model, feeds, **sizes):
    """The inferred types and sizes of the outputs are those that onnxruntime gives."""
    bare = onnx.ModelProto.FromString(model.SerializeToString())
    for output in bare.graph.output:
        output.ClearField("type")
    for value, array in zip(
        prepare(bare).model.graph.outputs, reference(model, feeds), strict=True
    ):
        assert value.dtype.numpy() == array.dtype
        assert tuple(evaluate(size, sizes) for size in dims(value)) == array.shape


def split_each_dimension(model, feeds=None, *, devices=2, tolerance=1e-5, **sizes):
    """Check every split against onnxruntime. Returns `name:axis` for those that gather nothing."""
    feeds = {**random_feeds(model, **sizes), **(feeds or {})}
    assert_true_shapes(model, feeds, **sizes)
    shapes = {name: array.shape for name, array in feeds.items()}
    shapes |= {weight.name: weight.dims for weight in model.graph.initializer}
    free = set()
    for name, shape in shapes.items():
        for axis in (axis for axis, size in enumerate(shape) if size > 1):
            spec = ", ".join("tp" if index == axis else "?" for index in range(len(shape)))
            options = {"mesh": {"tp": devices}, "shard": {name: spec}}
            parts = assert_same_when_split(model, feeds, tolerance=tolerance, **options)
            if not {"all_gather", "all_to_all"} & {step.kind for step in parts.collectives}:
                free.add(f"{name}:{axis}")
    return free


def largest_share(parts, model):
    """The part of a ModelProto's weight bytes that the fullest device holds."""
    total = sum(len(weight.raw_data) for weight in model.graph.initializer)
    return max(device.weight_bytes for device in parts.summary.devices) / total
