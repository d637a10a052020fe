"""What this process may do. User 0 alone proves nothing, as a container may drop capabilities."""

import os

from decamp.executors.linux import processes

_CAP_CHOWN, _CAP_SETGID, _CAP_SETUID = 0, 6, 7


def may_change_user() -> bool:
    """Whether we may take on another user's ids and groups, and give files to that user."""
    # A user namespace that was made without privileges has every capability, but not this.
    if os.geteuid() != 0 or processes.read(os.getpid(), "setgroups") == b"deny\n":
        return False
    held = int(processes.status(os.getpid())["CapEff"], 16)
    return all(held >> each & 1 for each in (_CAP_CHOWN, _CAP_SETGID, _CAP_SETUID))
