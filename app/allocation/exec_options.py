"""What `decamp exec` was asked to do, and the names that follow from it."""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path

from decamp.errors import DecampError
from decamp.events.api import JobStatus
from decamp.events.bus import Address
from decamp.events.model import JobSpec
from decamp.executors.images import bucket_config
from decamp.executors.images.store import Access, Store, open_store
from decamp.rules import RuleSet

# Labels by which a wrapper recognises its job, whichever engine holds the job's record.
COMMAND = "decamp/command"
VERSIONS = "decamp/versions"
STORE = "decamp/store"
SUBMISSION = "decamp/submission"
TASKS = "decamp/tasks"

_VISIBLE = "CUDA_VISIBLE_DEVICES"
# How torchrun, accelerate, DeepSpeed and common scripts are told where their ranks meet.
_RENDEZVOUS = re.compile(
    r"(master[-_](?:addr|port)|rdzv[-_](?:id|endpoint)|main[-_]process[-_](?:ip|port)"
    r"|(?:node|machine)[-_]rank|dist[-_]url|coordinator[-_]address)[=\s\0]+[^\s\0]+",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class ExecOptions:
    spec: JobSpec
    named: bool
    """The user chose the name, and so may intend to resume the job in another submission."""
    node: str
    gpus: tuple[str, ...] | None
    """GPU UUIDs, or None if unknown, as with MIG. The job then sees the wrapper's GPUs."""
    store: str
    key_file: Path | None
    grace: float
    submission: str
    fresh: bool
    decider: Address | RuleSet
    """The address of a fleet's engine, or the rules for an embedded engine."""
    accept_files: bool = False
    declares_save: bool = False
    """The user has said that the job saves itself, so its save is worth waiting for."""
    rank: int = 0
    inherited: tuple[int, ...] = ()
    """The descriptors, beyond the standard three, that the wrapper was started with."""

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def managed(self) -> bool:
        return isinstance(self.decider, Address)

    @property
    def submitted_spec(self) -> JobSpec:
        """The spec for the engine. A gang's tasks bring their own GPUs, which they may share."""
        gpus = self.spec.gpus if self.spec.members == 1 else 0
        return self.spec.model_copy(update={"env": {}, "gpus": gpus})

    @property
    def folder(self) -> str:
        """The folder in the store that holds all of the job's data except its images."""
        safe = re.sub(r"[^A-Za-z0-9_-]+", "_", self.name)[:64]
        return f"allocations/{safe}-{digest(self.name)[:8]}"

    def open_store(self, *, create: bool = False) -> Store:
        access = Access(key_file=self.key_file, variables=bucket_config.variables(self.store))
        return open_store(self.store, access, create=create)

    def here(self, log: Path, lease: float | None) -> JobSpec:
        """Return the job's spec, adjusted for this allocation."""
        command = self.spec.command
        if self.gpus is None:  # The executor would hide them all.
            visible = self.spec.env.get(_VISIBLE)
            setting = ("-u", _VISIBLE) if visible is None else (f"{_VISIBLE}={visible}",)
            command = ("/usr/bin/env", *setting, *command)
        # The executor is more wary of sending a signal that the user has not asked for.
        signal = self.spec.signal if self.declares_save else None
        changes = {"command": command, "log": str(log), "lease": lease, "signal": signal}
        return self.spec.model_copy(update=changes)

    def marks(self) -> dict[str, str]:
        versions = ", ".join(f"{key}={it}" for key, it in sorted(self.spec.versions.items()))
        command: object = self.spec.command
        tasks = {}
        if self.spec.members > 1:  # Each allocation has other nodes.
            command = _RENDEZVOUS.sub(r"\1", "\0".join(self.spec.command))
            tasks = {TASKS: str(self.spec.members)}
        return tasks | {
            COMMAND: digest(command, self.spec.cwd),
            VERSIONS: versions if len(versions) < 1000 else digest(versions),
            SUBMISSION: self.submission,
        }

    def objection(self, job: JobStatus) -> str | None:
        """Say why the unfinished job must start over, or raise if that needs the user's consent."""
        was, now = job.labels, self.marks()
        if was.get(VERSIONS) != now[VERSIONS]:
            old, new = (each.get(VERSIONS) or "nothing" for each in (was, now))
            return f"it declared {old}, and now declares {new}"
        if self.fresh and was.get(SUBMISSION) != self.submission:
            return "--fresh says so"
        if (before := was.get(TASKS, "1")) != now.get(TASKS, "1"):
            if job.last_checkpoint is None:
                return "its number of tasks has changed"
            raise DecampError(
                f"{self.name} has checkpoints of {before} task{'s' * (before != '1')}, and now has "
                f"{self.spec.members}; give it {before} again, choose another --name, or submit it "
                "anew with --fresh to give them up"
            )
        if was.get(COMMAND) == now[COMMAND]:
            return None
        if job.last_checkpoint is None:
            return "its command or its folder has changed"
        raise DecampError(
            f"{self.name} has checkpoints of another command, or of another working folder; "
            "put that back to go on with it, choose another --name, or submit it anew with "
            "--fresh to give them up"
        )


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16]
