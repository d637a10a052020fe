"""Follows the core's outbox, and gives each call to the queue of its rule's webhook."""

import contextlib
from collections.abc import AsyncIterator, Callable

import anyio
from anyio.abc import TaskGroup

from decamp.policy.calls.receiver import Receiver, Timing
from decamp.policy.core import CallAttempted, Output
from decamp.policy.core.state.fleet import Fleet
from decamp.rules import RuleSet
from decamp.rules.schema import Webhook

_TIMING = Timing()


class Sender:
    def __init__(
        self,
        tasks: TaskGroup,
        fleet: Fleet,
        source: str,
        report: Callable[[CallAttempted], None],
        timing: Timing,
    ) -> None:
        self._tasks, self._fleet, self._source, self._timing = tasks, fleet, source, timing
        self._report = lambda id_, error: report(CallAttempted(id_, error))
        self._rules: RuleSet | None = None
        self._receivers: dict[Webhook, Receiver] = {}
        self._placed: dict[str, Receiver] = {}
        """By the call's id. A delivered call stays until the core has deleted it."""

    def follow(self, out: Output) -> None:
        """Take up a turn's changes. Call it after each turn, once that is journalled."""
        if self._fleet.rules is self._rules:
            for table, id_ in out.records:
                if table == "calls":
                    self._place(id_)
            return
        self._rules = self._fleet.rules
        for id_ in {**self._fleet.state.calls, **self._placed}:
            self._place(id_)
        for webhook in self._receivers.keys() - {rule.call for rule in self._rules.rules}:
            self._receivers.pop(webhook).close()

    def _place(self, id_: str) -> None:
        call = self._fleet.state.calls.get(id_)
        rule = self._fleet.rules.get(call.data.rule) if call else None
        receiver = self._receiver(rule.call) if rule and rule.call else None
        if receiver is self._placed.get(id_):
            return
        if former := self._placed.pop(id_, None):
            former.remove(id_)
        if call and receiver:
            self._placed[id_] = receiver
            receiver.add(call)

    def _receiver(self, webhook: Webhook) -> Receiver:
        if webhook not in self._receivers:
            self._receivers[webhook] = Receiver(webhook, self._source, self._timing, self._report)
            self._tasks.start_soon(self._receivers[webhook].deliver)
        return self._receivers[webhook]


@contextlib.asynccontextmanager
async def sending(
    fleet: Fleet, source: str, report: Callable[[CallAttempted], None], timing: Timing = _TIMING
) -> AsyncIterator[Sender]:
    """Deliver calls in the background. `report` gets each attempt's result, for the next turn."""
    failure = None
    async with anyio.create_task_group() as tasks:
        try:
            yield Sender(tasks, fleet, source, report, timing)
        except Exception as error:  # Re-raised below, so no ExceptionGroup wraps it.
            failure = error
        tasks.cancel_scope.cancel()
    if failure:
        raise failure
