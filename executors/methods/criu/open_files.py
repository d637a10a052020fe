"""The files that a job's processes hold open or mapped, which CRIU opens again by their paths.

Where a path no longer leads to the file that was open, CRIU is given the image's copy in its place.
The copy is then deleted, so the processes hold it like any file that has been replaced.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from pydantic import JsonValue

from decamp.events.commands import Prepare
from decamp.events.manifest import Manifest
from decamp.events.reports import FailureKind
from decamp.events.values import Model
from decamp.executors.files import contents
from decamp.executors.files.mounts import Mounts
from decamp.executors.images.store import open_store
from decamp.executors.isolation import sandbox
from decamp.executors.methods.criu import (
    deleted_files,
    described_files,
    link_remap,
    program,
    protobuf,
)
from decamp.executors.protocol.failures import Failed
from decamp.executors.runtimes.environment import Environment
from decamp.executors.runtimes.process_tree import ProcessTree
from decamp.executors.state.member_dir import NodeConfig


class _Layout(Model):
    links: dict[str, str]


class OpenFiles:
    def __init__(
        self, job: ProcessTree, command: Prepare, node_config: NodeConfig, place: Environment
    ) -> None:
        self._job, self._owner = job, command.spec.owner
        self._node_config, self._environment = node_config, place
        self._links: dict[str, str] = {}
        self._copies: dict[str, Path] = {}
        """Each copy's path in the handshake folder, by the host path that it replaces."""

    def before_dump(self) -> None:
        """Do the slow part of saving the files while the job still runs."""
        self._environment.files.prepare_save(self._job.pids())

    def after_dump(self) -> None:
        """Copy deleted files into the dump, and remove CRIU's links, even if the dump failed."""
        images, made = self._job.folder.spool / program.IMAGES, link_remap.collect(self._job.pids())
        try:
            if (images / "inventory.img").exists():  # CRIU writes it last.
                nameless = [link for link, name in made.items() if not name]
                deleted_files.carry(images, nameless, self._owner)
        finally:
            link_remap.remove(made)
        self._links = {sandbox.outside(k): sandbox.outside(v) for k, v in made.items() if v}

    def describe(self) -> dict[str, JsonValue]:
        """Return the fields to add to the manifest's layout."""
        return _Layout(links=self._links).model_dump()

    def check(self, manifest: Manifest) -> None:
        self._environment.remark(described_files.check(manifest, self._owner))

    def amend(self, manifest: Manifest) -> None:
        """Change CRIU's record of the files, once the sandbox is built."""
        plan = self._environment.files.plan
        if plan.private:
            self._fetch_copies(manifest)
        if plan.private or plan.as_found:
            mounts, path = Mounts(), self._job.folder.data / program.IMAGES / "files.img"
            with protobuf.amending(path) as entries:
                for file in protobuf.files(entries, "reg"):
                    self._amend(file, mounts)

    @contextlib.contextmanager
    def provided(self, manifest: Manifest) -> Iterator[None]:
        """Provide deleted files and links for CRIU's restore, and delete the copies afterwards."""
        folder = self._job.folder
        copies = deleted_files.provide(folder.data / program.IMAGES, folder.handshake)
        with link_remap.provided(_Layout.model_validate(manifest.layout).links, self._owner):
            yield
        for copy in (*copies, *(folder.handshake / each for each in self._copies.values())):
            copy.unlink(missing_ok=True)

    def _fetch_copies(self, manifest: Manifest) -> None:
        """Download private copies under their own names, by which programs find a library."""
        node_config, folder = self._node_config, self._job.folder.handshake
        private = self._environment.files.plan.private
        for entry in private:
            self._copies[entry.path] = Path(deleted_files.new_folder(), Path(entry.path).name)
            (folder / self._copies[entry.path].parent).mkdir()
        files = {str(folder / self._copies[each.path]): each for each in private}
        contents.download(open_store(node_config.store, node_config.access), manifest, files, None)
        for path, entry in files.items():
            Path(path).chmod(entry.mode & 0o777)
            os.utime(path, ns=(entry.mtime_ns, entry.mtime_ns))
            for each in (path, Path(path).parent):
                os.chown(each, self._owner.uid, self._owner.gid)

    def _amend(self, file: protobuf.Message, mounts: Mounts) -> None:
        path = mounts.on_host(os.fsdecode(file.name)) if file.name else None
        if copy := self._copies.get(path or ""):
            file.name = bytes(deleted_files.HANDSHAKE / copy)
        elif path in self._environment.files.plan.as_found:
            file.ClearField("size")


class PodOpenFiles(OpenFiles):
    """A pod's files travel whole, or lie in a volume that the next pod mounts too."""

    def after_dump(self) -> None:
        root = self._environment.own_mounts
        link_remap.remove(made := link_remap.collect(self._job.pids(), root), root)
        self._links = {link: name for link, name in made.items() if name}
        if nameless := sorted(made.keys() - self._links.keys()):
            message = (
                f"the job holds a deleted file of {Path(nameless[0]).parent} that the next pod "
                "could not find; keep temporary files in an emptyDir, and not on a network volume"
            )
            raise Failed("unsupported_descriptor", message, FailureKind.TRANSIENT)

    @contextlib.contextmanager
    def provided(self, manifest: Manifest) -> Iterator[None]:
        links = _Layout.model_validate(manifest.layout).links
        with link_remap.provided(links, self._owner, self._environment.own_mounts):
            yield
