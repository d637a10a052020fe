"""What each of NVIDIA's Xid errors asks for.

The table follows the immediate actions of NVIDIA's catalogue of October 2025, at
https://docs.nvidia.com/deploy/xid-errors/analyzing-xid-catalog.html.
"""

from typing import Literal

Action = Literal["ignore", "checkpoint", "restart", "distrust"]

_FOLLOW_ANOTHER = (43, 45, 154)
"""These follow another Xid or a job's own exit, and add no information."""
_HARMLESS = (14, 37, 38, 44, 66, 67, 93, 106, 107, 108, 121, 137, 141, 152, 153, 157, 160, 161)
_WEAR = (63, 92)
"""The catalogue ignores these too. The memory is still correct, but a save is cheap."""
_BUGS = (13, 31, 68)
"""The catalogue restarts the application. But they are mostly a bug in one process, which is told
of it by CUDA, and need not be the job's main one. NVIDIA's device plugin ignores them too."""
_RESTART = (
    *(8, 11, 25, 32, 39, 40, 41, 60, 69, 70, 71, 72, 75, 76, 77, 80, 82, 83, 84, 85, 86, 88, 89),
    *(94, *range(96, 106), *range(126, 136), 139),
)
_TABLE: dict[int, tuple[Action, str]] = {
    **dict.fromkeys(_FOLLOW_ANOTHER, ("ignore", "noise")),
    **dict.fromkeys(_HARMLESS, ("ignore", "none")),
    **dict.fromkeys(_WEAR, ("checkpoint", "wear")),
    **dict.fromkeys(_BUGS, ("ignore", "application")),
    **dict.fromkeys(_RESTART, ("restart", "application")),
}
_UNKNOWN: tuple[Action, str] = ("distrust", "card")


def action(xid: int) -> Action:
    """Look up an Xid's action. `restart` means the job's state is corrupt but the GPU is fine."""
    return _TABLE.get(xid, _UNKNOWN)[0]


def blame(xid: int) -> str:
    return _TABLE.get(xid, _UNKNOWN)[1]
