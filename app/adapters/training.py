"""One training under decamp: whether it may resume and save, and when its ranks do so."""

from __future__ import annotations

import atexit
import contextlib
import os
import shutil
import signal
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol

from ..handshake import Requests
from . import best, randomness, report, saves
from .first_training import Claim
from .origin import Origin
from .ranks import Ranks
from .saves import Save
from .versions import Framework

VOTE_EVERY = 1.0
"""Seconds. The ranks turn this into a number of steps, which they must all count alike."""

_TIME_TO_BEGIN = 1800.0
"""How long a rank with a save waits for the others to come to the training."""
_TIME_TO_STEP = 20.0
"""The same after a step, by when every rank that has an adapter has begun."""
_LATER = "it is not the job's first training, and a job that starts again begins with the first"


class Subject(Protocol):
    """What a framework's adapter tells of the training."""

    def device(self) -> Any: ...

    def obstacle(self, ranks: Ranks) -> str:
        """Say why this training cannot be saved correctly, if so."""

    def identity(self) -> Mapping[str, str]: ...

    def origin(self) -> Origin: ...

    def best_checkpoints(self) -> Iterable[best.Checkpoint]:
        """List the script's own checkpoints that it may load after the training."""

    def scripts_step(self) -> int:
        """Return the step of the checkpoint from which the script asks to resume, or 0."""

    def is_sharded(self) -> bool:
        """Say whether `write` gives each rank a file of shards."""

    def own_state(self) -> Mapping[str, object]:
        """Return what may differ between ranks, apart from the model's and optimizer's shards."""

    def write(self, folder: Path, rank: int, leads: bool) -> None:
        """Called in every rank. One rank on each node leads, and writes what all have in common."""


class Training:
    def __init__(self, framework: Framework, subject: Subject) -> None:
        self._framework, self._subject = framework, subject
        self._requests = Requests()
        self._claim: Claim | None = None
        self._saves = self._has_stepped = False
        self._warning = framework.warning
        self._failure = self._reason_to_stop = ""
        self._failed_request: str | None = None
        self._interval = self._countdown = 1
        self._last_vote = time.monotonic()

    def begin(self) -> tuple[Save, Any] | None:
        """Return the save to resume from, if any, and this rank's own state in it."""
        if not report.enter(self):
            self._turn_off("it runs within another training")
            return None
        try:
            self._device = self._subject.device()
            self.ranks = Ranks(self._device)
            resumed = None
            try:
                resumed = self._prepare()
            finally:
                self.ranks.post(self._facts(resumed[0] if resumed else None))  # Others wait for it.
            if resumed and not self._all_resume(resumed[0]):
                resumed = None
        except Exception as error:
            self._turn_off(f"its adapter failed with {error!r}")
            return None
        self._publish()
        return resumed

    def _prepare(self) -> tuple[Save, Any] | None:
        claim = Claim(self.ranks.rank)
        self._claim = claim if claim.take() else None
        if not self._claim:
            self._note_end()  # The script may have caught the first training's error, and gone on.
        if not self._framework.is_usable or _has_own_handler():
            return None
        if obstacle := self._obstacle():
            self._turn_off(obstacle)
            return None
        self._identity = {"number of ranks": str(self.ranks.size), **self._subject.identity()}
        self._origin = self._subject.origin()
        save = self._usable_save()
        if save:
            self._origin = self._origin.continuing(save.origin)
        resumed = (save, save.own_state(self.ranks.rank, self._device)) if save else None
        self._saves = True
        return resumed

    def _facts(self, save: Save | None) -> list[str]:
        facts = ["saves"] if self._saves else []
        if save:
            facts.append(f"has-{save.step}")
            facts += ["script-is-ahead"] if self._scripts_step() > save.step else []
        return facts

    def _all_resume(self, save: Save) -> bool:
        if not self.ranks.all_posted(f"has-{save.step}", _TIME_TO_BEGIN):
            self._warning = "the job's save is not loaded, since some ranks lack it"
            return False
        if self.ranks.all_posted("script-is-ahead", _TIME_TO_STEP):
            return False
        if self.ranks.rank == 0:
            report.say(f"resuming from step {save.step}")
        return True

    def _obstacle(self) -> str:
        if self.ranks.has_outsiders:
            return "the job has ranks outside its process group"
        if not self._claim:
            return _LATER
        return self._subject.obstacle(self.ranks)

    def _usable_save(self) -> Save | None:
        save = saves.find(self._requests.folder)
        if save and (objection := save.objection(self._identity, self._origin, self.ranks.rank)):
            self._warning = f"the job's save is not loaded, since {objection}"
            return None
        return save

    def _scripts_step(self) -> int:
        try:
            return self._subject.scripts_step()
        except Exception:  # It may be half written, or have stayed on the last node.
            return 0

    def put_back_best(
        self, save: Save, own_state: Mapping[str, Any], places: Mapping[str, str]
    ) -> dict[str, str]:
        """Every rank that resumes calls this. An error must end the job, or its result is wrong."""
        return best.put_back(own_state.get("carried", ()), places, save.folder, self.ranks)

    def offer(self, step: int, ready: bool = True) -> None:
        """Save if all nodes have been asked. Every rank calls this after the same steps."""
        if not self._has_stepped:
            self._has_stepped = True
            if self._saves and not self._all_save():
                self._turn_off("some of its ranks cannot, or have no adapter")
        self._countdown -= 1
        if self._saves and self._countdown <= 0:
            self._vote(step, ready)
            self._countdown, self._last_vote = self._interval, time.monotonic()

    def warn(self, warning: str) -> None:
        self._warning = warning
        self._publish()

    def stop_saving(self, reason: str) -> None:
        """Make no more saves. The ranks stop at their next vote, so any one may call this."""
        if self._saves:
            self._reason_to_stop = reason
            self.warn(f"{self._framework} cannot save this training any more: {reason}")

    def _all_save(self) -> bool:
        try:
            return self.ranks.all_posted("saves", _TIME_TO_STEP)
        except RuntimeError:  # The job can train without its key-value store.
            return False

    def _vote(self, step: int, ready: bool) -> None:
        request = self._sign_in()
        step_time = max(time.monotonic() - self._last_vote, 1e-6) / self._interval
        # The interval grows slowly, in case the first steps are not typical.
        wish = 1 if request else max(1, min(int(VOTE_EVERY / step_time), 2 * self._interval))
        asked, self._interval, willing = self.ranks.least(
            int(bool(request) and ready),
            wish,
            int(not (self._reason_to_stop or _has_own_handler())),
        )
        agreed = self._requests.confirm(request, bool(asked and willing), self.ranks.everyone)
        if not willing:
            self._turn_off()
        elif agreed and request:
            self._save(step, request)

    def _sign_in(self) -> str | None:
        """Return the request that this rank would answer now."""
        request = None
        try:
            request = self._requests.pending()
            if self._failed_request:
                if request == self._failed_request:
                    return None
                self._failed_request = None
                self._publish()
            if request:
                self._requests.sign_in()
        except OSError as error:
            self._note_failure(request, repr(error))
            return None
        return request

    def _save(self, step: int, request: str) -> None:
        draft, failure = saves.draft_in(self._requests.folder, request), ""
        generators = randomness.capture()
        try:
            self._write(draft, step)
            if self._requests.finish(request, lambda: self._commit(draft, step)):
                shutil.rmtree(draft, ignore_errors=True)  # It is left if the save was called off.
        except Exception as error:
            failure = repr(error)
            self._requests.fail()
        randomness.restore(generators)
        if not failure and not self._requests.wait(request):
            failure = "an error in another rank"
        if failure:
            shutil.rmtree(draft, ignore_errors=True)
            self._note_failure(request, failure)
        elif self._failure:
            self._failure = ""
            self._publish()

    def _write(self, draft: Path, step: int) -> None:
        assert self._claim
        mine = None
        try:
            own_state = self._subject.own_state()  # It may make collective calls.
            draft.mkdir(exist_ok=True)
            leads = self.ranks.rank == min(self._claim.local_ranks())
            carried = best.carry(self._subject.best_checkpoints() if leads else (), draft)
            mine = saves.pack({**own_state, "carried": carried}, self._device, draft)
        finally:
            own_states = self.ranks.gather(mine)  # The others wait in this call, whatever happens.
        if None in own_states:
            raise RuntimeError("another rank could not begin to save")
        self._subject.write(draft, self.ranks.rank, leads)
        if leads:
            sharded = self._subject.is_sharded()
            self._origin = self._origin.mark()
            saves.describe(Save(draft, step, sharded, self._identity, self._origin), own_states)

    def _commit(self, draft: Path, step: int) -> None:
        saves.commit(draft)
        report.say(f"saved at step {step}")

    def _note_failure(self, request: str | None, failure: str) -> None:
        """The executor gives a request up once no process says that it saves."""
        self._failed_request = request
        self._failure = f"{self._framework} trains on, but its last save failed with {failure}"
        self._publish()

    def end(self, finished: bool) -> None:
        self._saves = False
        report.publish(str(self._framework), False, training=self)
        report.leave(self)
        with contextlib.suppress(OSError):
            if self._claim and finished:
                self._note_end()
                self._claim.set_over(True)
            elif self._claim and not self._has_stepped:
                self._claim.give_back()

    def _note_end(self) -> None:
        with contextlib.suppress(OSError):
            if save := saves.find(self._requests.folder):
                save.origin.end()

    def reopen_after_crash(self) -> None:
        """If the program dies of an exception, let a launcher's next attempt be the first."""
        if self._claim:
            atexit.register(_reopen_after_crash, self._claim)

    def _turn_off(self, reason: str = "") -> None:
        self._saves = False
        if reason:
            self._warning = f"{self._framework} cannot save this training: {reason}"
        self._publish()

    def _publish(self) -> None:
        saves_now = self._saves and not (self._failed_request or self._reason_to_stop)
        report.publish(str(self._framework), saves_now, self._failure or self._warning, self)


def _reopen_after_crash(claim: Claim) -> None:
    if hasattr(sys, "last_value"):
        with contextlib.suppress(OSError):
            claim.set_over(False)


def is_gang() -> bool:
    return int(os.environ.get("DECAMP_MEMBERS") or 1) > 1


def _has_own_handler() -> bool:
    """Say whether the script answers decamp's signal itself. Lightning's handlers do not count."""
    number = signal.Signals.__members__.get(f"SIG{os.environ.get('DECAMP_SIGNAL')}")
    handler = signal.getsignal(number) if number else None
    handlers: list[Callable[..., object]] = getattr(handler, "signal_handlers", [handler])
    return any(
        callable(each)
        and each is not signal.default_int_handler
        and not getattr(each, "__qualname__", "").startswith("_SignalConnector.")
        for each in handlers
    )
