"""What a node does with each command from the engine, and the reports that it sends."""

from collections.abc import Callable, Iterable, Mapping
from enum import Enum, auto

from decamp.events.commands import (
    Command,
    JobStoreCommand,
    MemberCommand,
    Prepare,
    Probe,
    Reregister,
    Save,
    Stop,
)
from decamp.events.compatibility import refuse_job
from decamp.events.model import JobSpec, MemberId, NodeInfo
from decamp.events.reports import Failure, FailureKind, MemberDetails, MemberReport, Phase
from decamp.executors.protocol.command_log import CommandLog, Verdict
from decamp.executors.protocol.member import MemberStatus


class Action(Enum):
    ANNOUNCE = auto()
    """Register the node, and report every member."""
    REGISTER = auto()
    REPORT = auto()
    DESCRIBE = auto()
    """Send the member's details, for an engine that has no record of it."""
    CREATE = auto()
    """Make the member, with its `first_status`, and pass the command to it."""
    FORWARD = auto()
    """Pass the command to the member."""
    UPGRADE = auto()
    """Replace the save that the member is making by this final one."""
    ADMIT = auto()
    """Put the command in the command log. If a crash comes first, its next copy is new again."""
    EXECUTE = auto()
    """Carry out a command that is not for a member, such as a task in the store."""
    EXPIRE = auto()
    """Drop a command that has come too late."""


def dispatch(
    command: Command,
    node: NodeInfo,
    log: CommandLog,
    status_of: Callable[[MemberId], MemberStatus | None],
    now: float,
) -> tuple[Action, ...]:
    """List what to do about a command, in order."""
    if command.node != node.name:
        return ()
    if isinstance(command, Reregister):
        return (Action.ANNOUNCE,)
    if command.incarnation != node.incarnation:
        return (Action.REGISTER,)
    if isinstance(command, Probe):
        return (Action.DESCRIBE if command.details else Action.REPORT,)
    if not isinstance(command, MemberCommand):
        late = isinstance(command, JobStoreCommand) and now > command.expires
        return (Action.EXPIRE if late else Action.EXECUTE,)

    verdict, status = log.judge(command, node.incarnation, now), status_of(command.member)
    unanswered = status is not None and status.answered < command.serial
    if verdict is Verdict.EXPIRED:
        return (Action.EXPIRE,)
    if verdict is Verdict.NEW and status:
        return (Action.FORWARD, Action.ADMIT, *(() if unanswered else (Action.REPORT,)))
    if verdict is Verdict.NEW and isinstance(command, Prepare | Stop):
        return Action.CREATE, Action.ADMIT
    # The engine makes a running save final by sending it again under the same serial.
    upgrades = isinstance(command, Save) and command.final and now <= command.expires
    if verdict is Verdict.REPEAT and unanswered and upgrades:
        return Action.UPGRADE, Action.REPORT
    return (Action.REPORT,)


def first_status(
    command: MemberCommand, node: NodeInfo, live: Mapping[MemberId, MemberStatus]
) -> MemberStatus:
    """Return a new member's status. One that is refused, or created by a stop, ends at once."""
    if not isinstance(command, Prepare):
        return MemberStatus(phase=Phase.STOPPED, answered=command.serial)
    if refusal := refuse_job(command.spec, node) or _refuse_gpus(command, node, live):
        return refused(command, refusal)
    status = MemberStatus(phase=Phase.PREPARING, gpus=command.gpus)
    return status.but(lease=command.spec.lease, store_lease=command.lease)


def refused(command: MemberCommand, failure: Failure) -> MemberStatus:
    return MemberStatus(phase=Phase.BROKEN, answered=command.serial, failure=failure)


def report(node: NodeInfo, member: MemberId, status: MemberStatus | None) -> MemberReport:
    """Make a member's report. One that the node does not know counts as stopped."""
    fields = vars(status or MemberStatus(phase=Phase.STOPPED))
    sender = {"node": node.name, "incarnation": node.incarnation, "member": member}
    return MemberReport.model_validate(fields | sender)


def details(
    node: NodeInfo,
    member: MemberId,
    status: MemberStatus,
    spec: JobSpec,
    commands: Iterable[MemberCommand],
    offline_checkpoint: int | None,
) -> MemberDetails:
    """Describe a live member, given the commands that it has been passed."""
    unanswered = (each for each in commands if each.serial > status.answered)
    last = max(unanswered, key=lambda each: each.serial, default=None)
    return MemberDetails(
        node=node.name,
        incarnation=node.incarnation,
        member=member,
        phase=status.phase,
        serial=last.serial if last else status.answered,
        spec=spec,
        gpus=status.gpus,
        saving=last.method if isinstance(last, Save) else None,
        offline_checkpoint=offline_checkpoint,
        lease=status.store_lease,
    )


def _refuse_gpus(
    command: Prepare, node: NodeInfo, live: Mapping[MemberId, MemberStatus]
) -> Failure | None:
    present = {gpu.uuid for gpu in node.host.gpus}
    held = {uuid: member for member, status in live.items() for uuid in status.gpus}
    for uuid in command.gpus:
        if uuid not in present:
            return Failure(code="gpu_missing", message=f"this node has no GPU {uuid}")
        if uuid in held and not command.pod:  # The kubelet may share a GPU among pods.
            message = f"{uuid} is still held by member {held[uuid]}"
            return Failure(code="gpu_busy", message=message, kind=FailureKind.TRANSIENT)
    return None
