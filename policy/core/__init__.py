"""The decisions, with no I/O, clock or randomness.

Notices become *conditions* on nodes. For each job, the rules turn conditions and timers into
*intents*; `review` picks the strongest, and `admission` says when its save may start. `comeback`
finds the next node. Commands are never queued: `owed` derives them from the state.
"""

from decamp.policy.core.core import Core
from decamp.policy.core.inputs.messages import (
    Bound,
    Input,
    Listening,
    Noticed,
    Reloaded,
    ReloadFailed,
    Unreadable,
)
from decamp.policy.core.state.fleet import Output

__all__ = [
    "Bound",
    "Core",
    "Input",
    "Listening",
    "Noticed",
    "Output",
    "ReloadFailed",
    "Reloaded",
    "Unreadable",
]
