"""A member's state machine: which commands it takes in each phase, and what it answers.

    preparing --Prepare--> prepared --Activate--> running --Save--> saving
    saving --> running, or saved after a final image, or held until a gang's Release
    running or held --its gang's offline save--> held, or running if that fails
    any phase --> stopped by a Stop, exited with the job, or broken by a failure

The shim, the simulator and the core's tests do the work of a command in their own ways, and all
ask this module what to do and what to report.
"""

import math
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from decamp.events.commands import Activate, MemberCommand, Prepare, Release, Save, Stop
from decamp.events.model import Image, Lease
from decamp.events.reports import Failure, FailureKind, OfflinePart, OwnSave, Phase
from decamp.events.values import Model
from decamp.executors.protocol.failures import HOLD_EXPIRED, SAVING_OFFLINE

_PHASE_FOR: dict[type[MemberCommand], Phase] = {
    Prepare: Phase.PREPARING,
    Activate: Phase.PREPARED,
    Save: Phase.RUNNING,
    Release: Phase.HELD,
}


class MemberStatus(Model):
    """A member's whole state. While the member has a shim, only the shim writes it."""

    v: Literal[1] = 1
    phase: Phase
    answered: int = 0
    failure: Failure | None = None
    image: Image | None = None
    seconds: float = 0.0
    laps: dict[str, float] = Field(default_factory=dict)
    remark: str = ""
    exit_code: int | None = None
    catches_sigterm: bool = False
    own_save: OwnSave | None = None
    plain_stop: bool = False
    ended: float | None = None
    gpus: tuple[str, ...] = ()
    lease: float | None = None
    """The length that `--lease` gave."""
    store_lease: Lease | None = None
    other_leases: tuple[Lease, ...] = Field(default=(), alias="rivals")
    boot_id: str | None = None
    """The boot id, set by the first shim. A later shim that finds it set can only clean up."""
    cgroups: tuple[Path, ...] = ()
    restored_on_gpu: bool = False
    """Whether CRIU restored it and it may hold GPU memory, and so needs a suspend before a kill."""
    offline: OfflinePart | None = None
    called_off_below: int = 0
    """Its gang's offline saves with lower numbers were called off, and are never begun."""

    def but(self, **changes: Any) -> "MemberStatus":
        return self.model_copy(update=changes)

    def answering(self, serial: int, **changes: Any) -> "MemberStatus":
        """Return a copy with this command's result in place of the last one's."""
        blank: dict[str, Any] = {
            "failure": None,
            "image": None,
            "seconds": 0.0,
            "laps": {},
            "remark": "",
        }
        return self.but(answered=max(serial, self.answered), **(blank | changes))


def is_answered(status: MemberStatus, command: MemberCommand) -> bool:
    preparing = isinstance(command, Prepare) and status.phase is Phase.PREPARING
    return command.serial <= status.answered and not preparing


def refusal(status: MemberStatus, command: MemberCommand) -> Failure | None:
    """Say why a live member cannot carry out a command in its phase. A stop is never refused."""
    if is_barred(status, command):
        return SAVING_OFFLINE
    if status.phase is _PHASE_FOR.get(type(command), status.phase):
        return None
    if isinstance(command, Release):
        return HOLD_EXPIRED
    message = f"a {status.phase} member cannot {type(command).__name__.lower()}"
    return Failure(code="out_of_turn", message=message, kind=FailureKind.TRANSIENT)


def is_barred(status: MemberStatus, command: MemberCommand) -> bool:
    """Whether the member's part in an offline save rules out a command sent in ignorance of it.

    After a release, the store could come to hold a final checkpoint of a gang that has run on. The
    same goes for a save, since the engine releases all once it hears that one part has failed.
    """
    ignorant = isinstance(command, Save) or (isinstance(command, Release) and not command.offline)
    return ignorant and status.offline is not None


def may_join(status: MemberStatus, checkpoint: int) -> bool:
    """Whether a member has yet to begin its part of this offline save of its gang."""
    begun = status.phase in (Phase.RUNNING, Phase.SAVING, Phase.HELD)
    return begun and status.offline is None and checkpoint > status.called_off_below


def called_off_by(command: MemberCommand) -> dict[str, Any]:
    """Return what a command changes of a member's offline save, whatever its answer is."""
    calls_off = isinstance(command, Release) and command.offline
    return {"offline": None, "called_off_below": command.serial} if calls_off else {}


def phase_after(command: MemberCommand, image: Image | None = None) -> Phase:
    """Give the phase of a member that has survived a command. Only a save makes an image."""
    match command:
        case Prepare():
            return Phase.PREPARED
        case Stop():
            return Phase.STOPPED
        case Save() if image and command.hold:
            return Phase.HELD
        case Save() if image and image.final:
            return Phase.SAVED
    return Phase.RUNNING


def hold_seconds(save: Save, image: Image) -> float:
    """Return how long a held member waits for its release: forever after a final image."""
    return math.inf if image.final else save.hold or 0.0


def ended(status: MemberStatus, phase: Phase, serial: int | None, **result: Any) -> MemberStatus:
    """Record a member's end. With a serial, the result is also the answer to that command."""
    return (status if serial is None else status.answering(serial)).but(phase=phase, **result)


def answer_when_gone(status: MemberStatus, command: MemberCommand) -> MemberStatus:
    """Answer a command for an ended member, keeping the cause in case the engine missed it."""
    if command.serial <= status.answered:
        return status
    if status.phase in (Phase.SAVED, Phase.BROKEN):
        image = status.image if status.phase is Phase.SAVED else None
        return status.but(answered=command.serial, image=image)
    if isinstance(command, Stop):
        return status.answering(command.serial)
    if isinstance(command, Release):
        return status.answering(command.serial, failure=HOLD_EXPIRED)
    verb = "be saved" if isinstance(command, Save) else "start"
    message = f"the job has {status.phase} here, so it cannot {verb}"
    failure = Failure(code="gone", message=message, kind=FailureKind.TRANSIENT)
    return status.answering(command.serial, failure=failure)
