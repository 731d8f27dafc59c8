import gc
import threading
from pathlib import Path

import onnx

import shardwright as sw
from models import tiny
from shardwright.api.pacing import rare_collections


def open_files():
    return len(list(Path("/proc/self/fd").iterdir()))


def test_models_that_were_dropped_do_not_pile_up_open_files(tmp_path):
    onnx.save(tiny.transformer(1, 32), path := tmp_path / "model.onnx")
    gc.collect()
    before, most = open_files(), 0
    for _ in range(400):
        sw.load(path)
        most = max(most, open_files())
    assert most - before < 300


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
