"""Touching a job's files with its owner's rights, from a shim that is root.

A root that may not change user gets an error here, and never acts for another user as itself.
"""

import contextlib
import ctypes
import os
import platform
from collections.abc import Iterator, Sequence

from decamp.events.model import Owner
from decamp.executors.linux.libc import checked, libc

# Raw system call numbers by architecture. The C library's wrappers would change every thread.
_CALLS = ("setgroups", "setresgid", "setresuid")
_NUMBERS = {"x86_64": (116, 119, 117), "ppc64le": (81, 169, 164), "s390x": (206, 210, 208)}
_USUAL_NUMBERS = (159, 149, 147)


@contextlib.contextmanager
def of(owner: Owner | None) -> Iterator[None]:
    """Give the calling thread the owner's ids. It must start no thread or process meanwhile."""
    with contextlib.ExitStack() as back:
        if os.geteuid() == 0 and owner and owner.uid:
            back.callback(_set_groups, os.getgroups())
            _set_groups(owner.groups)
            back.callback(_call, "setresgid", -1, os.getegid(), -1)
            _call("setresgid", -1, owner.gid, -1)
            back.callback(_call, "setresuid", -1, 0, -1)
            _call("setresuid", -1, owner.uid, -1)
        yield


@contextlib.contextmanager
def on_files(owner: Owner | None) -> Iterator[None]:
    """Use the owner's ids for file access only. The thread keeps root's other capabilities."""
    with contextlib.ExitStack() as back:
        if os.geteuid() == 0 and owner and owner.uid:
            back.callback(_set_groups, os.getgroups())
            _set_groups(owner.groups)
            back.callback(libc.setfsgid, libc.setfsgid(owner.gid))
            back.callback(libc.setfsuid, libc.setfsuid(owner.uid))
        yield


def _set_groups(groups: Sequence[int]) -> None:
    _call("setgroups", len(groups), (ctypes.c_uint32 * len(groups))(*groups))


def _call(name: str, *arguments: object) -> None:
    numbers = _NUMBERS.get(platform.machine(), _USUAL_NUMBERS)
    checked(libc.syscall(numbers[_CALLS.index(name)], *arguments), name)
