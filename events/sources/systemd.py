"""Whether this machine is shutting down, as systemd knows it."""

import logging
import subprocess

import anyio

log = logging.getLogger(__name__)

_TIMEOUT = 5.0
_MANAGER = ("systemctl", "is-system-running")
_LOGIND = (
    *("busctl", "get-property", "org.freedesktop.login1", "/org/freedesktop/login1"),
    *("org.freedesktop.login1.Manager", "PreparingForShutdown"),
)


async def is_shutting_down() -> bool:
    """False on a machine that systemd does not run."""
    state = await _ask(_MANAGER)
    if state in ("stopping", "offline", ""):
        return state == "stopping"
    # A kubelet stops its pods while it delays the shutdown, of which only logind knows by then.
    return await _ask(_LOGIND) == "b true"


async def _ask(command: tuple[str, ...]) -> str:
    """Return a command's output. Its exit status is ignored, since it is 1 for most answers."""
    with anyio.move_on_after(_TIMEOUT):
        try:
            done = await anyio.run_process(command, stdin=subprocess.DEVNULL, check=False)
        except OSError:
            return ""
        return done.stdout.decode(errors="replace").strip()
    log.warning("%s does not say whether the machine is shutting down", command[0])
    return ""
