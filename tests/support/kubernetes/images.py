"""The images that pods can run. They are put together from this machine's files."""

import functools
import re
import shutil
import subprocess
import sys
from pathlib import Path

from decamp.folders import tools_folder
from support.kubernetes import contents, layers
from support.kubernetes.contents import PYTHON
from support.kubernetes.layers import Folder, Image, Link, layer
from support.kubernetes.tools import CHECKOUT
from support.programs import missing, program

PAUSE = "images.test/pause:test"
JOB = "images.test/job:test"
"""Busybox and Python. It runs as user 1000 in /home/job, and its entry point is `python3`."""
TORCH = "images.test/torch:test"
"""The same, with PyTorch, NumPy and Hugging Face's Trainer."""
NATS = "images.test/nats:test"
DECAMP = "images.test/decamp:test"

_PATH = "/usr/local/bin:/usr/local/sbin:/usr/sbin:/usr/bin:/sbin:/bin"
_RELEASE = "/opt/decamp/releases/image"
# These are Debian's own, because busybox's take other options.
_BASE_PROGRAMS = (
    *("sh", "bash", "cp", "env", "readlink", "rm", "tar"),
    *("mount", "umount", "nsenter", "setpriv", "unshare"),
)
_CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"  # No bucket can be opened without them.
_TRAINING = """
import numpy, torch, torch.distributed.run
from transformers import GPT2LMHeadModel, Trainer
model = torch.nn.Linear(1, 1)
model(torch.ones(1)).backward()
torch.optim.Adam(model.parameters()).step()
"""
_NATS_ENTRY = b"""#!/bin/sh
case ${1:--} in -*) exec nats-server "$@" ;; *) exec "$@" ;; esac
"""


def build(name):
    return {PAUSE: _pause, JOB: _job, TORCH: _torch, NATS: _nats, DECAMP: _decamp}[name]()


@functools.cache
def _busybox():
    return layer(contents.busybox())


@functools.cache
def _python():
    return layer(contents.python())


def _pause():
    command = ["/bin/sh", "-c", "trap 'exit 0' INT TERM; while :; do sleep 1000d & wait; done"]
    return Image(PAUSE, [_busybox()], {"Entrypoint": command, "User": "65535:65535"})


def _job(*variables):
    config = {"Entrypoint": ["python3"], "User": "1000:1000", "WorkingDir": "/home/job"}
    return Image(JOB, [_busybox(), _python()], config | {"Env": [f"PATH={_PATH}", *variables]})


@functools.cache
def _torch():
    files = contents.packages(["torch", "numpy", "transformers", "accelerate"], ".")
    files = {path: file for path, file in files.items() if not path.startswith("./torch/include/")}
    folder = layers.CACHE / layers.fingerprint(files)
    with layers.only_builder():
        if not folder.exists():
            shutil.rmtree(draft := folder.with_suffix(".draft"), ignore_errors=True)
            for path, file in files.items():
                (draft / path).parent.mkdir(parents=True, exist_ok=True)
                contents.link_or_copy(file.resolve(), draft / path)
            # This compiles the modules that training uses, which are a small part of all.
            subprocess.run([sys.executable, "-ESc", _TRAINING], cwd=draft, check=True)
            draft.rename(folder)
    job, at = _job("PYTHONPATH=/opt/torch"), "/opt/torch"
    top = layer({at: Folder(), "/etc/torch-files": folder.name.encode()})
    return Image(TORCH, [*job.layers, top], job.config, {at: folder})


def _nats():
    server = Path(program("nats-server")).resolve()
    server = server.with_name("nats-server")  # What is on PATH may be a script beside it.
    files = {
        **contents.libraries_of(server),
        "/usr/local/bin/nats-server": server,
        "/usr/local/bin/docker-entrypoint.sh": _NATS_ENTRY,
        "/etc/nats/nats-server.conf": b"port: 4222\nmonitor_port: 8222\n",
    }
    config = {
        "Entrypoint": ["docker-entrypoint.sh"],
        "Cmd": ["nats-server", "--config", "/etc/nats/nats-server.conf"],
        "Env": [f"PATH={_PATH}"],
    }
    return Image(NATS, [_busybox(), layer(files)], config)


def _decamp():
    site = f"{_RELEASE}/lib/{PYTHON}/site-packages"
    command = f"#!{_RELEASE}/bin/python3\nfrom decamp.cli import main\nraise SystemExit(main())\n"
    environment = {
        **contents.packages(contents.release_requirements(), site),
        **{
            f"{_RELEASE}/bin/{n}": Link(f"/usr/local/bin/{n}")
            for n in ("python", "python3", PYTHON)
        },
        f"{_RELEASE}/pyvenv.cfg": b"home = /usr/local/bin\ninclude-system-site-packages = false\n",
        f"{_RELEASE}/bin/decamp": command.encode(),
        "/opt/decamp/current": Link("releases/image"),
    }
    certificates = {_CERTIFICATES: Path(_CERTIFICATES)}
    base = layer(contents.programs(*_BASE_PROGRAMS) | _decamp_tools() | certificates)
    code = contents.decamp(site) | contents.tree(CHECKOUT / "deploy", f"{_RELEASE}/deploy")
    code["/usr/local/bin/decamp-launcher"] = contents.launcher()
    stack = [_busybox(), _python(), base, layer(environment), layer(code)]
    return Image(DECAMP, stack, _decamp_config())


def _decamp_tools():
    folder, at = tools_folder(), "/opt/decamp/tools"
    if not (folder / "bin/criu").exists():
        missing(f"CRIU is not in {folder}; `decamp setup` obtains it")
    links = {f"{at}/bin/{e.name}": e for e in (folder / "bin").iterdir() if e.is_symlink()}
    return contents.tree(folder, at) | {p: Link(str(e.readlink())) for p, e in links.items()}


def _decamp_config():
    """What the last stage of the Containerfile says."""
    stage = (CHECKOUT / "deploy/Containerfile").read_text().rpartition("\nFROM ")[2]
    said = dict(re.findall(r"^(ENV|USER|ENTRYPOINT) (.+)", stage, re.MULTILINE))
    return {
        "Env": said["ENV"].replace("$PATH", _PATH).split(),
        "User": said["USER"],
        "Entrypoint": re.findall(r'"(.+?)"', said["ENTRYPOINT"]),
    }
