"""Batches each of the ONNX standard's one-node tests, and compares with stacked calls.

python -m tests.rules.batching_sweep [OP...]
"""

import sys
from collections import Counter

import numpy as np

import shardwright as sw
from shardwright.api.batching import batch_with_record
from shardwright.formats.onnx_writer import to_proto
from tests.ops.node_tests import agree, all_cases, session


def _varied(array, turn):
    """Another example, which is valid if this one is."""
    if array.dtype.kind != "f" or not turn:
        return array
    return np.asarray(np.roll(array, turn) * (1 - 0.1 * turn), array.dtype).reshape(array.shape)


def outcome(case, names):
    """How batching those inputs went; None if the stacked calls cannot be made."""
    calls = [case.feeds | {n: _varied(case.feeds[n], turn) for n in names} for turn in range(3)]
    try:
        source = session(case.model)
        expected = [
            np.stack(each) for each in zip(*(source.run(None, c) for c in calls), strict=True)
        ]
    except Exception:
        return None
    try:
        record = batch_with_record(case.model, names)
    except sw.ShardwrightError:
        return "refused"
    if record.is_random:
        return None
    feeds = case.feeds | {name: np.stack([call[name] for call in calls]) for name in names}
    try:
        actual = session(to_proto(record.model)).run(None, feeds)
    except Exception as error:
        return f"failed: {error}"
    if not agree(actual, expected):
        return "failed: the outputs differ"
    return "looped" if record.batched.looped else "at once"


def sweep(ops=()):
    """For each case and choice of inputs (the first, the last, all): its name and its outcome."""
    for case in all_cases(ops):
        names = list(case.feeds)
        tensors = all(isinstance(x, np.ndarray) for x in (*case.feeds.values(), *case.outputs))
        if case.op and names and tensors:
            for chosen in dict.fromkeys([(names[0],), (names[-1],), tuple(names)]):
                if result := outcome(case, chosen):
                    yield f"{case.name} ({case.form}; {', '.join(chosen)})", result


if __name__ == "__main__":
    totals = Counter()
    for name, result in sweep(sys.argv[1:]):
        totals[result.partition(":")[0]] += 1
        if result not in ("looped", "at once"):
            print(name, result[:300], flush=True)
    print(dict(totals))
