"""A job's spec, stored beside its images as an image of one file, and so as private as they are."""

import tempfile
import time
from pathlib import Path

from pydantic import ValidationError

from decamp.events.commands import SPEC_NUMBER
from decamp.events.manifest import Manifest
from decamp.events.model import Host, JobSpec, Origin
from decamp.executors.images import transfer
from decamp.executors.images.store import Store

_FILE = "spec.json"


def write(store: Store, job: str, spec: JobSpec) -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, _FILE).write_text(spec.model_dump_json())
        streams = transfer.upload(store, job, SPEC_NUMBER, 0, Path(folder))
    manifest = Manifest(
        job=job,
        checkpoint=SPEC_NUMBER,
        method="application",
        final=False,
        created=time.time(),
        origin=Origin(host=Host(store=store.id)),
        streams=streams,
    )
    transfer.commit(store, manifest)


def read(store: Store, manifest: Manifest) -> JobSpec | None:
    with tempfile.TemporaryDirectory() as folder:
        transfer.download(store, manifest, Path(folder))
        try:
            return JobSpec.model_validate_json(Path(folder, _FILE).read_bytes())
        except (FileNotFoundError, ValidationError):
            return None
