"""Runs short `decamp` commands in forks of a process that has already imported them.

Tests run thousands, and imports are nine tenths of what each costs.
"""

import functools
import gc
import importlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
import weakref
from pathlib import Path

VERBS = {
    *("status", "explain", "logs", "run", "notify", "plan", "node", "checkpoints"),
    *("checkpoint", "move", "suspend", "resume", "cancel"),
}
_STARTING = threading.Lock()
_ENV = dict(os.environ)


def suits(arguments, env):
    """Not if an interpreter would start differently in that environment."""

    def at_start(variables):
        heeded = ("PYTHON", "LD_", "LC_", "LANG", "TZ")
        return {name: it for name, it in variables.items() if name.startswith(heeded)}

    return bool(arguments) and arguments[0] in VERBS and at_start(env) == at_start(_ENV)


def run(arguments, cwd, env, timeout):
    """Its exit code, output and errors."""
    server = _server()
    ours, theirs = socket.socketpair()
    with ours, tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        with theirs:
            socket.send_fds(server.line, [b"!"], [theirs.fileno(), out.fileno(), err.fileno()])
        ours.sendall(json.dumps([arguments, str(cwd), env, timeout], default=str).encode() + b"\n")
        code = ours.recv(16)
        said = [os.pread(each.fileno(), 2**30, 0).decode(errors="replace") for each in (out, err)]
    assert code, f"{arguments} was killed, or took over {timeout} s: {said}"
    return int(code), *said


def _server():
    """A test on a network of its own must never have its commands sent from another."""
    namespaces = (Path("/proc/thread-self/ns", kind).readlink() for kind in ("net", "mnt"))
    with _STARTING:
        return _server_in(*namespaces)


@functools.lru_cache(maxsize=2)
def _server_in(*_namespaces):
    """It keeps them in being, so no others can get their numbers."""
    return _Server()


class _Server:
    def __init__(self):
        self.line, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", __file__],
                env=_ENV,
                stdin=theirs,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
        weakref.finalize(self, _end, process, self.line)


def _end(process, line):
    line.close()
    process.kill()
    process.wait()


def _serve():
    from decamp.cli import cli

    for verb in VERBS:
        cli.get_command(None, verb)
    importlib.import_module("anyio._backends._asyncio")
    gc.freeze()  # A collection in a fork would copy every page that it looks at.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    requests = socket.socket(fileno=0)
    while descriptors := socket.recv_fds(requests, 1, 3)[1]:
        if os.fork() == 0:
            try:
                _obey(*descriptors)
            finally:
                os._exit(0)
        for each in descriptors:
            os.close(each)


def _obey(line, out, err):
    from decamp.cli import main

    for source, target in ((os.open(os.devnull, os.O_RDONLY), 0), (out, 1), (err, 2)):
        os.dup2(source, target)
    with open(line, closefd=False) as request:
        sys.argv[1:], cwd, env, timeout = json.loads(request.readline())
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, timeout)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    code = 1
    try:
        main()
    except SystemExit as end:
        code = end.code or 0
    except BaseException:
        traceback.print_exc()
    sys.stdout.flush()
    sys.stderr.flush()
    os.write(line, b"%d" % code)


if __name__ == "__main__":
    _serve()
