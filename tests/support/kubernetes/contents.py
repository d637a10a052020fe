"""Finds the files on this machine that the images are made of, in the form that `layers` takes."""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

from support.kubernetes import layers, tools
from support.kubernetes.layers import Folder, Link
from support.kubernetes.tools import CHECKOUT, LIBRARIES
from support.programs import missing, program

PYTHON = f"python{sysconfig.get_python_version()}"

_UNUSED = re.compile(
    r"__pycache__|site-packages|dist-packages|sitecustomize.py|config-.*|test|idlelib|lib2to3"
    r"|ensurepip|tkinter|_tkinter.*|turtledemo|_test.*\.so"
)
# Wheels may count on these without bringing them.
_FOR_WHEELS = ("stdc++.so.6", "gcc_s.so.1", "dl.so.2", "pthread.so.0", "rt.so.1", "util.so.1")
_USERS = {"root": 0, "job": 1000, "nobody": 65534}


def busybox():
    listed = subprocess.check_output([tools.busybox(), "--list"], text=True).split()
    users = "".join(f"{name}:x:{n}:{n}::/home/{name}:/bin/sh\n" for name, n in _USERS.items())
    return {
        **{f"/usr/bin/{name}": Link("busybox") for name in listed},
        **{f"/{name}": Link(f"usr/{name}") for name in ("bin", "sbin", "lib", "lib64")},
        **{f"/usr/{name}": Folder() for name in ("sbin", "lib", "lib64")},
        "/usr/bin/busybox": tools.busybox(),
        "/etc/passwd": users.encode(),
        "/etc/group": "".join(f"{name}:x:{n}:\n" for name, n in _USERS.items()).encode(),
        "/home/job": Folder(owner=1000),
        "/tmp": Folder(0o1777),
        "/var/tmp": Folder(0o1777),
        "/run": Folder(),
        "/var/run": Link("../run"),
    }


def python():
    """The tests' own Python, since the packages that are copied were built for it."""
    library = tree(Path(sysconfig.get_path("stdlib")), f"/usr/local/lib/{PYTHON}", _UNUSED)
    executable = Path(sys.executable).resolve()
    extra = {f"{LIBRARIES}/lib{name}": Path(LIBRARIES, f"lib{name}") for name in _FOR_WHEELS}
    modules = [file for path, file in library.items() if path.endswith(".so")]
    return {
        **library,
        **extra,
        **libraries_of(executable, *modules, *extra.values()),
        f"/usr/local/bin/{PYTHON}": executable,
        "/usr/local/bin/python3": Link(PYTHON),
        "/usr/local/bin/python": Link(PYTHON),
    }


def programs(*names):
    found = {
        f"/usr/bin/{n}": Path(shutil.which(n, path=tools.SYSTEM_PATH) or program(n)) for n in names
    }
    return found | libraries_of(*found.values())


def libraries_of(*files):
    said = subprocess.run(["ldd", *files], capture_output=True, text=True).stdout
    named = re.findall(r"^\t([^/\s]+) => (/.+) \(0x", said, re.MULTILINE)
    loaders = re.findall(r"^\t(/lib\S+) ", said, re.MULTILINE)
    found = {f"{LIBRARIES}/{name}": Path(path) for name, path in named}
    return found | {f"/usr{path}": Path(path) for path in loaders}


def tree(folder, at, leave_out=None):
    found = {}
    for each in folder.iterdir():
        if leave_out and leave_out.fullmatch(each.name):
            continue
        if each.is_dir():
            found |= tree(each, f"{at}/{each.name}", leave_out)
        elif each.exists():
            found[f"{at}/{each.name}"] = each
    return found


def packages(requirements, at):
    """The installed files of these requirements, and of all that they require."""
    found, seen, waiting = {}, set(), [Requirement(each) for each in requirements]
    while waiting:
        wanted = waiting.pop()
        if (key := (wanted.name, frozenset(wanted.extras))) in seen:
            continue
        seen.add(key)
        try:
            installed = importlib.metadata.distribution(wanted.name)
        except importlib.metadata.PackageNotFoundError:
            missing(f"{wanted.name} is not installed; `sudo .ci/run` installs it")
        for file in installed.files:
            if file.parts[0] != ".." and file.suffix != ".pyc":
                found[f"{at}/{file}"] = Path(file.locate())
        for needed in map(Requirement, installed.requires or ()):
            extras = ({"extra": extra} for extra in ("", *wanted.extras))
            if not needed.marker or any(map(needed.marker.evaluate, extras)):
                waiting.append(needed)
    return found


def release_requirements():
    """What deploy/build installs besides decamp."""
    project = _pyproject()["project"]
    extras = re.search(r"'\.\[(.+)\]'", (CHECKOUT / "deploy/build").read_text())[1].split(",")
    optional = [each for extra in extras for each in project["optional-dependencies"][extra]]
    # One extra may name another. deploy/build names both.
    return [*project["dependencies"], *(each for each in optional if "decamp[" not in each)]


def launcher():
    """Built as the Containerfile builds it."""
    folder = CHECKOUT / "executors/pods/launcher_src"
    built = layers.CACHE / layers.fingerprint({f.name: f.read_bytes() for f in folder.iterdir()})
    with layers.only_builder():
        if not built.exists():
            subprocess.run([folder / "build", draft := built.with_suffix(".draft")], check=True)
            draft.rename(built)
    return built


def decamp(at):
    """What a wheel of this checkout would hold."""
    project, setup = _pyproject()["project"], _pyproject()["tool"]["setuptools"]
    found = {}
    for package in setup["packages"]:
        top = max((p for p in setup["package-dir"] if f"{package}.".startswith(f"{p}.")), key=len)
        folder = CHECKOUT.joinpath(setup["package-dir"][top], *package[len(top) :].split("."))
        data = setup["package-data"]
        for pattern in ("*.py", *data.get("*", ()), *data.get(package, ())):
            for file in folder.glob(pattern):
                found[f"{at}/{package.replace('.', '/')}/{file.relative_to(folder)}"] = file
    metadata = f"Metadata-Version: 2.1\nName: decamp\nVersion: {project['version']}\n"
    found[f"{at}/decamp-{project['version']}.dist-info/METADATA"] = metadata.encode()
    return found | tree(_compiled(setup["package-dir"].values()), at)


def _compiled(folders):
    """The checkout's own copies may be older than their sources, so these are built apart."""
    sources = [file for folder in folders for file in (CHECKOUT / folder).rglob("*.[chS]")]
    sources += [*CHECKOUT.glob("setup.py"), CHECKOUT / "pyproject.toml"]
    built = layers.CACHE / layers.fingerprint({str(f): f.read_bytes() for f in sources})
    with layers.only_builder():
        if not built.exists():
            draft = built.with_suffix(".draft")
            custom = (CHECKOUT / "setup.py").exists()
            script = ["setup.py"] if custom else ["-c", "import setuptools; setuptools.setup()"]
            places = f"--build-lib={draft}/lib", f"--build-temp={draft}/temp"
            command = [
                sys.executable,
                "-Wignore",
                *script,
                "--quiet",
                "build_ext",
                "--force",
                *places,
            ]
            subprocess.run(command, cwd=CHECKOUT, check=True)
            draft.rename(built)
    return built / "lib"


def link_or_copy(source, target):
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def _pyproject():
    return tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
