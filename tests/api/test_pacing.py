import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnx
import pytest

import shardwright as sw
from models import tiny
from shardwright.api.pacing import rare_collections


def open_files():
    return len(list(Path("/proc/self/fd").iterdir()))


@pytest.mark.parametrize("threads", [1, 4])
def test_models_that_were_dropped_do_not_pile_up_open_files(threads, tmp_path):
    onnx.save(tiny.transformer(1, 32), path := tmp_path / "model.onnx")
    before = open_files()
    with ThreadPoolExecutor(threads) as pool:
        counts = pool.map(lambda _: sw.load(path) and open_files(), range(600))
        assert max(counts) - before < 300


def test_large_cycles_that_were_dropped_are_collected():
    class Graph(list):
        pass

    calls, made = 2 * len(gc.get_objects()) // 200_000 + 8, []
    for _ in range(calls):
        with rare_collections():
            graph = Graph([] for _ in range(200_000))
            graph.append(graph)
            made.append(weakref.ref(graph))
    assert made[0]() is None


def test_calls_that_overlap_in_threads_leave_the_usual_pace():
    usual, entered, left = gc.get_threshold(), threading.Event(), threading.Event()

    def later():
        with rare_collections():
            entered.set()
            left.wait()

    with rare_collections():
        (thread := threading.Thread(target=later)).start()
        entered.wait()
    left.set()
    thread.join()
    assert gc.get_threshold() == usual
