"""Proof that a job has finished, which needs no engine and outlives its checkpoints."""

from typing import Literal

from decamp.allocation.exec_options import COMMAND, VERSIONS, Plan, digest
from decamp.allocation.job_lock import fetch
from decamp.errors import DecampError
from decamp.events.values import Model
from decamp.executors.images.store import Store


class Receipt(Model):
    v: Literal[1] = 1
    job: str
    """Its UID."""
    submission: str
    attempt: str


def read(store: Store, plan: Plan) -> Receipt | None:
    try:
        return Receipt.model_validate_json(fetch(store, _key(plan)))
    except KeyError:
        return None
    except ValueError:
        raise DecampError(
            f"{store.locate(_key(plan))} says that {plan.name} has finished, but it is damaged or "
            "a later decamp wrote it; upgrade decamp, or delete it to run the job again"
        ) from None


def write(store: Store, plan: Plan, receipt: Receipt) -> None:
    store.put(_key(plan), receipt.model_dump_json().encode())
    store.sync(plan.folder)


def withdraw(store: Store, plan: Plan) -> None:
    """The job is being run again, and a requeue must not take it for finished."""
    store.delete(_key(plan))
    store.sync(plan.folder)


def _key(plan: Plan) -> str:
    """One for each command, since the steps of one batch script share its name."""
    marks = plan.marks()
    return f"{plan.folder}/finished-{digest(marks[COMMAND], marks[VERSIONS])}.json"
