"""Starts another shim if this one dies."""

import os
import subprocess
import sys

from decamp.executors.state.member_dir import MemberFolder

MODULE = "decamp.executors.shim"
_STAND_BY = 'read -r _; printf %s "$FOLDER" | "$PYTHON" -P -m "$MODULE"'


def start_standby(folder: MemberFolder) -> subprocess.Popen[bytes]:
    """Start a process that starts another shim when this one dies, even without an executor.

    Otherwise nobody would enforce the member's lease. It is a shell that names neither Python nor
    decamp, so that a `pkill` of either spares it.
    """
    names = {"FOLDER": str(folder.path), "PYTHON": sys.executable, "MODULE": MODULE}
    return subprocess.Popen(
        ["/bin/sh", "-c", _STAND_BY],
        stdin=subprocess.PIPE,
        env=os.environ | names,
        start_new_session=True,
    )
