"""Opening devices side by side."""

import subprocess
import sys
import threading
import time

import pytest

import shardwright as sw
from models import tiny
from shardwright.runtime.threads import opened


def test_devices_come_back_in_order():
    assert opened(lambda index, check: index, 7, 3) == list(range(7))


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_failure_stops_the_others_at_their_next_step(error):
    begun, steps, worker = threading.Event(), [], []

    def device(index, check):
        if index == 0:
            begun.wait()
            raise error
        worker.append(threading.current_thread())
        for step in range(5000):
            begun.set()
            check()
            steps.append(step)
            time.sleep(0.001)

    with pytest.raises(error):
        opened(device, 2, 2)
    worker[0].join()
    assert len(steps) < 5000


def test_the_error_is_the_first_devices_even_if_it_comes_last():
    def device(index, check):
        time.sleep(0.05 * (index == 0))
        check()
        raise ValueError(index)

    with pytest.raises(ValueError, match="0"):
        opened(device, 4, 4)


def test_a_thread_can_open_a_session_after_the_main_one_has_returned(tmp_path):
    sw.partition(tiny.transformer(1), devices=2).save(tmp_path / "out")
    script = """
import sys, threading, shardwright as sw
def serve(Session):
    threading.main_thread().join()
    print(len(Session(sys.argv[1]).get_inputs()))
threading.Thread(target=serve, args=[sw.Session]).start()
"""
    line = [sys.executable, "-c", script, tmp_path / "out"]
    assert subprocess.run(line, capture_output=True, text=True, check=True).stdout == "2\n"
