"""The decisions, with no I/O, clock or randomness.

Each package may import only those that are listed below it:

    queries      Answers `status` and `plan`, and changes nothing.
    core         The entry point, `Core.handle`, and the order of a turn.
    inputs       Takes in notices, requests, reports and heartbeats.
    recovery     Adopts jobs whose records were lost.
    runs         The state machine, and the reconciler that drives each job through it.
    intents      Evaluates the rules, and holds back moves that can wait.
    scheduler    Chooses the nodes and the checkpoint for a job's next run.
    nodes        Says what a notice, a silence or a lease means for a node.
    checkpoints  Chooses methods, estimates saves, and drills and prunes checkpoints.
    outputs      Derives commands, outcomes and statistics.
    state        The records, their journal schema, and the indexes and queues.
"""

from decamp.policy.core.core import Core
from decamp.policy.core.inputs.messages import (
    Bound,
    CallAttempted,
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
    "CallAttempted",
    "Core",
    "Input",
    "Listening",
    "Noticed",
    "Output",
    "ReloadFailed",
    "Reloaded",
    "Unreadable",
]
