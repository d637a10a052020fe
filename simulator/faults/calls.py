"""Checks that every call is delivered or reported as dropped, whenever the engine crashes."""

from collections import Counter
from collections.abc import Iterator

from decamp.events.calls import Call
from decamp.policy.core import Output
from decamp.simulator.faults.data_loss import DataLoss
from decamp.simulator.world import World


class CallChecker:
    def __init__(self, world: World, data_loss: DataLoss) -> None:
        self._world, self._data_loss = world, data_loss
        self._made: Counter[str] = Counter()
        self._dropped: Counter[str] = Counter()
        """These two count by rule, from the decision log."""
        self._ends: set[tuple[str, str]] = set()
        """The rules that have to call because a job has ended, with that job."""
        self._rules = world.core.fleet.rules

    def note_turn(self, output: Output) -> None:
        before, self._rules = self._rules, self._world.core.fleet.rules
        for decision in output.decisions:
            if decision.event == "call":
                self._made[decision.rule or ""] += 1
            elif decision.event == "call_dropped":
                self._dropped[decision.rule or ""] += int(decision.figures.get("calls", 0))
            elif decision.event == "ended" and before is self._rules:
                sure = (it for it in before.calling if it.covers("job.ended") and not it.when)
                self._ends.update((rule.name, decision.uid or "") for rule in sure)

    def unsettled(self) -> Iterator[str]:
        if waiting := self._world.core.fleet.state.calls:
            yield f"call {min(waiting)} is still in the outbox"
        if self._data_loss.forgotten or self._data_loss.rolled_back:
            return
        taken: dict[str, Call] = {}
        for call in self._world.receiver.taken:
            if taken.setdefault(call.id, call) != call:
                yield f"two different calls have the id {call.id}"
        delivered = Counter(call.data.rule for call in taken.values())
        for rule in self._made - delivered - self._dropped:
            yield f"a call of rule {rule} was neither delivered nor reported as dropped"
        told = {(it.data.rule, it.data.uid) for it in taken.values() if it.kind == "job.ended"}
        for rule, uid in sorted(self._ends - told):
            if not self._dropped[rule]:
                yield f"rule {rule} has not called, although {uid} has ended"
