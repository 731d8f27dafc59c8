"""The manual's examples run, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.ranks import BIN

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.M | re.S
    )


@pytest.mark.parametrize("page", ["splitting.md", "plans.md", "planning.md", "python.md"])
def test_a_pages_examples_run_in_order(page, tmp_path):
    environment = {**os.environ, "PATH": f"{BIN}:{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}
    environment |= {"UCX_TLS": "self,sm", "FI_PROVIDER": "shm"}
    (tmp_path / "plan.toml").write_text("".join(blocks(page, "toml")))
    shell = "".join(blocks(page, "sh")).replace("mpiexec", "mpiexec -hosts 127.0.0.1 -iface lo")
    for line in (["bash", "-ec", shell], [sys.executable, "-c", "".join(blocks(page, "python"))]):
        done = subprocess.run(line, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    assert (tmp_path / "out" / "manifest.json").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([\w./-]+)(?:#[\w-]*)?\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
