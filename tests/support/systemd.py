"""Stand-ins for the two programs that an executor asks whether its machine is shutting down."""

import os

_SYSTEMCTL = """#!/bin/sh
[ "$*" = is-system-running ] || exit 64
cat "$0.says"
[ "$(cat "$0.says")" = running ]
"""
_BUSCTL = """#!/bin/sh
[ "$1 $5" = "get-property PreparingForShutdown" ] || exit 64
cat "$0.says"
"""


class Systemd:
    """For executors that are started with `env`."""

    def __init__(self, folder):
        folder.mkdir()
        self._folder = folder
        for name, script in {"systemctl": _SYSTEMCTL, "busctl": _BUSCTL}.items():
            (folder / name).write_text(script)
            (folder / name).chmod(0o755)
        self.env = {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}
        self.set("running")

    def set(self, state, *, delaying=False):
        """While a shutdown is delayed by a lock, systemd itself still says `running`."""
        (self._folder / "systemctl.says").write_text(f"{state}\n")
        (self._folder / "busctl.says").write_text(f"b {str(delaying).lower()}\n")
