"""Runs one turn of the core, and applies its decisions in a crash-safe order.

Nothing is sent that is not in the journal, and no input is acknowledged before that. A crash at
any point therefore loses nothing: a successor gets the inputs again, and derives the commands.
"""

from collections.abc import Iterable
from typing import Protocol

from decamp.events.commands import Command
from decamp.events.values import Instant
from decamp.policy.core import Core, Input, Output


class CoreCrashed(Exception):
    """The core raised an exception, so its state must be rebuilt from the journal."""


class Effects(Protocol):
    """The I/O of a turn. The engine, `decamp exec` and the simulator each have their own."""

    async def journal(self, out: Output) -> None:
        """Return once the changed records are durable."""

    async def send(self, commands: list[Command]) -> None:
        """Send the commands, any of which may be lost."""

    async def publish(self, out: Output) -> None:
        """Publish the decisions and outcomes."""

    async def acknowledge(self) -> None:
        """Acknowledge the turn's inputs, so that they are not delivered again."""


async def take_turn(core: Core, now: Instant, inputs: Iterable[Input], effects: Effects) -> Output:
    try:
        out = core.handle(now, *inputs)
    except Exception as error:
        raise CoreCrashed(repr(error)) from error
    await effects.journal(out)
    await effects.send(out.commands)
    await effects.publish(out)
    await effects.acknowledge()
    return out
