"""Starts a run, afresh or from an image, and waits until the job is ready."""

import time

from decamp.events.commands import Prepare
from decamp.events.compatibility import refuse_restore
from decamp.events.reports import FailureKind, Phase
from decamp.executors.images import transfer
from decamp.executors.images.store import open_store
from decamp.executors.isolation.env_vars import write_peers
from decamp.executors.methods import save_and_exit
from decamp.executors.methods.adoption.takeover import Takeover
from decamp.executors.methods.application import Application
from decamp.executors.methods.criu.method import Criu
from decamp.executors.methods.criu.pod import PodCriu
from decamp.executors.methods.method import Method
from decamp.executors.protocol.failures import Failed, raise_if
from decamp.executors.runtimes.process_tree import ProcessTree
from decamp.executors.shim import readiness
from decamp.executors.shim.hooks import Hooks
from decamp.executors.shim.lease import LeaseKeeper
from decamp.executors.shim.teardown import end
from decamp.executors.state.member_dir import NodeConfig


def make_method(name: str, job: ProcessTree, command: Prepare, node_config: NodeConfig) -> Method:
    kinds: dict[str, type[Application | Criu]] = {
        "application": Application,
        "criu": PodCriu if command.pod else Criu,
    }
    return kinds[name](job, command, node_config)


class Start:
    def __init__(self, job: ProcessTree, command: Prepare, lease: LeaseKeeper) -> None:
        self._job = job
        self._lease = lease
        self._node_config = node_config = job.folder.read_node_config()
        self.command = command
        self.hooks = Hooks(job, command, node_config)
        self._check = readiness.Check.of(command.spec) if command.member.rank == 0 else None
        method = command.image.method if command.image else "application"
        if command.image and command.spec.exits_to_save(method):
            command = command.model_copy(update={"spec": save_and_exit.resuming(command.spec)})
        self._method = make_method(method, job, command, node_config)
        self._takeover = Takeover(job, command, node_config, lease.holds) if command.adopt else None

    def prepare(self) -> None:
        node_config, gpus = self._node_config, self.command.gpus
        save_and_exit.check_start(self.command, node_config)
        self._lease.acquire(self.command)
        if self._takeover:
            self._takeover.check()
        elif image := self.command.image:
            raise_if(refuse_restore(image, node_config.host, gpus))
            store = open_store(node_config.store, node_config.access, expect=node_config.host.store)
            self._method.load(store, transfer.read_manifest(store, image))

    def activate(self, serial: int) -> None:
        job = self._job
        self._lease.await_first()
        write_peers(self.command, job.folder)
        (self._takeover or self._method).activate()
        self._lease.enforce()
        job.since = time.monotonic()
        if job.record.gpus and self.command.spec.method != "application":
            with job.lock:
                job.cuda.warm()
        if self._takeover:  # It was running already, so no check or hook may fail its start.
            return
        if self._check:
            self._await_readiness(self._check, serial)
        self.hooks.post_ready("restore" if self.command.image else "start")

    def _await_readiness(self, check: readiness.Check, serial: int) -> None:
        """Wait until the job is ready. A failure blames the node in a restore, else the job."""
        job, kind = self._job, FailureKind.NODE if self.command.image else FailureKind.JOB
        for _ in check.tries(job.network, kind):
            self._lease.honour_renewal()
            if code := job.exit_code():
                message = f"it exited with {code} before it was ready; see its log"
                raise Failed("not_ready", message, kind)
            if code == 0:
                end(job, Phase.EXITED, serial, exit_code=0)
        job.watch.lap("ready")
