"""A machine's listeners, which stand in for the servers that were suspended there."""

import math
from collections.abc import Iterator, Mapping

from decamp.events.commands import Listen, Listener
from decamp.events.reports import ListenerState
from decamp.events.values import Instant
from decamp.simulator.world.accounting import Account


class Listeners:
    def __init__(self, node: str, accounts: Mapping[str, Account]) -> None:
        self.by_job: dict[str, Listener] = {}
        self._node, self._accounts = node, accounts
        self._expires = -math.inf

    def take(self, command: Listen) -> None:
        if command.expires >= self._expires:
            self._expires = command.expires
            self._replace({listener.job: listener for listener in command.listeners})

    def close(self) -> None:
        """Drop every listener and its clients, as the end of the agent does."""
        self._replace({})

    def states(self) -> tuple[ListenerState, ...]:
        return tuple(
            ListenerState(
                job=job,
                bound=listener.bind,
                waiting=any(self._waiting_since(job)),
                local=self._accounts[job].workload.loopback,
            )
            for job, listener in self.by_job.items()
        )

    def waiting_since(self) -> list[Instant]:
        """List when each client that waits here connected."""
        return [since for job in self.by_job for since in self._waiting_since(job)]

    def _waiting_since(self, job: str) -> Iterator[Instant]:
        clients = self._accounts[job].demand.waiting
        return (client.connected for client in clients if client.node == self._node)

    def _replace(self, listeners: dict[str, Listener]) -> None:
        for job in self.by_job.keys() - listeners.keys():
            self._accounts[job].demand.refuse(self._node)
        self.by_job = listeners
