"""Raises the ONNX standard's node tests, and runs them under XLA.

python -m tests.rules.stablehlo.from_onnx.standard_cases [WORD...]
"""

import sys
from collections import Counter
from dataclasses import replace

import onnx

import shardwright as sw
from shardwright.formats.stablehlo.xla import XlaProgram
from shardwright.rules.stablehlo.raising import raise_to_stablehlo
from tests.rules.opsets.standard_cases import _agree, _plain, cases
from tests.support import reference

_MADE_OF_SETTINGS = ("Range", "ConstantOfShape")


def cases_of_ops():
    """The cases, without those that repeat one as its function body."""
    return [case for case in cases() if "_expanded" not in case.name]


def _raised(case, feeds):
    """The model with all its inputs, or else with its settings as constants, or the refusal."""
    settings = list(feeds)[0 if case.model.graph.node[0].op_type in _MADE_OF_SETTINGS else 1 :]
    for frozen in ([], settings) if settings else ([],):
        proto = onnx.ModelProto()
        proto.CopyFrom(case.model)
        for name in frozen:
            if hasattr(feeds[name], "dtype"):
                proto.graph.initializer.append(onnx.numpy_helper.from_array(feeds[name], name))
        try:
            model = sw.load(proto)
            raise_to_stablehlo(model, {})
        except sw.ShardwrightError as refusal:
            reason = str(refusal)
        else:
            return model
    return reason


def judge(case):
    """`right`, `wrong`, `refused` or `failed`, and the message of the last two.

    Where onnxruntime and the standard disagree, either is right.
    """
    inputs, expected = map(_plain, map(list, case.data_sets[0]))
    feeds = dict(zip([v.name for v in case.model.graph.input], inputs, strict=True))
    if isinstance(model := _raised(case, feeds), str):
        return "refused" if model.startswith("cannot ") else "failed", model
    try:
        results = list(XlaProgram(model).run(feeds).values())
    except sw.ShardwrightError as error:
        return "failed", str(error)
    if any(result.dtype.name == "bfloat16" for result in results):
        case = replace(case, rtol=max(case.rtol, 2**-6))  # as the standard's own runner does
    if _agree(results, expected, case):
        return "right", ""
    try:
        return "right" if _agree(results, reference(case.model, feeds), case) else "wrong", ""
    except Exception:
        return "wrong", ""


if __name__ == "__main__":
    counts = Counter()
    for case in cases_of_ops():
        if any(word in case.name for word in sys.argv[1:] or [""]):
            outcome, message = judge(case)
            counts[outcome] += 1
            if outcome != "right":
                print(outcome, case.name, " ".join(message.split("\n")[:2]), flush=True)
    print(dict(counts))
