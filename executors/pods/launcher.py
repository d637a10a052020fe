"""The client of a container's launcher, whose source is in `launcher_src`.

Each request has a connection of its own, so any threads and processes may ask at once. The pod
can tamper with its launcher, so what that says is only ever used about that same pod.
"""

import contextlib
import os
import select
import signal
import socket
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Self

from pydantic import TypeAdapter

from decamp.events.kubernetes.names import Start
from decamp.executors.linux import processes
from decamp.executors.linux.libc import copy_descriptor

INTERRUPTED = 75
"""The launcher's exit code when its job has not ended by itself."""

_NAMES = (b"decamp-waiting\n", b"decamp-running\n", b"decamp-idle\n")
_CLIENTS_END = 3
_TIMEOUT = 10.0
_TIMEOUTS = dict.fromkeys(("attach", "adopt", "start"), 120.0)
"""A starved launcher obeys these late, and to give up on one costs the pod."""
_LONGEST_ANSWER = 256


class LauncherError(Exception):
    """The launcher has refused a request, or has not answered it."""


class LauncherGone(LauncherError):
    """The launcher has exited, and its container with it."""


@dataclass(frozen=True)
class State:
    phase: Literal["waiting", "running", "idle"]
    """An `idle` launcher has had its one run, and only waits to be stopped."""
    needs_entry_point: bool
    attached: bool
    """Whether a shim is attached."""
    stop: Literal["none", "held", "passed"]
    """What has become of the kubelet's stop signal."""
    stop_came: float
    """The uptime, by CLOCK_BOOTTIME, at which that signal came."""
    disrupted: bool
    start: Start
    keeper: int
    """The keeper's pid in the container, or 0 before there is one."""
    exit_code: int | None
    """The job's, once it has exited."""
    text: str = field(default="", compare=False, repr=False)


_STATE = TypeAdapter(State)


def _parse(text: str) -> State:
    phase, needs, attached, stop, came, disrupted, start, keeper, code = text.split()[:9]
    fields = {
        "phase": phase,
        "needs_entry_point": needs,
        "attached": attached,
        "stop": stop,
        "stop_came": int(came) / 1000,
        "disrupted": disrupted,
        "start": start,
        "keeper": keeper,
        "exit_code": None if code == "-1" else code,
    }
    return _STATE.validate_python(fields | {"text": text})


@dataclass(frozen=True)
class Launcher:
    """A launcher, by its pid here and its start in ticks. Requests raise `LauncherError`."""

    pid: int
    started: int

    @classmethod
    def at(cls, pid: int) -> Self | None:
        """Return the launcher that has this pid, if that is one, and it takes requests."""
        if processes.read(pid, "comm") not in _NAMES:
            return None
        process, pids = processes.look(pid), processes.status(pid).get("NSpid", "").split()
        is_first = process and not process.dead and pids[1:] and pids[-1] == "1"
        return cls(pid, process.started) if process and is_first else None

    @classmethod
    def find_all(cls) -> list[Self]:
        pids = (int(entry.name) for entry in os.scandir("/proc") if entry.name.isdigit())
        return list(filter(None, map(cls.at, pids)))

    @property
    def alive(self) -> bool:
        process = processes.look(self.pid)
        return process is not None and process.started == self.started and not process.dead

    def state(self) -> State:
        return self._ask("state")

    def wait(self, seen: State, timeout: float | None = None) -> State:
        """Return the state as soon as it is not the one `seen`, or that one at the timeout."""
        with self._request("wait", seen.text) as connection:
            poll = select.poll()
            poll.register(connection, select.POLLIN)
            if poll.poll(None if timeout is None else timeout * 1000):
                return self._answer(connection, "wait")
        return seen

    def give_image(
        self, entrypoint: Sequence[str], cmd: Sequence[str], stop_signal: int = signal.SIGTERM
    ) -> State:
        """Pass on the image's settings. A container that has a command uses only the last."""
        return self._ask("image", f"{stop_signal:d}", str(len(entrypoint)), *entrypoint, *cmd)

    def mark_disrupted(self) -> State:
        """Say that the pod is being taken away, so that no exit of its job counts as its end."""
        return self._ask("disrupted")

    def mark_deleted(self) -> State:
        """Say that the pod is being deleted. In a Job's pod, the exit code 0 then becomes 75."""
        return self._ask("deleted")

    def mark_wanted(self) -> State:
        """Say that it is not. In a Job's pod, the exit code 0 waits ten seconds for either word."""
        return self._ask("wanted")

    def pass_stop_on(self) -> State:
        """Have the held stop signal, if any, sent to the job."""
        return self._ask("pass")

    def attach(self) -> socket.socket:
        """Become the launcher's one shim, for as long as the result stays open.

        The launcher then holds a stop signal, starts nothing, and outlasts its job. If the shim
        goes without `release` or `end`, it keeps that up for ten seconds, for the next one.
        """
        with self._request("attach") as connection:
            self._answer(connection, "attach")
            return connection.dup()

    def adopt(self, keeper: int) -> State:
        """Name a restored keeper, by its pid in the container, once it is the launcher's child."""
        return self._ask("adopt", str(keeper))

    def start(self, variables: Mapping[str, str] | None = None) -> State:
        """Start the command with these further variables, or count an adopted job as running."""
        return self._ask("start", *map("=".join, (variables or {}).items()))

    def release(self) -> State:
        """Once the shim has gone, go on as without one: start the job, or exit with its code."""
        return self._ask("release")

    def end(self) -> State:
        """Become idle. The job is about to be killed, which is not its end."""
        return self._ask("end")

    def _ask(self, verb: str, *words: str) -> State:
        with self._request(verb, *words) as connection:
            return self._answer(connection, verb)

    @contextlib.contextmanager
    def _request(self, *words: str) -> Iterator[socket.socket]:
        request = b"".join(os.fsencode(word) + b"\0" for word in words)
        connection, far_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with connection:
            connection.settimeout(_TIMEOUTS.get(words[0], _TIMEOUT))
            try:
                with far_end, self._connect() as requests:
                    socket.send_fds(requests, [request], [far_end.fileno()])
            except OSError as error:
                raise self._error(f"cannot be reached: {error}") from None
            yield connection

    def _connect(self) -> socket.socket:
        descriptor = copy_descriptor(self.pid, _CLIENTS_END)
        try:
            if not self.alive:  # Its pid may be another's by now.
                raise ProcessLookupError
            requests = socket.socket(fileno=descriptor)
        except OSError:
            os.close(descriptor)
            raise
        requests.settimeout(_TIMEOUT)
        return requests

    def _answer(self, connection: socket.socket, verb: str) -> State:
        try:
            verdict, _, text = connection.recv(_LONGEST_ANSWER).decode().partition(" ")
            state = _parse(text)
        except (OSError, ValueError):
            raise self._error(f"has not answered `{verb}`") from None
        if verdict != "ok":
            raise LauncherError(f"the pod's launcher, which is {state.phase}, refuses `{verb}`")
        return state

    def _error(self, what: str) -> LauncherError:
        # A first process closes its descriptors well before it is dead.
        if not (self.alive and processes.descriptors(self.pid)):
            return LauncherGone("the pod's container has ended")
        return LauncherError(f"the pod's launcher {what}")
