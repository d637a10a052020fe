"""The leader's address and secret, which it keeps in the store until its followers have joined."""

import contextlib
import secrets
from typing import Literal

from pydantic import Field

from decamp.allocation.exec_options import ExecOptions, digest
from decamp.allocation.job_lock import fetch
from decamp.allocation.schedulers import Step
from decamp.events.values import Model
from decamp.executors.images import ImageError
from decamp.executors.images.store import Store

TO_JOIN = 180.0
"""How long tasks wait for each other. NFS may hide a new file from other nodes for a minute."""


class Contact(Model):
    v: Literal[1] = 1
    hosts: tuple[str, ...]
    port: int
    secret: str = Field(default_factory=lambda: secrets.token_hex(32), repr=False)


def publish(store: Store, options: ExecOptions, step: Step, contact: Contact) -> None:
    """In a folder, the store makes every file readable by its owner alone."""
    store.put(_key(options, step), contact.model_dump_json().encode())


def withdraw(store: Store, options: ExecOptions, step: Step) -> None:
    store.discard([_key(options, step)])


def read(options: ExecOptions, step: Step) -> Contact | None:
    with contextlib.suppress(KeyError, ValueError, ImageError):  # The leader may yet create it all.
        return Contact.model_validate_json(fetch(options.open_store(), _key(options, step)))
    return None


def _key(options: ExecOptions, step: Step) -> str:
    return f"{options.folder}/step-{digest(step.id)}.json"
