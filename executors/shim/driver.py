"""The interface between a shim and a member's processes."""

from collections.abc import Callable
from typing import Any, NoReturn, Protocol

from decamp.events.commands import Prepare, Save, Stop
from decamp.events.model import Image
from decamp.events.reports import OfflinePart, Phase
from decamp.executors.protocol.member import MemberStatus


class Driver(Protocol):
    """Does to a member's processes what its commands ask, however they came to run.

    Any method may `end` the member instead of returning, and any thread may call `end`.
    """

    @property
    def status(self) -> MemberStatus: ...

    def update(self, serial: int | None = None, **changes: Any) -> None:
        """Write the member's status. With a serial, the changes answer that command."""

    def open(self) -> None:
        """Take charge of a member that has no processes yet."""

    def attach(self) -> None:
        """Take charge of processes that this shim did not start."""

    def prepare(self, command: Prepare) -> None:
        """Do all that starts or restores the processes, short of letting them run."""

    def activate(self, serial: int, on_exit: Callable[[], None]) -> None:
        """Let the processes run, and return once the job is ready."""

    def save(self, command: Save) -> dict[str, Any]:
        """Save the job, perhaps frozen until `resume`. Return `image`, `failure` and times."""

    def recommit(self, image: Image, part: OfflinePart) -> Image | None:
        """Make the image with which the member is held its part of an offline save."""

    def resume(self, serial: int | None, **result: Any) -> dict[str, Any]:
        """Let the job go on after a save, and return what that adds to the save's result."""

    def poll(self, *, held: bool) -> None:
        """End the member if its job has exited, and thaw it if its lease has been renewed."""

    def idle(self) -> None:
        """Do the periodic work for a running job."""

    def stop(self, command: Stop) -> None:
        """Let the job handle SIGTERM, if there is a grace. `end` follows, from the same thread."""

    def end(self, phase: Phase, serial: int | None = None, **result: Any) -> NoReturn:
        """Kill whatever is left, record the member's end, and exit."""
