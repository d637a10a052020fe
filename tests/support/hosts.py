"""Hosts that differ as real machines do, made of namespaces on this one.

Each has its own /tmp, /var/tmp, /dev/shm, caches, IPC objects, terminals, host name, boot id and
uptime. The test's folder is on all of them, as on a network file system. A host keeps the mounts
that were there when it was made. Without the right to make namespaces, each host is this machine.

    host.path("/tmp/x").read_text()     # The test reaches the host's own file.
    host.run("touch", "/tmp/x")         # A neighbour of the jobs runs there.
    host.crash()                        # Every process there is killed at once.
"""

import contextlib
import functools
import multiprocessing
import os
import re
import signal
import socket
import subprocess
import sys
import time
import uuid
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from decamp import programs
from decamp.executors.linux import init, processes
from support.programs import missing

SHARED = [Path(__file__).parents[2], Path(sys.prefix), Path(sys.base_prefix)]
"""What every host sees, even if it lies in a folder of which each has its own."""

_TEMPORARY = ("/tmp", "/var/tmp", "/dev/shm")
_CACHES = (".cache", ".cupy", ".nv", ".triton")
_CLONE_NEWUTS, _CLONE_NEWIPC, _MS_PRIVATE = 0x4000000, 0x8000000, 0x40000
_HAS_TIME = Path("/proc/self/ns/time").exists()
_NAMESPACES = {"mount": "mnt", "uts": "uts", "ipc": "ipc"} | (
    {"time": "time_for_children"} if _HAS_TIME else {}
)
_DAY = 86400


@functools.cache
def can_differ():
    trial = ["unshare", "--mount", "--uts", "--ipc", "true"]
    return os.geteuid() == 0 and not subprocess.run(trial, capture_output=True).returncode


class Hosts(dict):
    """The hosts that share a folder, by their nodes' names. Each is made when first asked for."""

    def __init__(self, folder):
        self._folder = folder

    def __missing__(self, node):
        if not can_differ():
            return self.setdefault(node, ThisMachine(self._folder))
        number = len(self) + 1
        return self._add(node, Host(node, number, self._folder, number * _DAY))

    def reboot(self, node):
        """It comes back with a new boot id, empty temporary folders and an uptime near zero."""
        old = self.pop(node)
        old.close()
        self._add(node, Host(node, old.number, self._folder, -int(time.monotonic())))

    def _add(self, node, new):
        for old in self.values():
            old.learn_name(new)
            new.learn_name(old)
        return self.setdefault(node, new)

    def close(self):
        while self:
            self.popitem()[1].close()


class ThisMachine:
    """What stands in for a host where namespaces cannot be made."""

    launcher = ()
    """The words that run the command after them on this host."""
    extra_uptime = 0

    def __init__(self, folder):
        self.folder = folder
        self.name = socket.gethostname()

    def path(self, path):
        """Where the test finds what the host calls `path`."""
        return Path(path)

    def spawn(self, *command, **options):
        """Start a command outside any job, in the shared folder. Options are those of `Popen`."""
        return subprocess.Popen([*self.launcher, *map(str, command)], cwd=self.folder, **options)

    def run(self, *command, **options):
        """Run a command outside any job, and return its output. It must succeed."""
        words = [*self.launcher, *map(str, command)]
        return subprocess.check_output(words, cwd=self.folder, text=True, **options)

    def call(self, function, *arguments):
        function(*arguments)

    def remembered(self, stat_copy):
        """`processes.remembered` for a copy made there, whose start time counts from its boot."""
        try:
            was = processes.Process.parse(stat_copy.read_bytes())
        except (OSError, ValueError, IndexError):
            return None
        started = was.started - self.extra_uptime * os.sysconf("SC_CLK_TCK")
        now = processes.look(was.pid)
        return was.pid if now and now.started == started else None

    def crash(self):
        missing("losing a whole node needs root")

    def close(self):
        pass


class Host(ThisMachine):
    """Its namespaces last as long as an idle process, which ends with the test at the latest."""

    def __init__(self, node, number, folder, extra_uptime):
        self.folder = folder
        self.number = number
        self.name = f"host{number}-{re.sub('[^a-z0-9]', '', node.lower())[:40] or 'x'}"
        self.address = f"127.0.1.{number}"
        self.extra_uptime = extra_uptime if _HAS_TIME else 0
        with ThreadPoolExecutor(1) as thread:  # Only that thread moves, and then it ends.
            self._keeper = thread.submit(self._boot).result()
        self._proc = Path("/proc", str(self._keeper.pid))
        entering = [f"--{flag}={self._proc}/ns/{kind}" for flag, kind in _NAMESPACES.items()]
        self.launcher = ("nsenter", *entering, "env", f"--chdir={folder}")
        self.learn_name(self)

    def path(self, path):
        return self._proc / "root" / Path(path).relative_to("/")

    def learn_name(self, host):
        with self.path("/etc/hosts").open("a") as names:
            names.write(f"{host.address} {host.name}\n")

    def call(self, function, *arguments):
        """Run a function there, in a fork, since a process with threads cannot change clocks."""

        def enter_and_call():
            namespaces = [self._proc / "ns" / kind for kind in _NAMESPACES.values()]
            for descriptor in [os.open(each, os.O_RDONLY) for each in namespaces]:
                init.call("setns", descriptor, 0)
            function(*arguments)

        child = multiprocessing.get_context("fork").Process(target=enter_and_call, daemon=True)
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            child.start()
        child.join()
        assert child.exitcode == 0, f"{function.__name__} failed on {self.name}"

    def pids(self):
        """Its processes, and their descendants in namespaces of their own."""
        ours, everyone = _namespaces(self._keeper.pid), processes.stats()
        roots = [each.pid for each in everyone if _namespaces(each.pid) & ours]
        found = [pid for root in roots for pid in processes.family(root, everyone)]
        return [pid for pid in dict.fromkeys(found) if pid not in (self._keeper.pid, os.getpid())]

    def crash(self):
        """Kill all its processes. They are stopped first, so that none sees another die."""
        stopped = set()
        while running := [pid for pid in self.pids() if pid not in stopped]:
            processes.send(running, signal.SIGSTOP)
            stopped.update(running)
        while stopped := set(filter(processes.alive, stopped)):
            processes.send(stopped, signal.SIGKILL)
            os.sched_yield()

    def close(self):
        self.crash()
        self._keeper.communicate()

    def _boot(self):
        init.call("unshare", init.CLONE_NEWNS | _CLONE_NEWUTS | _CLONE_NEWIPC)
        _mount(None, "/", None, init.MS_REC | _MS_PRIVATE)
        socket.sethostname(self.name)
        _mount_own_folders(self.folder)
        _mount("devpts", "/dev/pts", "devpts", 0, "newinstance,ptmxmode=666,mode=620")
        _replace_file("/etc/hosts", Path("/etc/hosts").read_text() + "\n")
        _replace_file("/proc/sys/kernel/random/boot_id", f"{uuid.uuid4()}\n")
        clocks = [f"--{clock}={self.extra_uptime}" for clock in ("monotonic", "boottime")]
        keeper = subprocess.Popen(
            ["unshare", *(["--time", *clocks] if _HAS_TIME else []), "cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd="/",
            bufsize=0,
            start_new_session=True,
        )
        keeper.stdin.write(b"!")
        assert keeper.stdout.read(1), f"{self.name} could not be made"
        return keeper


def _mount_own_folders(folder):
    caches = [Path.home() / name for name in _CACHES]
    for cache in caches:
        with contextlib.suppress(OSError):
            cache.mkdir(exist_ok=True)
    own = [each.resolve() for each in (*map(Path, _TEMPORARY), *caches) if each.is_dir()]
    with contextlib.ExitStack() as stack:
        shared = {each: os.open(each, os.O_PATH) for each in _shared_within(own, folder)}
        for descriptor in shared.values():
            stack.callback(os.close, descriptor)
        for each in own:
            each.mkdir(parents=True, exist_ok=True)
            _mount("tmpfs", each, "tmpfs", 0, "mode=1777")
        for each, descriptor in shared.items():
            each.mkdir(exist_ok=True)
            _mount(f"/proc/self/fd/{descriptor}", each, None, init.MS_BIND | init.MS_REC)


def _shared_within(own, folder):
    """The entries of a host's own folders that lead to the test's files, or to its programs."""
    searched = [os.environ.get(name, "") for name in ("PYTHONPATH", "LD_LIBRARY_PATH")]
    searched = os.pathsep.join([*searched, programs.search_path()]).split(os.pathsep)
    paths = [Path(each).resolve() for each in (folder, *SHARED, *searched)]
    on_the_way = {step for path in paths for step in (path, *path.parents)}
    return sorted(step for step in on_the_way if step.parent in own and step.is_dir())


def _replace_file(path, text):
    """The new file lies on a file system that nothing else leads to."""
    _mount("tmpfs", "/sys", "tmpfs", 0)
    Path("/sys/file").write_text(text)
    _mount("/sys/file", path, None, init.MS_BIND)
    init.call("umount", "/sys")


def _mount(source, at, kind, flags, options=""):
    init.call("mount", source, str(at), kind, flags, options)


def _namespaces(pid):
    try:
        return {Path(f"/proc/{pid}/ns/{kind}").readlink() for kind in ("uts", "ipc")}
    except OSError:
        return set()
