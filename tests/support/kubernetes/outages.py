"""Kills decamp's parts, and holds a rescue at a chosen stage meanwhile."""

import contextlib
import ctypes
import fcntl
import os
import select
from pathlib import Path

from decamp.executors.linux.libc import AT_FDCWD, checked, libc
from decamp.executors.state.member_dir import MemberFolder
from support.kubernetes.chart import NAMESPACE
from support.kubernetes.namespace import eventually

WORKERS = ("node-2", "node-3")
AGENT_LABEL = {"agent": "wanted"}
"""As the chart's `agent.nodeSelector`, it lets a test keep the agents away."""

_KINDS = {"agent": "daemonset", "nats": "statefulset"}
_CLASS_CONTENT, _CLOEXEC, _MARK_ADD, _OPEN_PERMISSION = 0x4, 0x1, 0x1, 0x10000


def pods_of(cluster, part):
    return cluster.get("pods", None, NAMESPACE, f"app.kubernetes.io/name=decamp-{part}")


def start(cluster, part):
    def are_ready():
        statuses = [pod["status"].get("containerStatuses") for pod in pods_of(cluster, part)]
        ready = [each for each in statuses if each and each[0]["ready"]]
        return len(ready) == len(statuses) == (len(WORKERS) if part == "agent" else 1)

    _scale(cluster, part, 1)
    eventually(are_ready, f"the {part} to be ready", 300)


@contextlib.contextmanager
def killed(cluster, part):
    """It gets SIGKILL, and stays away meanwhile. It is stopped first, so as to hear no SIGTERM."""
    pods = pods_of(cluster, part)
    try:
        _signal(cluster, pods, "STOP")
        _scale(cluster, part, 0)
        _signal(cluster, pods, "KILL")
        eventually(lambda: not pods_of(cluster, part), f"the {part} to be gone")
        yield
    finally:
        start(cluster, part)


def _signal(cluster, pods, name):
    for pod in pods:
        container = pod["status"]["containerStatuses"][0]["containerID"].rpartition("/")[2]
        words = "ctr", "--namespace=k8s.io", "task", "kill", f"--signal={name}", container
        cluster.on(pod["spec"]["nodeName"], *words)


def _scale(cluster, part, count):
    if part == "agent":
        labels = (f"{key}={value}" if count else f"{key}-" for key, value in AGENT_LABEL.items())
        cluster.kubectl("label", "nodes", *WORKERS, *labels, "--overwrite")
    else:
        name = f"{_KINDS.get(part, 'deployment')}/decamp-{part}"
        cluster.kubectl("scale", name, f"--replicas={count}", f"--namespace={NAMESPACE}")


@contextlib.contextmanager
def dump_held(cluster, node, uid):
    """A save of the job waits to start CRIU. Yields a function that says whether one does."""
    members = cluster.path(node, "/var/lib/decamp-pods/members").glob(f"{uid}-*")
    member = max(members, key=lambda folder: MemberFolder(folder).member.epoch)
    with (member / "dumping").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        inode = f":{os.fstat(lock.fileno()).st_ino} "

        def is_waiting():
            locks = Path("/proc/locks").read_text().splitlines()
            return any("->" in line and inode in line for line in locks)

        yield is_waiting


@contextlib.contextmanager
def reading_held(cluster, uid):
    """Whoever opens the job's stored data waits. Yields a function that says whether one does."""
    group = checked(libc.fanotify_init(_CLASS_CONTENT | _CLOEXEC, os.O_RDONLY), "fanotify")
    try:
        for pack in (cluster.shared / "store/decamp/jobs" / uid).glob("packs/*/*"):
            mask = ctypes.c_uint64(_OPEN_PERMISSION)
            libc.fanotify_mark(group, _MARK_ADD, mask, AT_FDCWD, bytes(pack))  # It may be pruned.
        yield lambda: select.select([group], [], [], 0)[0]
    finally:
        os.close(group)
