"""Shapes the dump of the original processes, so that it can be restored beside them."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from decamp.executors.linux import processes
from decamp.executors.linux.libc import copy_descriptor
from decamp.executors.methods.adoption import checks
from decamp.executors.methods.criu import capabilities, cores, external, program, protobuf

_REGULAR, _UNIX_SOCKET = 1, 5
"""CRIU's numbers for these kinds of file."""
_NO_OWNER = dict.fromkeys(("uid", "euid", "signum", "pid_type", "pid"), 0)
_NOT_NEEDED = ("timens-0.img", "sk-queues.img")
"""The clocks are those of the init's namespace, and the sockets keep what is queued in them."""


def options(pids: Sequence[int]) -> program.Options:
    inputs = (Path(f"/proc/{pid}/fd/0") for pid in checks.outside_terminals(pids))
    outside = [*external.sockets(pids), *set(map(external.name_of_terminal, inputs))]
    return program.Options(outside, cores.dump_environment(pids))


def amend(images: Path, log: str) -> None:
    _give_session(images)
    if log != os.devnull:  # The program may read that too.
        _append_to(images, log)
    cores.cap_limits(images)
    capabilities.limit(images)
    for name in _NOT_NEEDED:
        (images / name).unlink(missing_ok=True)


@contextlib.contextmanager
def handing_over(images: Path, pids: Sequence[int]) -> Iterator[dict[str, int]]:
    """Yield the original's own sockets for CRIU to inherit, by the names that the dump now has.

    New ones could not be bound while the original lives, and would have lost their connections.
    An input from a terminal becomes /dev/null, as under `nohup`.
    """
    paths: dict[int, str] = {}
    sockets: dict[str, int] = {}
    at_terminal = checks.outside_terminals(pids)
    with contextlib.ExitStack() as stack:
        for pid in pids:
            held = processes.descriptors(pid)
            table = protobuf.read_all(images / f"ids-{pid}.img")[0].files_id
            with protobuf.amending(images / f"fdinfo-{table}.img") as descriptors:
                for each in descriptors:
                    if held.get(each.fd, "").startswith("socket:"):
                        if paths.setdefault(each.id, f"/socket-{each.id}") not in sockets:
                            sockets[paths[each.id]] = copy_descriptor(pid, each.fd)
                            stack.callback(os.close, sockets[paths[each.id]])
                    elif each.fd == 0 and pid in at_terminal:
                        paths[each.id] = os.devnull
                    each.type = _REGULAR if each.id in paths else each.type
        with protobuf.amending(images / "files.img") as files:
            files[:] = [it for it in files if it.id not in paths and it.type != _UNIX_SOCKET]
            files += (_regular(number, path) for number, path in paths.items())
        yield sockets


def _regular(number: int, path: str) -> protobuf.Message:
    file = {"id": number, "flags": os.O_RDWR, "pos": 0, "fown": _NO_OWNER, "name": path.encode()}
    return protobuf.MESSAGES["file"](type=_REGULAR, id=number, reg=file)


def _give_session(images: Path) -> None:
    """Make the topmost process lead the session and the group that it shared with its shell."""
    with protobuf.amending(images / "pstree.img") as tree:
        pid, group, session = tree[0].pid, tree[0].pgid, tree[0].sid
        for process in tree:
            process.sid = pid if process.sid == session else process.sid
            process.pgid = pid if process.pgid == group else process.pgid


def _append_to(images: Path, log: str) -> None:
    """Open the log as any job's is. It never goes back, so a restore must not overwrite its end."""
    with protobuf.amending(images / "files.img") as entries:
        for file in protobuf.files(entries, "reg"):
            if os.fsdecode(file.name) == log and file.flags & os.O_ACCMODE != os.O_RDONLY:
                file.flags = file.flags & ~os.O_ACCMODE | os.O_WRONLY | os.O_APPEND
