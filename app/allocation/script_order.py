"""Recognises a command in a requeued script by its place there, since its words may change."""

import contextlib
from typing import Literal

from decamp.allocation.exec_options import ExecOptions, digest
from decamp.allocation.job_lock import fetch
from decamp.events.values import Model
from decamp.executors.images.store import Store


class _Place(Model):
    attempt: str
    position: int
    """How many wrappers of this name had come before it in its allocation."""
    program: str


class _Record(Model):
    v: Literal[1] = 1
    submission: str
    latest: _Place
    runner: _Place | None = None
    """The last wrapper that took the job, and did not just find it finished or refuse it."""


class ScriptOrder:
    """A wrapper's place in its script. Only the holder of the job's lock may use it. It blocks."""

    def __init__(self, store: Store, options: ExecOptions, attempt: str) -> None:
        self._store, self._key = store, f"{options.folder}/order.json"
        self._submission = options.submission
        was = self._read()
        follows = was is not None and was.latest.attempt == attempt
        self._place = _Place(
            attempt=attempt,
            position=was.latest.position + 1 if was and follows else 0,
            program=digest(options.spec.command[0], options.spec.cwd),
        )
        runner = was.runner if was else None
        self.is_requeued = (
            runner is not None
            and runner.attempt != attempt
            and (runner.position, runner.program) == (self._place.position, self._place.program)
        )
        """Whether the job was last run from this place, in an earlier allocation."""
        self._write(runner)

    def take_job(self) -> None:
        self._write(self._place)

    def _read(self) -> _Record | None:
        with contextlib.suppress(KeyError, ValueError):  # Without it, commands must match exactly.
            record = _Record.model_validate_json(fetch(self._store, self._key))
            return record if record.submission == self._submission else None
        return None

    def _write(self, runner: _Place | None) -> None:
        record = _Record(submission=self._submission, latest=self._place, runner=runner)
        self._store.put(self._key, record.model_dump_json().encode())
