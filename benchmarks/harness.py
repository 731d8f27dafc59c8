"""Timing contenders side by side: interleaved, in rotating order, with the spread reported."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

BIN = Path(sys.executable).parent
SHARDWRIGHT = BIN / "shardwright"
MPIEXEC = [BIN / "mpiexec", "-hosts", "127.0.0.1", "-iface", "lo"]
ENVIRONMENT = {**os.environ, "UCX_TLS": "self,sm", "FI_PROVIDER": "shm"}


@dataclass
class Measured:
    """What a contender may return, to be counted in place of its wall time."""

    seconds: float
    peak_bytes: int = 0
    output: str = ""


@dataclass
class Timing:
    """One contender's runs."""

    runs: list[Measured] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return statistics.median(run.seconds for run in self.runs)

    @property
    def peak_bytes(self) -> int:
        return max(run.peak_bytes for run in self.runs)


# A child's peak memory starts from its parent's, so a small process stands between them.
_MEASURE = """
import os, subprocess, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(subprocess.Popen(sys.argv[2:]).pid, 0)
open(sys.argv[1], "w").write(f"{time.perf_counter() - start} {usage.ru_maxrss * 1024}")
sys.exit(os.waitstatus_to_exitcode(status))
"""


def command(*words: object, codes: tuple[int, ...] = (0,)) -> Measured:
    """Run a command, and measure its wall time and the peak memory of its largest process."""
    with tempfile.NamedTemporaryFile("r") as figures:
        line = [sys.executable, "-S", "-c", _MEASURE, figures.name, *map(str, words)]
        done = subprocess.run(line, env=ENVIRONMENT, capture_output=True, text=True, check=False)
        if done.returncode not in codes:
            raise RuntimeError(f"{words} exited with {done.returncode}:\n{done.stderr}")
        seconds, peak = figures.read().split()
    return Measured(float(seconds), int(peak), done.stdout)


def python(script: str, *arguments: object) -> Measured:
    """`command`, for Python source."""
    return command(sys.executable, "-c", script, *arguments)


def self_timed(measured: Measured) -> Measured:
    """A command's run, with the seconds that it printed last in place of its wall time."""
    return Measured(float(measured.output.split()[-1]), measured.peak_bytes)


def race(
    title: str,
    contenders: Mapping[str, Callable[[], object]],
    rounds: int = 5,
    between: Callable[[], object] = lambda: None,
) -> dict[str, Timing]:
    """Run each contender once a round, and print each beside the first. `between` is not timed."""
    names = list(contenders)
    timings = {name: Timing() for name in names}
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            between()
            start = time.perf_counter()
            outcome = contenders[name]()
            took = Measured(time.perf_counter() - start)
            timings[name].runs.append(outcome if isinstance(outcome, Measured) else took)
    print(f"\n{title}")
    first = timings[names[0]]
    for name, timing in timings.items():
        times = [run.seconds * 1000 for run in timing.runs]
        spread = f"({min(times):.1f} to {max(times):.1f})"
        ratio = timing.seconds / first.seconds
        memory = f"{timing.peak_bytes / 1e6:>8.0f} MB" if timing.peak_bytes else ""
        middle = timing.seconds * 1000
        print(f"  {name:<34}{middle:>10.1f} ms {spread:<24}{ratio:>6.2f} x{memory}", flush=True)
    return timings
