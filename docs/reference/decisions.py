"""The values of a decision's `event`: those that the core's code says, each with its meaning."""

import ast
from pathlib import Path
from typing import get_args

from tables import table

from decamp.events.api import NodeRequest
from decamp.policy import core

MEANINGS = {
    "submitted": "The job was accepted",
    "asked": "Something was asked of it by hand",
    "notice": "A notice came, about this node or job",
    "repeat": "A late copy of a notice came, and changed nothing",
    "withdrawn": "A notice was withdrawn, or the job no longer has to make room",
    "ruled": "The rules were asked about an event, a state or a timer, and this is what they say",
    "held": "Something is wanted of the job, and must wait",
    "late": "Its save is not expected to end before the deadline",
    "save": "A save has begun",
    "saved": "A checkpoint is committed",
    "save_failed": "A save has failed",
    "stop": "It is being stopped without a save",
    "suspended": "It is stopped until it is resumed",
    "resumed": "A rule or a client has put it back in the queue",
    "call": "A rule's call was put in the outbox",
    "call_failed": "A receiver has failed to take a call, which is tried again",
    "call_dropped": "Calls are lost, because the outbox is full or their rule has gone",
    "calls_delivered": "A receiver that had failed has taken all the calls that waited",
    "pod": "A pod was given to it, was taken away or deleted, or is to be replaced",
    "placed": "Its next node is chosen",
    "waiting": "No node can take it now",
    "abandoned": "It will not start on the chosen node after all",
    "start_failed": "A start or a restore has failed",
    "cold_start": "It starts from nothing, since no checkpoint can be used",
    "running": "It runs, after a start or a restore",
    "remark": "Its node has news for its owner, such as a hook that failed",
    "ended": "It has succeeded or failed, or was cancelled",
    "lease": "Its lease on a silent node is still being renewed, has run out, or is cut short",
    "fenced": "Its copy on a silent node is given up",
    "found": "A checkpoint, or a part of a gang, that the engine had no record of was found",
    "adopted": "The engine took charge of a running job that it had no record of",
    "verified": "Its checkpoints were read and checked",
    "drill": "A node was asked to restore a checkpoint, as a test",
    "drilled": "What came of that",
    "pinned": "A checkpoint was pinned or unpinned",
    "refused": "A request or a notice was refused, or a move failed its check",
    "joined": "The node joined the fleet",
    "silent": "Its heartbeats have stopped",
    "heard": "They have begun again",
    "lost": "It is known to be gone",
    "rival": "Two executors claim its name",
    "drain": "It was drained by hand",
    "cordon": "It was cordoned",
    "uncordon": "It was put back in service",
    "fence": "It was declared dead by hand",
    "paused": "Voluntary moves are held by hand",
    "unpaused": "They are allowed again",
    "breaker": "Voluntary moves are held after too many of them",
    "reloaded": "New rules are in force",
    "reload_failed": "The rules on disk have mistakes, so the old ones stay",
    "malformed": "A message could not be read",
    "junk": "More messages were malformed or refused than are told one by one",
}


def lines(_: str) -> list[str]:
    said = _said()
    events = [each for each in MEANINGS if each in said] + sorted(said - set(MEANINGS))
    return table(("`event`", "Meaning"), ((f"`{it}`", MEANINGS.get(it, "")) for it in events))


def _said() -> set[str]:
    events = set(get_args(NodeRequest.model_fields["verb"].annotation))
    for file in Path(core.__file__).parent.rglob("*.py"):
        for call in ast.walk(ast.parse(file.read_text())):
            if (
                isinstance(call, ast.Call)
                and getattr(call.func, "attr", None) == "record"
                and len(call.args) == 3
            ):
                event = call.args[1]
                choices = (event.body, event.orelse) if isinstance(event, ast.IfExp) else (event,)
                events |= {each.value for each in choices if isinstance(each, ast.Constant)}
    return events
