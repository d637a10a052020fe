"""The files that a job's processes hold open or mapped, which CRIU opens again by their paths."""

import contextlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from pydantic import JsonValue

from decamp.events.commands import Prepare
from decamp.events.compatibility import refuse_restore
from decamp.events.manifest import Manifest, MappedFile
from decamp.events.values import Model
from decamp.executors.failures import heed
from decamp.executors.folder import Site
from decamp.executors.images import threads
from decamp.executors.job import Job
from decamp.executors.methods import held, links
from decamp.executors.runtimes.place import Place


class _Layout(Model):
    links: dict[str, str]
    open_files: list[held.HeldFile] = []  # noqa: RUF012


class OpenFiles:
    def __init__(self, job: Job, order: Prepare, site: Site, place: Place) -> None:
        self._job, self._order, self._site, self._place = job, order, site, place
        self._links: dict[str, str] = {}

    def before_dump(self) -> None:
        """While the job still runs."""
        # From a cold disk this takes seconds, which pass while the driver works.
        threads.aside(partial(held.mapped_files, self._on_host(), self._carried()))

    def after_dump(self) -> None:
        """Also after one that failed."""
        self._links = links.collect(self._job.pids())

    def describe(self) -> tuple[tuple[MappedFile, ...], dict[str, JsonValue]]:
        """The manifest's `files`, and what to add to its layout."""
        spec = self._order.spec
        exempt = [Path(spec.log).resolve(), *self._carried()]
        open_files = held.describe(self._on_host(), spec.owner, exempt)
        layout = _Layout(links=self._links, open_files=open_files)
        return held.mapped_files(self._on_host(), self._carried()), layout.model_dump()

    def check(self, manifest: Manifest) -> None:
        """Raise if a file that stays behind is not as the image knew it."""
        now = held.describe_all(was.path for was in manifest.files)
        changed = [was.path for was, is_ in zip(manifest.files, now, strict=True) if was != is_]
        if changed and (image := self._order.image):
            gpus = () if self._site.drill else self._order.gpus
            origin = image.origin.model_copy(update={"gpus": image.origin.gpus[: len(gpus)]})
            image = image.model_copy(update={"origin": origin})
            heed(refuse_restore(image, self._site.host, gpus, changed_files=changed))
        layout = _Layout.model_validate(manifest.layout)
        self._place.remark(held.check(layout.open_files, self._order.spec.owner))

    def amend(self, manifest: Manifest) -> None:
        """Change CRIU's record of the files, once the sandbox is built."""

    @contextlib.contextmanager
    def provided(self, manifest: Manifest) -> Iterator[None]:
        """Around CRIU's restore."""
        with links.provided(_Layout.model_validate(manifest.layout).links, self._order.spec.owner):
            yield

    def _on_host(self) -> list[int]:
        """The processes whose paths are the host's. A container accounts for its own files."""
        return [] if self._order.spec.bundle else self._job.pids()

    def _carried(self) -> list[Path]:
        return [Path(path).resolve() for path in self._job.homes]
