"""Runs a command in a container's namespaces, but with our own files.

It runs as a script under `python -I -S`, with a launcher's pid, then the cgroups to join, `--` and
the command. `criu_plugin.c` enters the container's mounts later, through $DECAMP_MOUNTS.
"""

import ctypes
import os
import sys

_CLONE_NEWNS = 0x20000
_MS_REC_SLAVE = 0x4000 | 0x80000
_MS_NOSUID_NODEV_NOEXEC = 2 | 4 | 8

_libc = ctypes.CDLL(None, use_errno=True)


def _check(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def main(launcher: str, *words: str) -> None:
    cgroups, command = words[: words.index("--")], words[words.index("--") + 1 :]
    kinds = ("pid", "net", "ipc", "uts", "cgroup", "mnt")
    pids, *others, mounts = (os.open(f"/proc/{launcher}/ns/{it}", os.O_RDONLY) for it in kinds)
    _check(_libc.setns(pids, 0))
    if child := os.fork():
        sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    for cgroup in cgroups:
        os.write(os.open(f"{cgroup}/cgroup.procs", os.O_WRONLY), b"0")
    for namespace in others:
        _check(_libc.setns(namespace, 0))
    _check(_libc.unshare(_CLONE_NEWNS))
    _check(_libc.mount(None, b"/", None, _MS_REC_SLAVE, None))
    _check(_libc.mount(b"proc", b"/proc", b"proc", _MS_NOSUID_NODEV_NOEXEC, None))
    os.set_inheritable(mounts, True)
    os.execvpe(command[0], command, os.environ | {"DECAMP_MOUNTS": str(mounts)})


if __name__ == "__main__":
    main(*sys.argv[1:])
