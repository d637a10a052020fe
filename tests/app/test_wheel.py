"""What gets installed. Nothing here uses the network."""

import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from support.programs import program

ROOT = Path(__file__).parents[2]
COMPILED = {
    "decamp/executors/cuda/libdecamp.abi3.so",
    "decamp/executors/pods/libcriu_plugin.abi3.so",
}
PARTS = {"app": "decamp"} | {
    part: f"decamp/{part}" for part in ("events", "executors", "policy", "rules", "simulator")
}


def build_wheel(folder, **env):
    """From a copy, since setuptools would reuse whatever an earlier build left behind."""
    built = shutil.ignore_patterns("__pycache__", "*.so")
    for part in PARTS:
        shutil.copytree(ROOT / part, folder / part, ignore=built)
    for file in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, folder)
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation"]
    done = subprocess.run(build, cwd=folder, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return zipfile.ZipFile(next(folder.glob("dist/*.whl")))


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    program("gcc")
    with build_wheel(tmp_path_factory.mktemp("wheel")) as archive:
        yield archive


def test_the_wheel_holds_all_of_decamp_and_nothing_beside_it(wheel):
    held = {name for name in wheel.namelist() if ".dist-info/" not in name}
    sources = {
        f"{package}/{file.relative_to(ROOT / part)}"
        for part, package in PARTS.items()
        for file in (ROOT / part).rglob("*")
        if file.suffix in (".py", ".yaml", ".typed", ".css", ".html", ".js", ".svg")
    }
    assert "decamp/rules/packs/default.yaml" in held
    assert {name for name in held if not name.endswith((".c", ".h", ".S"))} == sources | COMPILED


def test_without_a_compiler_the_wheel_lacks_only_what_is_compiled(wheel, tmp_path):
    with build_wheel(tmp_path, CC="no-such-compiler") as without:
        assert set(wheel.namelist()) - set(without.namelist()) == COMPILED


def test_the_demo_passes_from_the_wheel(wheel, tmp_path):
    program("nats-server")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    [site] = tmp_path.glob("venv/lib/python*/site-packages")
    wheel.extractall(site)
    # This lends it the dependencies, but not the hook that leads to the checkout.
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    done = subprocess.run(
        [tmp_path / "venv/bin/python", "-m", "decamp", "demo", "--cpu"],
        cwd=tmp_path,
        env={name: value for name, value in os.environ.items() if name != "PYTHONPATH"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "bit for bit" in done.stdout
