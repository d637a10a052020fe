"""Where a scheduler other than decamp, such as Slurm or Kubernetes, has a say in a node's jobs."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass

from decamp.events.commands import Command, Prepare
from decamp.events.model import MemberId, NodeInfo
from decamp.events.pods import WaitingPod
from decamp.events.reports import MemberReport
from decamp.executors.agent.offline_saver import OfflineSaver
from decamp.executors.agent.shim_handle import ShimHandle
from decamp.executors.state.member_dir import MemberFolder


@dataclass(frozen=True)
class Executor:
    """What the agent lets its scheduler see and do."""

    members: Mapping[MemberId, ShimHandle]
    offline_saver: OfflineSaver
    beat_soon: Callable[[], None]
    renew_leases: Callable[[float], Awaitable[None]]
    """Extend every live member's lease from this uptime."""


class OutsideScheduler:
    """This base class has no say, and stands for a node that decamp alone gives jobs to."""

    features: frozenset[str] = frozenset()
    node: NodeInfo | None = None
    """What the executor has registered."""

    async def run(self, executor: Executor) -> None:
        """It is called once, and is cancelled when the agent stops."""

    def accept(self, command: Command) -> Command | None:
        """Return the command as it is to be carried out here, or None to ignore it."""
        return command

    async def place(self, command: Prepare, folder: MemberFolder) -> Prepare:
        """Return the command for a new member's shim, and put what else that needs in its folder.

        Raise `Failed` to refuse the member, or `OSError` to have the command sent again.
        """
        return command

    def observe(self, report: MemberReport) -> MemberReport:
        """Return a report as the engine is to get it."""
        return report

    def changed(self, member: ShimHandle) -> None:
        """A member has a new phase, or has answered a command."""

    def waiting_pods(self) -> tuple[WaitingPod, ...]:
        return ()
