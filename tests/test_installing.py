"""A new environment outside the checkout runs the main job. These download packages."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

from models import tiny
from tests.support import assert_close, reference

pytestmark = pytest.mark.real

ROOT = Path(__file__).parents[1]


def call(*line, cwd, code=0):
    environment = {**os.environ, "UCX_TLS": "self,sm", "FI_PROVIDER": "shm"}
    done = subprocess.run(
        [*map(str, line)], cwd=cwd, env=environment, capture_output=True, text=True
    )
    assert done.returncode == code, done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    home = tmp_path_factory.mktemp("wheel")
    call("git", "clone", ROOT, "source", cwd=home)
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", "./source", cwd=home)
    return next(home.glob("shardwright-*.whl"))


def test_the_wheel_has_one_package_with_its_types_and_licence(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0].split("-")[0] for name in names} == {"shardwright"}
    assert {"shardwright/py.typed", "shardwright/__init__.pyi"} <= set(names)
    assert any(name.endswith("LICENSE") for name in names)


@pytest.mark.parametrize("extras", ["", "[mpi,stablehlo]"])
@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.parametrize("version", ["3.11", "3.12", "3.13"])
def test_it_installs_and_runs_the_main_job(version, source, extras, wheel, tmp_path):
    if (python := shutil.which(f"python{version}")) is None or (uv := shutil.which("uv")) is None:
        pytest.skip(f"needs python{version} and uv on the PATH")
    url = wheel.as_uri() if source == "wheel" else f"git+{(wheel.parent / 'source').as_uri()}"
    call(uv, "venv", "--python", python, "env", cwd=tmp_path)
    call(uv, "pip", "install", "--python", "env", f"shardwright{extras} @ {url}", cwd=tmp_path)
    tool, feeds = tmp_path / "env" / "bin" / "shardwright", tiny.tokens(2, 5)
    onnx.save(tiny.transformer(), tmp_path / "model.onnx")
    np.savez(tmp_path / "in.npz", **feeds)
    assert call(tool, "--version", cwd=tmp_path).startswith("shardwright ")
    assert "--install-completion" in call(tool, "--help", cwd=tmp_path)
    call(tool, "partition", "model.onnx", "--devices", 2, "-o", "out", cwd=tmp_path)
    launcher = [tool.with_name("mpiexec"), "-hosts", "127.0.0.1", "-iface", "lo", "-n", 2]
    call(
        *launcher * bool(extras),
        tool,
        "run",
        "out",
        "--inputs",
        "in.npz",
        "-o",
        "out.npz",
        cwd=tmp_path,
    )
    assert_close([np.load(tmp_path / "out.npz")["logits"]], reference(tiny.transformer(), feeds))
    if not extras:
        (tmp_path / "model.mlir").write_text("module {}")
        assert "stablehlo" in call(tool, "inspect", "model.mlir", cwd=tmp_path, code=2)
    shutil.rmtree(tmp_path / "env")
