"""A job as its owner describes it, in a file or with flags, and the spec that this becomes."""

import contextlib
import ipaddress
import os
import re
import resource
import shlex
import signal
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from decamp.errors import DecampError
from decamp.events.model import (
    MAX_CPUS,
    MAX_MEMBERS,
    MAX_MEMORY,
    JobSpec,
    MethodChoice,
    Owner,
    Profile,
    Server,
)
from decamp.events.values import Duration, Labels, Name, parse_size

_NOT_FOR_JOBS = ("DECAMP_", "NATS_")
# The others grant privileges, such as locked memory for RDMA, and are the node's to decide.
_LIMITS = ("AS", "CORE", "CPU", "DATA", "FSIZE", "NOFILE", "NPROC", "STACK")
_LEAST_MEMORY = 10**6
_AS_WRITTEN = {
    *("node", "gpus", "cpus", "memory", "priority", "labels", "method", "lease", "grace"),
    *("saves_and_exits", "resume_args", "saved_codes"),
    *("members", "addresses", "reconnects", "profile", "io_uring", "gpu_library", "versions"),
}


def parse_signal(text: str) -> str:
    """A signal's name without `SIG`, from `USR1`, `sigusr1` or `10`."""
    name = text.strip().upper().removeprefix("SIG")
    try:
        chosen = signal.Signals(int(name)) if name.isdigit() else signal.Signals[f"SIG{name}"]
    except (KeyError, ValueError):
        raise ValueError(f"{text!r} is not a signal; name one such as USR1") from None
    if chosen in (signal.SIGKILL, signal.SIGSTOP):
        raise ValueError(f"no program can handle {chosen.name}; name a signal such as USR1")
    return chosen.name.removeprefix("SIG")


def parse_memory(value: object) -> int:
    """Bytes in `32GiB`, `500MB` or a plain number."""
    size = parse_size(value)
    # Slurm reads a plain 4096 as MiB. Taken for bytes, it would set nothing aside.
    if 0 < size < _LEAST_MEMORY:
        raise ValueError(f"{value!r} is less than 1MB; give its unit, as in 512MiB or 32GiB")
    if size > MAX_MEMORY:
        raise ValueError(f"{value!r} is more memory than any node has; write it like 32GiB")
    return size


def split_arguments(value: object) -> object:
    try:
        return shlex.split(value) if isinstance(value, str) else value
    except ValueError:
        raise ValueError(f"{value!r} has a quote or a backslash that is left open") from None


def _passable(text: str) -> str:
    if "\0" in text or not is_unicode(text):
        raise ValueError("must be UTF-8 text without NUL characters")
    return text


def parse_variable(text: str) -> tuple[str, str]:
    """A name and a value, from `NAME=VALUE`, or from `NAME` and this process's environment."""
    name, equals, value = text.partition("=")
    if not name:
        raise ValueError("it has no name; write it like OMP_NUM_THREADS=8")
    if not equals and name not in os.environ:
        # A secret may have been typed in place of its name, so this does not repeat it.
        raise ValueError("a name alone must be that of a variable that is set; write NAME=VALUE")
    return _variable(name), _passable(value if equals else os.environ[name])


def _variable(name: str) -> str:
    if not name or "=" in name:
        raise ValueError("must be a variable's name, which has no '='")
    return _passable(name)


def _interface(text: str) -> str:
    with contextlib.suppress(ValueError):
        if "/" in text:
            return str(ipaddress.IPv4Interface(text))
    raise ValueError(f"{text!r} is not an address with its prefix; write it like 10.8.0.2/24")


def _url(text: str) -> str:
    parts = urlsplit(text)
    if parts.scheme != "http" or not parts.hostname:
        raise ValueError(f"{text!r} is not an HTTP URL; write it like http://127.0.0.1:8000/health")
    return text


def is_unicode(text: str) -> bool:
    """Whether text has no surrogates, which stand for undecodable bytes and cannot go in JSON."""
    return not re.search("[\ud800-\udfff]", text)


Text = Annotated[str, AfterValidator(_passable)]
Filled = Annotated[str, Field(min_length=1), AfterValidator(_passable)]
Line = Annotated[list[Text], Field(min_length=1)] | Filled
"""A program and its arguments, or a line for the shell."""
Arguments = Annotated[list[Text], BeforeValidator(split_arguments)]
"""A list of arguments, or a line that is split as a shell would."""


class JobFile(BaseModel):
    """Any part may be left to the command line."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    version: Literal[1] = 1
    name: Name | None = None
    """Unique among the jobs that have not ended."""
    command: Line | None = None
    cwd: Filled = "."
    """The folder it runs in."""
    env: dict[Annotated[str, AfterValidator(_variable)], Text] = Field(default={}, repr=False)
    """Added to the submitter's environment."""
    log: Filled | None = None
    """Its output is appended here."""
    node: Name | None = None
    """Where it first starts."""
    gpus: int = Field(default=0, ge=0, le=1024)
    """For each member."""
    cpus: float = Field(default=0.0, ge=0, le=MAX_CPUS, allow_inf_nan=False)
    """Set aside for each member, such as 4 or 0.5. It is not a limit."""
    memory: Annotated[int, BeforeValidator(parse_memory)] = 0
    """Set aside for each member, such as `32GiB`. It is not a limit."""
    priority: int = Field(default=50, ge=-(2**31), lt=2**31)
    """Higher starts first, and is saved first."""
    labels: Labels = {}
    """For rules to read, and to choose jobs by."""
    method: MethodChoice = "auto"
    """How it is saved."""
    signal: Annotated[str, AfterValidator(parse_signal)] | None = None
    """Declares that it saves itself on this signal."""
    saves_and_exits: bool = False
    """On its signal, TERM by default, it writes its own files and exits."""
    resume_args: Arguments = []
    """Added to the command when such a job is started on what it saved."""
    saved_codes: list[Annotated[int, Field(ge=1, le=255)]] = []
    """Its exit codes after a whole save, besides 0 and the signal's own."""
    adapters: bool = True
    """Hugging Face's `Trainer` and Lightning may save it, with no change to its script."""
    gpu_library: bool = True
    """Its node may give it the library that shortens the pause of a job on one GPU."""
    grace: Duration = 30.0
    """The time between the SIGTERM and the SIGKILL of a cancel or a restart."""
    lease: Annotated[Duration, Field(ge=1)] | None = None
    """It is frozen after this long without the engine, even if the store answers."""
    members: int = Field(default=1, ge=1, le=MAX_MEMBERS)
    """More than one make a gang, with a node each."""
    addresses: list[Annotated[str, AfterValidator(_interface)]] = []
    """One for each member, such as `10.8.0.2/24`. Its connections move with it."""
    reconnects: bool = False
    """A gang's members remake connections that they find closed."""
    directories: list[Filled] = []
    """What they hold travels with it."""
    exclude: list[Filled] = []
    """What it writes below these paths neither travels nor goes back with it."""
    bundle: Filled | None = None
    """An OCI bundle to run under runc."""
    port: int | None = Field(default=None, ge=1, le=65535)
    """Reserved wherever it runs."""
    ready: Annotated[Filled, AfterValidator(_url)] | None = None
    """It counts as running once this URL answers."""
    ready_timeout: Annotated[Duration, Field(gt=0)] = Server().patience
    """How long that may take."""
    pre_stop: Line | None = None
    """A command to run before each save."""
    post_ready: Line | None = None
    """A command to run whenever it is ready again."""
    profile: Profile = "plain"
    """`dumpable` switches off what would block a dump."""
    io_uring: bool = False
    """It may use io_uring, which CRIU cannot save."""
    versions: Labels = {}
    """Of its engine or model. An image that declared others is not restored."""

    def spec(self, uid: str) -> JobSpec:
        """The job as this process would run it: its user, folder, environment and limits."""
        if self.name is None:
            raise ValueError("a job needs a name")
        if (self.resume_args or self.saved_codes) and not self.saves_and_exits:
            raise ValueError("--resume-args and --saved-code need --saves-and-exits; add that")
        if self.resume_args and not self.command:
            raise ValueError("--resume-args cannot be added to a bundle's own command; give one")
        cwd = _absolute(self.cwd)
        # The UID follows, so two names that become the same here still get a file each.
        safe_name = re.sub(r"[^A-Za-z0-9._-]+", "_", self.name)[:100]
        log = _absolute(self.log) if self.log else cwd / f"decamp-{safe_name}-{uid}.log"
        return JobSpec(
            name=self.name,
            command=_words(self.command),
            cwd=str(cwd),
            env=self.env if self.bundle else passed_on(os.environ) | {"PWD": str(cwd)} | self.env,
            owner=Owner(uid=os.getuid(), gid=os.getgid(), groups=tuple(os.getgroups())),
            log=str(log),
            umask=_umask(),
            limits=limits_of(resource.getrlimit),
            directories=_from(cwd, self.directories),
            exclude=_from(cwd, self.exclude),
            bundle=self.bundle and str(_absolute(self.bundle)),
            server=Server(port=self.port, ready=self.ready, patience=self.ready_timeout)
            if self.port or self.ready
            else None,
            signal=self.signal or ("TERM" if self.saves_and_exits else None),
            adapters=self.adapters and not self.saves_and_exits and self.method != "criu",
            pre_stop=_words(self.pre_stop),
            post_ready=_words(self.post_ready),
            **self.model_dump(include=_AS_WRITTEN),
        )


def _words(line: list[str] | str | None) -> tuple[str, ...]:
    return ("/bin/sh", "-c", line) if isinstance(line, str) else tuple(line or ())


def _expand(text: str) -> str:
    return os.path.expanduser(text)  # noqa: PTH111 (pathlib's raises on `~x`)


def _absolute(text: str) -> Path:
    try:
        path = Path(_expand(text)).absolute()
    except FileNotFoundError:
        raise DecampError("the current folder no longer exists; change to another") from None
    if not is_unicode(str(path)):
        raise DecampError(f"the path {path} is not UTF-8; use another")
    return path


def _from(cwd: Path, paths: list[str]) -> tuple[str, ...]:
    return tuple(os.path.normpath(cwd / _expand(path)) for path in paths)


def _umask() -> int:
    """Read the umask, from /proc if possible: `os.umask` briefly changes it for all threads."""
    with contextlib.suppress(OSError):
        if found := re.search(rb"^Umask:\s*(\d+)", Path("/proc/self/status").read_bytes(), re.M):
            return int(found[1], 8)
    os.umask(umask := os.umask(0o077))
    return umask


def limits_of(read: Callable[[int], tuple[int, int]]) -> tuple[tuple[str, int, int], ...]:
    limits = []
    for name in _LIMITS:
        values = read(getattr(resource, f"RLIMIT_{name}"))
        soft, hard = (-1 if each == resource.RLIM_INFINITY else each for each in values)
        limits.append((name, soft, hard))
    return tuple(limits)


def passed_on(environment: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value
        for name, value in environment.items()
        if not name.startswith(_NOT_FOR_JOBS) and is_unicode(name + value)
    }


def unsendable_variables() -> list[str]:
    return [name for name, value in os.environ.items() if not is_unicode(name + value)]
