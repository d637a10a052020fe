"""Reloads the rules when their files change. A change applies in full or not at all."""

import logging
import signal
import time
from pathlib import Path

import anyio
import anyio.to_thread

from decamp.policy.core import Reloaded, ReloadFailed
from decamp.rules import RulesError, RuleSet, fingerprint, load_rules

log = logging.getLogger(__name__)

_POLL = 0.5
_RULES_RAISE = "the new ones trip a fault in the engine, whose log has more"


class RuleReloader:
    def __init__(self, path: Path | None) -> None:
        self._paths = [path] if path else []
        self._seen = fingerprint(*self._paths)
        self.rules = load_rules(*self._paths)
        self._in_force: object = self._seen
        self.news: list[Reloaded | ReloadFailed] = []
        """The reload results that the core has yet to take. Only the last of each type matters."""
        self._before: tuple[RuleSet, float] | None = None
        """The rules that the last change replaced, and when."""

    def roll_back(self, within: float) -> bool:
        """Undo a rule change made in the last `within` seconds. Return whether there was one."""
        if self._before is None or time.monotonic() > self._before[1] + within:
            return False
        (self.rules, _), self._before = self._before, None
        self._in_force, self.news = None, [ReloadFailed(_RULES_RAISE)]
        log.error("the old rules are in force again: %s", _RULES_RAISE)
        return True

    async def watch_signal(self) -> None:
        with anyio.open_signal_receiver(signal.SIGHUP) as signals:
            async for _ in signals:
                await self._reload()

    async def watch_files(self) -> None:
        """Poll the files' contents and reload on a change. This also sees a ConfigMap update."""
        before = self._seen
        while self._paths:
            await anyio.sleep(_POLL)
            now = await anyio.to_thread.run_sync(fingerprint, *self._paths)
            # Wait for two equal polls, since a half-written file may still be valid.
            if now == before != self._seen:
                await self._reload()
            before = now

    async def _reload(self) -> None:
        self._seen = await anyio.to_thread.run_sync(fingerprint, *self._paths)
        try:
            rules = await anyio.to_thread.run_sync(load_rules, *self._paths)
        except RulesError as error:
            log.error("the old rules stay in force:\n%s", error)
            self._refuse(str(error)[:4000])
        except Exception:
            log.exception("the old rules stay in force: %s", _RULES_RAISE)
            self._refuse(_RULES_RAISE)
        else:
            if self._seen != self._in_force:
                self._before, self._in_force = (self.rules, time.monotonic()), self._seen
            self.rules, self.news = rules, [Reloaded(rules)]

    def _refuse(self, cause: str) -> None:
        good = [each for each in self.news if isinstance(each, Reloaded)]
        self.news = [*good, ReloadFailed(cause)]
