"""The supported subset of an OCI bundle. Its config.json is the user's, and we are root.

So runc never sees that file. Fields that are not named here are dropped, and those that cannot be
dropped silently are refused.
"""

import contextlib
import os
import resource
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic.alias_generators import to_camel

from decamp.events.model import JobSpec
from decamp.events.reports import FailureKind
from decamp.events.values import describe_invalid
from decamp.executors.isolation import limits
from decamp.executors.linux import safe_open
from decamp.executors.protocol.failures import Failed

_LARGEST = 1024**2
_RLIMITS = {"RLIMIT_LOCKS": 10} | {  # Python has no name for that one.
    name: number for name, number in vars(resource).items() if name.startswith("RLIMIT_")
}
_USUAL_ENV = {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "HOME": "/"}


def _absolute(path: str) -> str:
    if "\0" in path:
        raise ValueError("a path cannot hold a NUL")
    return os.path.normpath("/" + path.lstrip("/"))


_Inside = Annotated[str, AfterValidator(_absolute)]


class _Part(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        """Drop nulls, which tools written in Go use for an empty list."""
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None}


class _User(_Part):
    uid: int = 0
    umask: int = Field(default=0o022, ge=0, le=0o777)


class _Limit(_Part):
    type: str
    soft: int = Field(ge=0)
    hard: int = Field(ge=0)

    @field_validator("type")
    @classmethod
    def _known(cls, name: str) -> str:
        if name not in _RLIMITS:
            raise ValueError(f"{name!r} is not a limit, as RLIMIT_NOFILE is")
        return name

    def within_ours(self) -> "_Limit":
        soft, hard = limits.capped(_RLIMITS[self.type], self.soft, self.hard)
        return _Limit(type=self.type, soft=soft, hard=hard)


class _Process(_Part):
    args: tuple[str, ...] = ()
    env: tuple[str, ...] = ()
    cwd: _Inside = "/"
    user: _User = _User()
    capabilities: dict[str, tuple[str, ...]] = {}
    rlimits: tuple[_Limit, ...] = ()


class _Root(_Part):
    path: str = Field(default="rootfs", pattern=r"^[^\x00]+$")
    readonly: bool = False


class Mount(_Part):
    destination: _Inside
    type: str = ""
    source: str = Field(default="", pattern=r"^[^\x00]*$")
    options: tuple[str, ...] = ()

    @property
    def binds(self) -> bool:
        return self.type == "bind" or bool({"bind", "rbind"} & set(self.options))

    @property
    def writable(self) -> bool:
        return not {"ro", "rro"} & set(self.options)

    @property
    def standard(self) -> bool:
        """Whether it is under /proc, /dev or /sys, which are the same in every container."""
        return not self.binds and Path(self.destination).parts[1:2] in (
            ("proc",),
            ("dev",),
            ("sys",),
        )


class _Device(_Part):
    path: str


class _Memory(_Part):
    limit: int | None = None
    swap: int | None = None


class _Cpu(_Part):
    quota: int | None = None
    period: int | None = None
    cpus: str | None = None


class _Pids(_Part):
    limit: int | None = None


class _Resources(_Part):
    """The resource settings that only restrict. Shares and weights could give a job priority."""

    memory: _Memory | None = None
    cpu: _Cpu | None = None
    pids: _Pids | None = None


class _Linux(_Part):
    resources: _Resources = _Resources()
    seccomp: dict[str, Any] | None = None
    devices: tuple[_Device, ...] = ()
    sysctl: dict[str, str] = {}
    masked_paths: tuple[_Inside, ...] = ()
    readonly_paths: tuple[_Inside, ...] = ()


class Config(_Part):
    process: _Process = _Process()
    root: _Root = _Root()
    hostname: str = ""
    mounts: tuple[Mount, ...] = ()
    hooks: dict[str, list[Any] | None] = {}
    linux: _Linux = _Linux()


class Bundle:
    def __init__(self, spec: JobSpec, hidden: Sequence[Path] = ()) -> None:
        assert spec.bundle
        self.path = Path(spec.bundle)
        self.hidden = hidden
        self.owner = spec.owner
        self.hides_io_uring = limits.hides_io_uring(spec)
        self.config = self._read()
        self.command = spec.command or self.config.process.args
        if cause := self._obstacle():
            raise self.refusal(cause)

    @property
    def capabilities(self) -> dict[str, list[str]]:
        """The capabilities to grant: none unless the owner is root, and never CAP_SYS_CHROOT."""
        asked = {} if self.owner.uid else self.config.process.capabilities
        return {
            kind: [name for name in asked.get(kind, ()) if name != "CAP_SYS_CHROOT"]
            for kind in ("bounding", "effective", "permitted", "inheritable", "ambient")
        }

    @property
    def env(self) -> dict[str, str]:
        pairs = (entry.partition("=") for entry in self.config.process.env)
        return _USUAL_ENV | {name: value for name, _, value in pairs if name}

    def refusal(self, cause: str) -> Failed:
        return Failed(
            "bad_bundle", f"the bundle {self.path} cannot be run: {cause}", FailureKind.JOB
        )

    @contextlib.contextmanager
    def opened(self, name: str, flags: int = os.O_PATH) -> Iterator[safe_open.Handle]:
        """Open a path, which may be relative to the bundle, with the owner's rights."""
        path, owner = self.path / name, self.owner
        with contextlib.ExitStack() as stack:
            try:
                found = stack.enter_context(safe_open.opened(path, flags, by=owner))
            except OSError as error:
                cause = f"user {owner.uid} cannot open {path} on this node: {error.strerror}"
                raise self.refusal(cause) from None
            if any(map(found.real.is_relative_to, self.hidden)):
                raise self.refusal(f"{path} is private to the executor")
            yield found

    def _read(self) -> Config:
        with self.opened("config.json", os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY) as file:
            status = os.fstat(file.descriptor)
            if not stat.S_ISREG(status.st_mode) or status.st_size > _LARGEST:
                raise self.refusal("its config.json is not a file of less than 1 MiB")
            text = os.read(file.descriptor, _LARGEST)
        try:
            return Config.model_validate_json(text)
        except ValidationError as error:
            raise self.refusal(f"its config.json is invalid: {describe_invalid(error)}") from None

    def _obstacle(self) -> str | None:
        config, linux = self.config, self.config.linux
        if not self.command:
            return "it has no process.args; add them, or give a command"
        if (uid := config.process.user.uid) and not self.owner.uid:
            return f"it is meant for user {uid}, and would run as root; submit it as that user"
        if any(config.hooks.values()):
            return "its hooks would run as root; remove them, or use pre_stop and post_ready"
        if linux.devices:
            return f"it asks for the device {linux.devices[0].path}; remove it, and use --gpus"
        if linux.sysctl:
            return "it sets kernel parameters; remove linux.sysctl"
        if any(key.lower() == "listenerpath" for key in linux.seccomp or ()):
            return "a seccomp listener cannot move with it; remove linux.seccomp.listenerPath"
        for mount in config.mounts:
            if not (mount.binds or mount.standard or mount.type == "tmpfs"):
                return f"{mount.destination} is of type {mount.type!r}; use a bind or a tmpfs"
        return None
