"""Freezing and renaming a model's symbolic dimensions."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from numbers import Integral

import onnx_ir as ir

from shardwright.errors import ShardwrightError, nearest
from shardwright.formats.annotations.fitting import substitute_sizes
from shardwright.graph.shapes.inference import infer_shapes
from shardwright.graph.values import dims, written_shape
from shardwright.rewriting.driver import apply_rules
from shardwright.rules.simplify import SHAPE_RULES
from shardwright.sharding import sizes as sz

_WORD = re.compile(r"[^\W\d][\w.]*")


def change_dims(model: ir.Model, fixed: Mapping[str, int], renamed: Mapping[str, str]) -> None:
    """Give dimensions of a model with inferred shapes a size or another name.

    Both use the names that the model has now. An input's nameless dimension answers to `NAME_AXIS`.
    The shape arithmetic that the sizes settle is folded.
    """
    graph = model.graph
    on_inputs = [name for value in graph.inputs for name in _symbols(value) if name]
    on_outputs = [
        d for value in graph.outputs for d in written_shape(value) or () if isinstance(d, str)
    ]
    _check(fixed, renamed, on_inputs, on_outputs)
    changes: dict[str, int | str] = {**{name: int(n) for name, n in fixed.items()}, **renamed}

    def changed(label: int | str | None) -> int | str | None:
        if not isinstance(label, str):
            return label
        if label in changes:
            return changes[label]
        text = _WORD.sub(lambda word: str(changes.get(word[0], word[0])), label)
        return label if text == label else _evaluated(text)

    for value in graph.inputs:
        if (labels := written_shape(value)) is not None and value.shape is not None:
            pairs = zip(_symbols(value), labels, strict=True)
            value.shape = ir.Shape([changed(s if s in changes else label) for s, label in pairs])
    for value in graph.outputs:
        if (labels := written_shape(value)) is not None and not value.is_graph_input():
            value.shape = ir.Shape([changed(label) for label in labels])
    substitute_sizes(
        model, {k: sz.symbol(v) if isinstance(v, str) else v for k, v in changes.items()}
    )
    infer_shapes(model)
    # A branch that is taken, or a folded Reshape target, can settle more sizes.
    while fixed and apply_rules(model, SHAPE_RULES):
        infer_shapes(model)


def restore_output_sizes(
    model: ir.Model, declared: Sequence[Sequence[int | str | None] | None], fixed: Mapping[str, int]
) -> None:
    """Where an output's size cannot be inferred, state the number that the source gives it.

    Call this last: a declared size may be stale, so nothing should be derived from it.
    """
    for value, labels in zip(model.graph.outputs, declared, strict=False):
        sizes = dims(value)
        if sizes is None or labels is None or value.shape is None or len(sizes) != len(labels):
            continue
        stated = [fixed.get(label) if isinstance(label, str) else label for label in labels]
        value.shape = ir.Shape(
            [
                dim if number is None or number < 0 or sz.is_known(size) else int(number)
                for size, dim, number in zip(sizes, value.shape, stated, strict=True)
            ]
        )


def _symbols(value: ir.Value) -> list[str | None]:
    return [sz.symbol_name(size) for size in dims(value) or [0] * len(value.shape or ())]


def _evaluated(text: str) -> int | str:
    """A label such as `past + seq` is a number once all its names are."""
    try:
        size = sz.parse_size(text)
    except ShardwrightError:
        return text
    return size if isinstance(size, int) and size >= 0 else text


def _check(
    fixed: Mapping[str, int], renamed: Mapping[str, str], inputs: list[str], outputs: list[str]
) -> None:
    problems = []
    for name, size in fixed.items():
        if name in outputs and name not in inputs:
            problems.append(
                f"--fix-dim: only an output has the dimension {name!r}, and the inputs decide its "
                f"size. Fix theirs. {nearest('', inputs)}"
            )
        elif name not in inputs:
            problems.append(f"--fix-dim: there is no dimension {name!r}. {nearest(name, inputs)}")
        elif not isinstance(size, Integral) or not 0 <= size < 2**62:
            problems.append(f"--fix-dim: {name!r} cannot be {size!r}. Give a size of 0 or more.")
    for old, new in renamed.items():
        if old not in (known := [*inputs, *outputs]):
            problems.append(f"--rename-dim: there is no dimension {old!r}. {nearest(old, known)}")
        elif old in fixed:
            problems.append(f"{old!r} is both fixed and renamed. Choose one.")
        elif not isinstance(new, str) or not re.search(r"[^\W\d]", new):
            problems.append(
                f"--rename-dim: {new!r} is not a name. To give {old!r} a size, use --fix-dim."
            )
    if problems:
        raise ShardwrightError("\n".join(problems))
