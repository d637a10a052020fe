"""Tracks, saves and restores what a job writes on its pod's persistent volumes."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from decamp.events.commands import Prepare
from decamp.events.manifest import Manifest
from decamp.executors.files import contents, earlier_files
from decamp.executors.files.declared import Declared
from decamp.executors.files.job_files import JobFiles
from decamp.executors.images.store import Store
from decamp.executors.images.transfer import Upload
from decamp.executors.protocol.failures import Failed
from decamp.executors.runtimes.pod_files.view import ROOT, PodView
from decamp.executors.state.member_dir import MemberFolder, NodeConfig


def as_in_the_pod(text: str) -> str:
    """Give the paths in a message the names that the pod has for them."""
    return text.replace(f"{ROOT}/", "/")


class PersistentFiles(JobFiles):
    """`JobFiles`, with each call that touches files made where `PodView` has mounted them."""

    def __init__(
        self, folder: MemberFolder, command: Prepare, node_config: NodeConfig, view: PodView
    ) -> None:
        spec, self._pod_view = command.spec, view
        words = (each for word in spec.command[1:] for each in re.split(r"[\s=<>;]+", word))
        named = filter(None, map(view.tracked_path_of, words))
        seen_from_here = {
            "cwd": type(spec.cwd)(view.path_of(str(spec.cwd))),
            "log": type(spec.log)(view.path_of("/dev/stdout")),  # The kubelet keeps a pod's.
            "exclude": tuple(view.path_of(str(each)) for each in spec.exclude),
            "command": ("", *view.folders, *named),  # These are near the job.
        }
        command = command.model_copy(update={"spec": spec.model_copy(update=seen_from_here)})
        super().__init__(folder, command, node_config, view=view)

    def put_back(self, store: Store, manifest: Manifest) -> list[str]:
        """Restore the image's files, and return remarks for the job's owner."""
        self.read(store, manifest)
        try:
            remarks = self._pod_view.call(partial(self.restore, store, manifest, Declared(), ()))
            # A pod has no place for a private copy of a file that somebody else has changed.
            if self.plan.private and not self._prepare.accept_files:
                changed = (each.path for each in self.plan.private)
                raise self._refusal([f"{it} is not as the job had it open" for it in changed])
        except Failed as error:
            failure = error.failure
            raise Failed(failure.code, as_in_the_pod(failure.message), failure.kind) from error
        return [as_in_the_pod(each) for each in remarks if "private copy" not in each]

    @property
    def as_found(self) -> set[str]:
        paths = (*self.plan.as_found, *(each.path for each in self.plan.private))
        return {each.removeprefix(ROOT) for each in paths}

    def find_earlier(self, pids: Sequence[int]) -> None:
        """Count what a running job has written so far as this run's. It comes before `follow`."""

        def find() -> None:
            scope = self._scope((), ())
            self.take_over(earlier_files.find(pids, self._spec, scope, self._pod_view)[0], "")
            self._warnings = []  # Its warning is for files that would stay behind on a node.

        self._pod_view.call(find)

    def follow(self) -> None:
        self._pod_view.call(partial(self.watch, (), list[Path]()))

    def start(self, init: int | None) -> None:
        self._pod_view.call(partial(super().start, init))

    def prepare_save(self, pids: list[int]) -> None:
        self._pod_view.call(partial(super().prepare_save, pids))

    def capture(self, pids: Sequence[int], upload: Upload, take: contents.TakeFiles) -> None:
        self._pod_view.call(partial(super().capture, pids, upload, take))

    def meter(self) -> None:
        """Measure nothing, since a pod's job is never judged by the files that it writes."""

    def finish(self) -> None:
        self._pod_view.call(super().finish)
