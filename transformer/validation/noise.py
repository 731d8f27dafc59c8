"""Measuring how far rounding alone moves the values of a model, by shaking their last bits."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from shardwright.validation.comparing import (
    SINGLE,
    Tolerance,
    compare,
    epsilon_of,
    is_float,
    scale_of,
    tensors_in,
    widened,
)
from shardwright.validation.excerpts import GIVEN
from shardwright.validation.sessions import RunFailed, Values

MARGIN = 4
"""How many times the largest movement seen is put down to rounding."""
TRIALS = 8

_ALWAYS_FLOAT = {
    *("Softmax", "LogSoftmax", "Sqrt", "Exp", "Log", "Tanh", "Sigmoid", "Erf", "Gelu", "Softplus"),
    *("Sin", "Cos", "Reciprocal", "Conv", "ConvTranspose", "LSTM", "GRU", "RNN", "Attention"),
}
_SUMS = {
    *("MatMul", "Gemm", "Einsum", "Conv", "ConvTranspose", "CumSum", "AveragePool", "DFT", "STFT"),
    *("GlobalAveragePool", "ReduceSum", "ReduceMean", "ReduceL1", "ReduceL2", "ReduceProd"),
    *("ReduceSumSquare", "ReduceLogSum", "ReduceLogSumExp", "Sum", "Mean", "Det", "Resize"),
}
_ROUNDS = _ALWAYS_FLOAT | _SUMS | {"Add", "Sub", "Mul", "Div", "Pow", "Tan", "If", "Loop", "Scan"}
_MOST_NODES = 4000
"""In a larger graph only a sample is shaken, and harder, since each costs ten more nodes."""
_FREQUENCY = "::frequency"
_TYPES = ("float16", "float32", "float64")


@dataclass(frozen=True)
class Movement:
    """How far a value moved."""

    largest: float = 0.0
    count: int = 0
    """Of the elements that changed."""

    def __or__(self, other: Movement) -> Movement:
        return Movement(max(self.largest, other.largest), max(self.count, other.count))


def movement(shaken: Any, steady: Any) -> Movement:
    """The difference between two values, where both are finite and of one shape."""
    total = Movement()
    for got, want in zip(tensors_in(shaken), tensors_in(steady), strict=False):
        if got.shape == want.shape and want.dtype.kind not in "OUS":
            with np.errstate(all="ignore"):
                errors = np.nan_to_num(np.abs(widened(got) - widened(want)), posinf=0)
                # What a mask's sentinel does says nothing about the elements beside it.
                errors = np.where(
                    np.abs(widened(want)) <= 2 * scale_of(want) if is_float(want.dtype) else True,
                    errors,
                    0,
                )
            total |= Movement(float(errors.max(initial=0)), int(np.count_nonzero(errors)))
    return total


def movements(run: Callable[[], Values], steady: Values) -> Iterator[dict[str, Movement]]:
    """After each shaken run, the most that each value has moved so far."""
    moved = dict.fromkeys(steady, Movement())
    for _ in range(TRIALS):
        try:
            shaken = run()
        except RunFailed:
            return
        moved = {
            name: most | movement(shaken.get(name), steady[name]) for name, most in moved.items()
        }
        yield moved


def amplitude(epsilon: float, *, is_sum: bool) -> float:
    """The relative error that one op may make. Narrow types add up in float32, and round once."""
    return epsilon / 2 if epsilon > SINGLE else epsilon * (16 if is_sum else 4)


def shaken_feeds(feeds: Values, epsilon: float, rng: np.random.Generator) -> Values:
    """Inputs with their last bits changed: all that can be done to a model that is not on view."""

    def shaken(value: Any) -> Any:
        if not isinstance(value, np.ndarray) or not is_float(value.dtype):
            return value
        size = amplitude(max(epsilon, epsilon_of(value.dtype)), is_sum=True)
        wide = widened(value)
        factors = 1 + size * rng.uniform(-1, 1, value.shape) * (wide != np.round(wide))
        return np.asarray(wide * factors).astype(value.dtype)

    return {name: shaken(value) for name, value in feeds.items()}


class Shaker:
    """Edits a model so that each op that rounds is off by a random few last bits on every run."""

    def __init__(self, dtypes: Mapping[str, np.dtype[Any]], epsilon: float) -> None:
        self._dtypes = {name: dtype for name, dtype in dtypes.items() if dtype.name in _TYPES}
        self._epsilon, self._serial = epsilon, itertools.count(1)
        kinds = set(self._dtypes.values())
        self._usual = kinds.pop() if len(kinds) == 1 else None
        self._stride = 1
        self._can_select, self._rng = True, np.random.default_rng(0)
        self._constants: dict[float, str] = {}

    def __call__(self, model: onnx.ModelProto) -> None:
        versions = {entry.domain: entry.version for entry in model.opset_import}
        self._can_select = versions.setdefault("", 9) >= 9
        if "" not in (entry.domain for entry in model.opset_import):
            model.opset_import.add(domain="", version=9)
        self._constants = {}
        self._stride = len(model.graph.node) // _MOST_NODES + 1
        self._shake_graph(model.graph, nested=False)
        model.graph.input.append(helper.make_tensor_value_info(_FREQUENCY, TensorProto.FLOAT, []))
        for number, name in self._constants.items():
            model.graph.initializer.append(
                helper.make_tensor(name, TensorProto.FLOAT, [], [number])
            )

    def feeds(self, feeds: Values) -> Values:
        """The inputs of the edited model, with other noise on each call."""
        return feeds | {_FREQUENCY: np.array(self._rng.uniform(500, 1000), np.float32)}

    def _constant(self, number: float) -> str:
        return self._constants.setdefault(number, self._fresh())

    def _shake_graph(self, graph: onnx.GraphProto, *, nested: bool) -> None:
        nodes: list[onnx.NodeProto] = []
        for node in graph.node:
            if self._stride > 1 and self._rng.integers(self._stride):
                nodes.append(node)
                continue
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    self._shake_graph(attribute.g, nested=True)
            is_norm = "Norm" in node.op_type
            is_sum = is_norm or node.op_type in _SUMS or bool(node.domain)
            # Where terms cancel, a sum's error follows the size of the terms and not its own.
            if (is_norm or node.op_type in _SUMS) and (
                dtype := self._dtypes.get(node.input[0].removesuffix(GIVEN))
            ):
                steady, node.input[0] = node.input[0], self._fresh()
                nodes += self._shake(steady, node.input[0], dtype, is_sum)
            nodes.append(node)
            if not is_sum and node.op_type not in _ROUNDS:
                continue
            for index, name in enumerate(node.output):
                dtype = self._dtypes.get(name)
                if nested and index == 0 and name and (is_norm or node.op_type in _ALWAYS_FLOAT):
                    dtype = self._usual
                if dtype is not None:
                    node.output[index] = self._fresh()
                    nodes += self._shake(node.output[index], name, dtype, is_sum)
        copies = [onnx.NodeProto.FromString(node.SerializeToString()) for node in nodes]
        del graph.node[:]
        graph.node.extend(copies)

    def _fresh(self) -> str:
        return f"::noise{next(self._serial)}"

    def _shake(
        self, source: str, result: str, dtype: np.dtype[Any], is_sum: bool
    ) -> list[onnx.NodeProto]:
        nodes: list[onnx.NodeProto] = []

        def op(kind: str, *inputs: str, **attributes: Any) -> str:
            nodes.append(helper.make_node(kind, inputs, [self._fresh()], **attributes))
            return str(nodes[-1].output[0])

        def cast(name: str, to: np.dtype[Any], have: np.dtype[Any]) -> str:
            return name if to == have else op("Cast", name, to=helper.np_dtype_to_tensor_dtype(to))

        single = np.dtype(np.float32)
        working = single if dtype == np.float16 else dtype
        size = amplitude(max(self._epsilon, epsilon_of(dtype)), is_sum=is_sum) * self._stride**0.5
        value = cast(source, working, dtype)
        # A hash of each element stands for a random draw, for which some opsets have no kernel.
        magnitude = op("Abs", cast(value, single, working))
        if not self._can_select:
            magnitude = op("Add", magnitude, self._constant(1e-37))
        wave = op("Sin", op("Mul", op("Log", magnitude), _FREQUENCY))
        error = cast(op("Mul", wave, self._constant(size)), working, single)
        shaken = op("Add", value, op("Mul", value, error))
        if self._can_select:  # Whole numbers are exact, and may be counts; so are infinities.
            shaken = op("Where", op("Greater", value, op("Floor", value)), shaken, value)
        cast(shaken, dtype, working)
        nodes[-1].output[0] = result
        return nodes


def explains(moved: Movement, actual: Any, expected: Any, tolerance: Tolerance) -> bool:
    """Whether a value is within its tolerance, or as near as shaking leaves the reference's."""
    slack = max(tolerance.slack, MARGIN * moved.largest)
    result = compare("", actual, expected, replace(tolerance, slack=slack))
    if result.passed or result.max_abs_error is None or result.tolerance or not moved.count:
        return result.passed
    # Integers, of which rounding flips a few.
    error = movement(actual, expected)
    return error.count <= MARGIN * moved.count and error.largest <= 2 * moved.largest
