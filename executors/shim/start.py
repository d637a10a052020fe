"""The start of a run, on nothing or on an image, as far as a job that is ready."""

import time

from decamp.events.commands import Prepare
from decamp.events.compatibility import refuse_restore
from decamp.events.reports import Blame, Phase
from decamp.executors.images import transfer
from decamp.executors.images.store import open_store
from decamp.executors.isolation.env_vars import write_peers
from decamp.executors.methods.application import Application
from decamp.executors.methods.criu.method import Transparent
from decamp.executors.protocol.failures import Failed, heed
from decamp.executors.runtimes.process_tree import Job
from decamp.executors.shim import readiness
from decamp.executors.shim.hooks import Hooks
from decamp.executors.shim.lease import LeaseKeeper
from decamp.executors.shim.teardown import end

METHODS: dict[str, type[Application | Transparent]] = {
    "application": Application,
    "criu": Transparent,
}


class Start:
    def __init__(self, job: Job, order: Prepare, lease: LeaseKeeper) -> None:
        self._job = job
        self._lease = lease
        self._site = site = job.folder.read_site()
        self.order = order
        self.hooks = Hooks(job, order, site)
        self._check = readiness.Check.of(order.spec) if order.member.rank == 0 else None
        self._method = METHODS[order.image.method if order.image else "application"](
            job, order, site
        )

    def prepare(self) -> None:
        site, gpus = self._site, self.order.gpus
        self._lease.acquire(self.order)
        if image := self.order.image:
            heed(refuse_restore(image, site.host, gpus))
            store = open_store(site.store, site.access, expect=site.host.store)
            self._method.load(store, transfer.read_manifest(store, image))

    def activate(self, serial: int) -> None:
        job = self._job
        self._lease.await_first()
        write_peers(self.order, job.folder)
        self._method.activate()
        self._lease.enforce()
        job.since = time.monotonic()
        if job.record.gpus and self.order.spec.method != "application":
            with job.gate:
                job.cuda.warm()
        if self._check:
            self._await_readiness(self._check, serial)
        self.hooks.post_ready("restore" if self.order.image else "start")

    def _await_readiness(self, check: readiness.Check, serial: int) -> None:
        """A restore that fails here leaves other nodes and images to try. A start does not."""
        job, blame = self._job, Blame.NODE if self.order.image else Blame.JOB
        for _ in check.tries(job.network, blame):
            self._lease.honour_renewal()
            if code := job.exit_code():
                message = f"it exited with {code} before it was ready; see its log"
                raise Failed("not_ready", message, blame)
            if code == 0:
                end(job, Phase.EXITED, serial, exit_code=0)
        job.watch.lap("ready")
