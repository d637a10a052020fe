"""Finds the processes that should get a signal meant for a job's program.

The program may run below wrapper scripts and a launcher, and beside helpers and data loaders. A
launcher kills its ranks soon after a signal, and a data loader that gets one takes its rank with
it, so the signal goes straight to the processes that do the work.
"""

import os
import re
import signal
import time
from collections import defaultdict
from dataclasses import dataclass, field

from decamp.executors.linux import processes

SHELLS = {"sh", "ash", "bash", "dash", "ksh", "zsh", "csh", "tcsh", "fish"}
_FORWARDERS = {
    *("timeout", "time", "xargs", "make", "sudo", "tini", "dumb-init"),
    *("uv", "poetry", "pipenv", "pixi", "conda", "mamba", "micromamba"),
}
"""Programs that catch a signal only to pass it on."""
_LAUNCHERS = {
    *("torchrun", "torch.distributed.run", "torch.distributed.launch"),
    *("accelerate", "accelerate.commands.launch", "deepspeed", "deepspeed.launcher.launch"),
    *("mpirun", "mpirun.openmpi", "mpiexec", "mpiexec.hydra", "hydra_pmi_proxy"),
    *("orterun", "orted", "prterun", "prte", "prted"),
}
"""Programs that serve their ranks until those have exited, and so must keep running."""
_FATAL = (signal.SIGBUS, signal.SIGSEGV, signal.SIGFPE, signal.SIGILL, signal.SIGABRT)
_WORKING = 10
"""The clock ticks of processor time that tell a program from a command such as `tee`."""
_STARTING = 300
"""The clock ticks that a helper may use before the program beside it has used any to speak of."""
_SHARE_OF_WORK = 0.25
"""A command in a pipeline counts as a program from this share of the busiest one's time."""
_MOST_LOOKS = 5
_BETWEEN_LOOKS = 0.05
_LOCAL_RANK = re.compile(rb"(?:^|\0)LOCAL_RANK=([1-9]\d*)\0")


@dataclass(frozen=True)
class Recipients:
    handlers: list[int] = field(default_factory=list)
    """The processes to signal. If any rank has no handler yet, there are none."""
    wrappers: list[int] = field(default_factory=list)
    """The processes that would go on to their next command, parents first."""
    commands: list[int] = field(default_factory=list)
    """The children that those wait for, or the main process. Their exit codes are the result."""


def find_twice(main: int, number: signal.Signals) -> Recipients:
    """Return what two looks in a row have found, or nothing if they keep differing.

    A program may block signals for a moment, and a child has its parent's handlers until its exec.
    """
    found = find(main, number)
    for _ in range(_MOST_LOOKS):
        time.sleep(_BETWEEN_LOOKS)
        earlier, found = found, find(main, number)
        if found == earlier:
            return found
    return Recipients()


def find(main: int, number: signal.Signals) -> Recipients:
    tree = _Tree(main, number)
    handlers = tree.search(main) if processes.alive(main) else []
    wrappers: set[int] = set()
    commands: dict[int, None] = {}
    for pid in handlers:
        line = tree.ancestry(pid)
        held = [child for child in line[:-1] if tree.only_waits_for(child, handlers)]
        wrappers.update(tree.parents[child] for child in held)
        commands[held[0] if held else main] = None
    return Recipients(handlers, [pid for pid in tree.pids if pid in wrappers], list(commands))


def is_shell(pid: int) -> bool:
    return program(pid) in SHELLS


def only_seems_to_handle(pid: int) -> bool:
    """Whether it catches signals merely to pass them on, or to run an EXIT trap before it dies."""
    exit_trap = is_shell(pid) and processes.catches(pid, signal.SIGVTALRM)
    return exit_trap or program(pid) in _FORWARDERS


def program(pid: int) -> str:
    """Name a process's program, or for Python its script or module."""
    words = [os.fsdecode(it.rpartition(b"/")[2]) for it in _command_line(pid).split(b"\0")]
    if words[0].startswith("python"):
        return next((word for word in words[1:] if not word.startswith("-")), words[0])
    return words[0]


class _Tree:
    def __init__(self, main: int, number: signal.Signals) -> None:
        everyone = {each.pid: each for each in processes.stats()}
        self._main, self._number = main, number
        self.pids = processes.family(main, list(everyone.values()))
        self.parents = {pid: everyone[pid].parent for pid in self.pids}
        self._forked = {pid for pid in self.pids if everyone[pid].forked}
        self._children: defaultdict[int, list[int]] = defaultdict(list)
        self._own_ticks = {pid: processes.cpu_ticks(pid) for pid in self.pids}
        self._ticks = defaultdict(int, self._own_ticks)
        for pid in reversed(self.pids[1:]):
            self._ticks[self.parents[pid]] += self._ticks[pid]
            if not (self._is_worker(pid) and _is_data_loader(pid)):
                self._children[self.parents[pid]].append(pid)

    def search(self, pid: int) -> list[int]:
        name, handles = program(pid), self._handles(pid)
        starts_others = name in SHELLS | _FORWARDERS | _LAUNCHERS
        if handles and not starts_others:
            return [pid, *(each for each in self._children[pid] if _is_other_rank(each, pid))]
        found = {child: self.search(child) for child in self._children[pid]}
        busiest = max(found, key=lambda each: (self._ticks[each], len(found[each])), default=None)
        # A helper, such as a logger's, may have a handler while the program itself has none.
        if busiest and (starts_others or self._leaves_the_work_to(pid, busiest)):
            needed = [each for each in found if _shape(each) == _shape(busiest)]
            needed += (each for each in found if name in SHELLS and self._may_work(each, busiest))
            if all(found[each] for each in needed):
                # Nothing says which of a script's programs holds the work, so all of them get it.
                chosen = found if name in SHELLS else needed
                return [handler for each in chosen for handler in found[each]]
        # For the sake of an EXIT trap, bash catches every signal that would end it.
        trapped = name in SHELLS and handles and not processes.catches(pid, signal.SIGVTALRM)
        return [pid] if trapped else []

    def ancestry(self, pid: int) -> list[int]:
        """List a process and its ancestors, up to the main process."""
        line = [pid]
        while line[-1] != self._main:
            line.append(self.parents[line[-1]])
        return line

    def only_waits_for(self, child: int, handlers: list[int]) -> bool:
        """Whether a child can save itself while its parent is stopped."""
        parent = self.parents[child]
        if parent in handlers or program(parent) in _LAUNCHERS:
            return False
        return is_shell(parent) or not self._is_worker(child)

    def _is_worker(self, pid: int) -> bool:
        """Whether a process is a part of its parent's program."""
        return pid in self._forked or b"multiprocessing" in _command_line(pid)

    def _handles(self, pid: int) -> bool:
        return processes.catches(pid, self._number) or processes.blocks(pid, self._number)

    def _may_work(self, pid: int, busiest: int) -> bool:
        """Whether a shell's command may be the job's program, although another has been busier."""
        if _is_in_background(pid):
            return False
        if not _is_in_background(busiest):  # In a pipeline, even `tee` uses time as the days pass.
            return self._ticks[pid] >= max(_WORKING, self._ticks[busiest] * _SHARE_OF_WORK)
        has_just_begun = self._ticks[busiest] < _STARTING
        is_program = pid not in self._forked and program(pid) != "sleep"
        is_busy = processes.status(pid).get("State", "X")[0] in "RD"
        return self._ticks[pid] >= _WORKING or (has_just_begun and is_program and is_busy)

    def _leaves_the_work_to(self, parent: int, child: int) -> bool:
        waits = processes.read(parent, "wchan") == b"do_wait"
        return waits or self._ticks[child] > self._own_ticks[parent]


def _is_in_background(pid: int) -> bool:
    """A shell makes the commands that it runs in the background ignore SIGQUIT."""
    return processes.ignores(pid, signal.SIGQUIT)


def _command_line(pid: int) -> bytes:
    return processes.read(pid, "cmdline")


def _shape(pid: int) -> bytes:
    """Return a command line without its numbers, which is the same for all ranks."""
    return re.sub(rb"\d+", b"", _command_line(pid))


def _is_data_loader(pid: int) -> bool:
    """Recognise a worker of PyTorch's by its name, or before 2.4 by the signals that it catches."""
    if processes.read(pid, "comm") == b"pt_data_worker\n":
        return True
    caught = {each for each in _FATAL if processes.catches(pid, each)}
    return caught == {signal.SIGBUS, signal.SIGSEGV, signal.SIGFPE}


def _is_other_rank(child: int, parent: int) -> bool:
    """Whether rank 0 has started this process as one of its peers, as Lightning's does."""
    own, parents = (_LOCAL_RANK.search(processes.read(it, "environ")) for it in (child, parent))
    return own is not None and parents is None and program(child) == program(parent)
