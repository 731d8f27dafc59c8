"""Batching a whole model: its new inputs and outputs, and the walk between them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from shardwright.errors import ShardwrightError
from shardwright.graph import editing
from shardwright.graph.builder import Builder
from shardwright.graph.names import Names
from shardwright.graph.values import (
    DECLARED,
    SHARDING,
    describe,
    dims,
    ranked,
    shape_of,
    sharding_of,
)
from shardwright.rules.batching.examples import Examples, Held
from shardwright.rules.batching.walking import Walk
from shardwright.sharding import sizes as sz
from shardwright.sharding.layout import WHOLE
from shardwright.sharding.tensor import Sharding

OLDEST_OPSET = 14
"""Batched forms need GatherND's `batch_dims`, Softmax on one axis, and Reshape's `allowzero`."""


@dataclass(frozen=True)
class Batched:
    """How the inputs and outputs of a batched model hold its examples, and what it cost."""

    inputs: dict[str, int | None]
    outputs: dict[str, int | None]
    """For each, the axis that was freed, or None for a new first one."""
    frozen_at: int
    """How many examples the source takes at once."""
    looped: dict[str, int]
    """How many nodes of each op run one example at a time."""
    ragged: list[str]
    """The outputs whose shapes depend on the data, and so must happen to agree within a batch."""


def add_batch(model: ir.Model, inputs: Sequence[ir.Value], axis: int | None, name: str) -> Batched:
    """Batch a model without functions, whose shapes are inferred, in place."""
    graph, size = model.graph, sz.symbol(name)
    _check_tensors([*inputs, *graph.outputs])
    for value in graph.outputs:
        if value.is_graph_input() and value not in inputs:
            raise ShardwrightError(f"the input {value.name} is an output too. Batch it as well.")
    axes, frozen_at = _input_axes(inputs, axis)
    op = Builder(model.opset_imports, Names.of(model))
    entering = {value: _input(value, along, size) for value, along in axes.items()}
    first, along = entering[inputs[0]], axes[inputs[0]] or 0
    count = op.Slice(op.Shape(first), [along], [along + 1])
    # A model that is frozen at several examples runs on groups of as many, the last one filled up.
    groups = count if frozen_at == 1 else op.Div(op.Add(count, frozen_at - 1), frozen_at)
    examples = Examples(op, (size + frozen_at - 1) // frozen_at, groups)
    for value, new in entering.items():
        if frozen_at > 1:
            new = op.Gather(new, _filled_up(count, op.Mul(groups, frozen_at), op), axis=axes[value])
        examples[value] = Held(new, axes[value])
    walk = Walk(graph, examples)
    _prepend(graph, op.take())
    walk.run()

    sources = list(graph.outputs)
    output_axes = {value: _output_axis(value, axis, frozen_at, examples) for value in sources}
    leaving: dict[ir.Value, ir.Value] = {}
    for value, own in output_axes.items():
        new = examples.stacked(value) if own is None else examples.merged(value, own)
        new = op.Slice(new, [0], count, [own]) if frozen_at > 1 else new
        if value in entering and output_axes[value] == axes[value]:
            new = entering[value]
        elif new.producer() is None or new in leaving.values():
            new = op.Identity(new)
        leaving[value] = new
    graph.extend(op.take())
    if op.opset != model.opset_imports[""]:
        raise ShardwrightError(f"batching this model needs opset {op.opset}. Convert it first.")
    record = Batched(
        {value.name or "": own for value, own in axes.items()},
        {value.name or "": own for value, own in output_axes.items()},
        frozen_at,
        dict(walk.looped.most_common()),
        [value.name or "" for value in walk.ragged],
    )
    _pass_on_names(examples, {v: Held(new, output_axes[v]) for v, new in leaving.items()})
    for ports, news in ((graph.inputs, entering), (graph.outputs, leaving)):
        for index, value in enumerate(list(ports)):
            ports[index] = news.get(value, value)
    for value, new in leaving.items():
        new.shape = _batched_shape(value, output_axes[value], size)
    editing.remove_dead_code(graph)
    return record


def _prepend(graph: ir.Graph, nodes: list[ir.Node]) -> None:
    if len(graph):
        graph.insert_before(graph[0], nodes)
    else:
        graph.extend(nodes)


def _check_tensors(values: Sequence[ir.Value]) -> None:
    for value in values:
        if value.type is not None and type(value.type) is not ir.TensorType:
            raise ShardwrightError(
                f"{value.name} is {describe(value)}, and only tensors can be stacked. Cut it off "
                "with `shardwright extract`."
            )
        if value.is_graph_input() and dims(value) is None:
            raise ShardwrightError(f"the input {value.name} has no rank. Declare its shape.")


def _input_axes(
    inputs: Sequence[ir.Value], axis: int | None
) -> tuple[dict[ir.Value, int | None], int]:
    if axis is None:
        return dict.fromkeys(inputs), 1
    axes: dict[ir.Value, int | None] = {}
    frozen_at = 0
    for value in inputs:
        sizes, about = ranked(value), f"{value.name} is {describe(value)}"
        if not -len(sizes) <= axis < len(sizes):
            raise ShardwrightError(f"{about}, with no axis {axis}. Name the others with --input.")
        if not isinstance(size := sizes[axis], int) or not size:
            raise ShardwrightError(
                f"{about}: its axis {axis} is not frozen at a number of examples. Leave out "
                "--existing-axis to add a new dimension, or name other inputs with --input."
            )
        if frozen_at not in (0, size):
            raise ShardwrightError(
                f"{about}, but {inputs[0].name} has {frozen_at} on axis {axis}. Name the inputs "
                "that hold the examples with --input."
            )
        axes[value], frozen_at = axis % len(sizes), size
    return axes, frozen_at


def _batched_shape(value: ir.Value, axis: int | None, size: sz.Size) -> ir.Shape | None:
    if (shape := value.meta.get(DECLARED) if value.shape is None else value.shape) is None:
        return None
    labelled = list(shape)
    labelled[axis or 0 : 0 if axis is None else axis + 1] = shape_of([size])
    return ir.Shape(labelled)


def _input(old: ir.Value, axis: int | None, size: sz.Size) -> ir.Value:
    new = ir.Value(type=old.type, shape=_batched_shape(old, axis, size))
    _take_over(Held(new, axis), old)
    return new


def _filled_up(count: ir.Value, total: ir.Value, op: Builder) -> ir.Value:
    """`total` positions: each of `count`, and then the last one again and again."""
    return op.Min(op.Range(0, op.Squeeze(total, axes=[0]), 1), op.Sub(count, 1))


def _output_axis(
    value: ir.Value, axis: int | None, frozen_at: int, examples: Examples
) -> int | None:
    """The axis that the inputs free; failing that, the one to which the ops moved the examples."""
    if axis is None:
        return None
    sizes = dims(value) or ()
    fitting = [d for d, size in enumerate(sizes) if size == frozen_at]
    named = axis + len(sizes) if axis < 0 else axis
    for candidate in (named, examples[value].axis if value in examples else None, *fitting):
        if candidate in fitting:
            return candidate
    if frozen_at > 1:
        raise ShardwrightError(
            f"the output {value.name} is {describe(value)}, with no axis for the {frozen_at} "
            "examples that the model takes. Export it for one example, or cut that output off."
        )
    return None


def _pass_on_names(examples: Examples, outputs: dict[ir.Value, Held]) -> None:
    """Give each value's name to the tensor that holds its examples, an output's first."""
    named: set[ir.Value] = set()
    for old, held in (*outputs.items(), *((v, held) for v, held in examples if v not in outputs)):
        if held.tensor in named or held.tensor.producer() is None or old.is_graph_input():
            continue
        named.add(held.tensor)
        _take_over(held, old)
        if old not in examples:  # The source's value lives on, as what the examples share.
            old.name = examples.op.names.fresh(f"{old.name}.shared")


def _take_over(held: Held, old: ir.Value) -> None:
    new, axis = held
    new.name, new.doc_string, new.type = old.name, old.doc_string, new.type or old.type
    new.metadata_props.update(old.metadata_props)
    if (sharding := sharding_of(old)) is None or sharding.unreduced:
        return
    if axis is None:
        opened = frozenset({0, *(d + 1 for d in sharding.open)})
        new.meta[SHARDING] = Sharding((WHOLE, *sharding.dims), opened)
    elif not sharding.dims[axis]:
        new.meta[SHARDING] = Sharding(sharding.dims, sharding.open | {axis})
