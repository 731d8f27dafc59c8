"""Starting processes: under limits, or under mpiexec on the loopback interface only."""

import os
import subprocess
import sys
from pathlib import Path

BIN = Path(sys.executable).parent
SHARDWRIGHT = BIN / "shardwright"


def mpiexec(ranks, *command, timeout=120, cwd=None):
    """Run a command on that many ranks. A hang fails the test."""
    launcher = [BIN / "mpiexec", "-hosts", "127.0.0.1", "-iface", "lo", "-n", ranks]
    return subprocess.run(
        [str(word) for word in (*launcher, *command)],
        env={**os.environ, "UCX_TLS": "self,sm", "FI_PROVIDER": "shm"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=timeout,
        cwd=cwd,
        check=False,
    )


def python_on_ranks(ranks, script, *arguments, **options):
    """Run Python source on that many ranks."""
    return mpiexec(ranks, sys.executable, "-c", script, *arguments, **options)


def limited(limits, *command, cwd=None):
    """Run a command under these options of `ulimit`."""
    line = ["bash", "-c", f'ulimit {limits} && exec "$@"', "limited", *map(str, command)]
    return subprocess.run(line, cwd=cwd, capture_output=True, text=True, check=False)
