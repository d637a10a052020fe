"""How a shim sees a job's files, and tells the job's use of them from other people's."""

from collections.abc import Callable, Sequence

from decamp.executors.files.fanotify import FileEvent, Writer
from decamp.executors.files.mounts import Mounts, within
from decamp.executors.isolation import sandbox
from decamp.executors.linux import mount_table
from decamp.executors.state.member_dir import FileUsage, MemberFolder


class View:
    """The view of a job in decamp's own sandbox. A pod has another."""

    folders: Sequence[str] = ()
    """The folders that hold all of the job's files, unless those may lie anywhere."""
    has_relay = True
    """Whether a process of ours may run in the job's PID namespace, to say who wrote a file."""

    def mounts(self) -> Mounts:
        return Mounts()

    def path_of(self, name: str) -> str:
        """Return our path for one that a process uses which we did not start."""
        return name

    def is_the_jobs(self, event: FileEvent) -> bool:
        """Whether this job caused the event. Sandboxes share a path, so the mount counts too."""
        return within(event.name, str(sandbox.ROOT)) and mount_table.is_ours(event.descriptor)

    def note_writer(self, pid: int) -> None:
        """Learn that a process has written through one of the job's mounts."""

    def writer(self, reported: Writer, pid: int, mask: int, catch_up: Callable[[], None]) -> Writer:
        """Say who caused an event. `catch_up` makes the pending calls of `note_writer`."""
        return reported

    def report(self, folder: MemberFolder, usage: FileUsage) -> None:
        folder.write_file_usage(usage)
