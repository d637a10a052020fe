"""A record in the store that a job has finished. It needs no engine and outlives checkpoints."""

from typing import Literal

from decamp.allocation.exec_options import COMMAND, VERSIONS, ExecOptions, digest
from decamp.allocation.job_lock import fetch
from decamp.errors import DecampError
from decamp.events.values import Model
from decamp.executors.images.store import Store


class CompletionMarker(Model):
    v: Literal[1] = 1
    job: str
    """The job's UID."""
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
    """Delete the marker when the job is run again, so that a requeue does not skip the job."""
    store.delete(_key(options))
    store.sync(options.folder)


def _key(options: ExecOptions) -> str:
    """Return the marker's key. It is per command, as a batch script's steps share one job name."""
    marks = options.marks()
    return f"{options.folder}/finished-{digest(marks[COMMAND], marks[VERSIONS])}.json"
