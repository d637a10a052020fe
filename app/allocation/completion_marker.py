"""Proof that a job has finished, which needs no engine and outlives its checkpoints."""

from typing import Literal

from decamp.allocation.exec_options import COMMAND, VERSIONS, ExecOptions, digest
from decamp.allocation.job_lock import fetch
from decamp.errors import DecampError
from decamp.events.values import Model
from decamp.executors.images.store import Store


class CompletionMarker(Model):
    v: Literal[1] = 1
    job: str
    """Its UID."""
    submission: str
    attempt: str


def read(store: Store, options: ExecOptions) -> CompletionMarker | None:
    try:
        return CompletionMarker.model_validate_json(fetch(store, _key(options)))
    except KeyError:
        return None
    except ValueError:
        raise DecampError(
            f"{store.locate(_key(options))} says that {options.name} has finished, but it is "
            "damaged or a later decamp wrote it; upgrade decamp, or delete it to run the job again"
        ) from None


def write(store: Store, options: ExecOptions, marker: CompletionMarker) -> None:
    store.put(_key(options), marker.model_dump_json().encode())
    store.sync(options.folder)


def withdraw(store: Store, options: ExecOptions) -> None:
    """The job is being run again, and a requeue must not take it for finished."""
    store.delete(_key(options))
    store.sync(options.folder)


def _key(options: ExecOptions) -> str:
    """One for each command, since the steps of one batch script share its name."""
    marks = options.marks()
    return f"{options.folder}/finished-{digest(marks[COMMAND], marks[VERSIONS])}.json"
