"""`setup` and `doctor`. The download itself is run by `make test`, on a machine that needs it."""

import shutil
import subprocess
from pathlib import Path

import pytest
from click.testing import CliRunner

from decamp import debian, doctor, programs
from decamp.cli import cli
from decamp.errors import DecampError
from decamp.events.model import Gpu
from support.programs import program


@pytest.fixture
def bare(tmp_path, monkeypatch):
    """A machine whose only programs are in the folder that this returns."""
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(programs, "_SYSTEM_FOLDERS", ())
    return tmp_path


def script(path, says):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\necho '{says}'\n")
    path.chmod(0o755)


def test_setup_leaves_current_programs_alone(bare):
    script(bare / "criu", "Version: 4.10")
    script(bare / "nats-server", "nats-server: v2.12.7")
    result = CliRunner().invoke(cli, ["setup"], catch_exceptions=False)
    assert (result.exit_code, result.stderr) == (0, "")
    assert f"criu 4.10 at {bare}/criu" in result.stdout
    assert not (bare / "data").exists()


def test_without_apt_setup_says_what_to_install(bare):
    script(bare / "criu", "Version: 3.17.1")
    script(bare / "nats-server", "nats-server: v2.12.7")
    with pytest.raises(DecampError, match=r"no apt\nInstall criu 4\.2 or newer"):
        CliRunner().invoke(cli, ["setup"], catch_exceptions=False)


def test_the_tools_folder_comes_before_an_old_system_copy(bare):
    script(bare / "criu", "Version: 3.17.1")
    script(bare / "data/decamp/tools/bin/criu", "Version: 4.2.1")
    assert programs.find(programs.CRIU).version == "4.2.1"


def test_only_debians_main_archive_counts_as_a_mirror(bare, monkeypatch):
    monkeypatch.setattr(debian, "_KEYRING", bare)
    others = "main file:/m/debian-security/\nstable file:/docker/debian/\nmain file:/m/ubuntu/"
    script(bare / "apt-get", f"{others}\nmain file:/m/debian/\nmain file:/m/debian/")
    assert debian._mirrors() == ["file:/m/debian/"]
    script(bare / "apt-get", others)
    with pytest.raises(DecampError, match="no Debian mirror"):
        debian._mirrors()


def test_a_program_that_needs_other_libraries_takes_them_along(tmp_path):
    root = tmp_path / "root"
    libraries, built = root / "usr/lib/any-linux-gnu", root / "usr/sbin/tool"
    libraries.mkdir(parents=True)
    built.parent.mkdir()
    (tmp_path / "lib.c").write_text('const char *version(void) { return "4.2"; }')
    (tmp_path / "main.c").write_text(
        "int puts(const char *); const char *version(void); int main() { puts(version()); }"
    )
    gcc = program("gcc")
    shared = ["-shared", "-fPIC", "-o", libraries / "libnew.so"]
    subprocess.run([gcc, tmp_path / "lib.c", *shared], check=True)
    subprocess.run([gcc, tmp_path / "main.c", f"-L{libraries}", "-lnew", "-o", built], check=True)
    mapped = Path("/proc/self/maps").read_text().split()
    shutil.copy(next(path for path in mapped if "/ld-" in path), libraries)

    entry = debian._bundle("tool", root, tmp_path / "bundle")
    shutil.rmtree(root)
    moved = (tmp_path / "bundle").rename(tmp_path / "else where")
    assert programs.version_of(moved / entry) == "4.2"


def test_doctor_fails_on_a_machine_that_can_do_nothing(bare):
    result = CliRunner().invoke(cli, ["doctor"], catch_exceptions=False)
    assert result.exit_code == 1
    assert "decamp setup" in result.stdout
    assert "only jobs that save themselves" in result.stdout


@pytest.mark.parametrize(
    ("driver", "mig", "host_free", "huge", "limits"),
    [
        ("580.178.04", False, 100, "always [madvise] never", []),
        ("570.86", False, 100, "[always] madvise never", ["driver"]),
        ("550.54", True, 10, "always madvise [never]", ["gpu", "driver", "memory", "huge pages"]),
    ],
)
def test_doctor_names_a_gpu_nodes_limits(
    driver, mig, host_free, huge, limits, monkeypatch, tmp_path
):
    (setting := tmp_path / "enabled").write_text(huge)
    monkeypatch.setattr(doctor, "_HUGE_PAGES", setting)
    card = Gpu(uuid="GPU-1", chip="H100", memory=80, mig=mig)
    monkeypatch.setattr(doctor.inventory, "read_gpus", lambda: (driver, (card,)))
    found = [each.about for each in doctor.examine_gpus(host_free) if each.verdict != "ok"]
    assert found == limits
