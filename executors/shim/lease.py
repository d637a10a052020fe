"""A member's lease, without which it does not run. Its shim renews it, and enforces it.

So a job outlives its executor, NATS and the engine for as long as the store answers. If the store
does not, the agent writes down the uptime of the last heartbeat that the engine has answered.
"""

import contextlib
import logging
import threading
import time

import anyio

from decamp.events.commands import Prepare
from decamp.events.model import Lease
from decamp.events.reports import Phase, Success
from decamp.events.sources.systemd import is_shutting_down
from decamp.executors.images import leases
from decamp.executors.images.store import Store, open_store
from decamp.executors.protocol.failures import OTHER_COPY, REVOKED
from decamp.executors.protocol.lease_term import RETRY, Term
from decamp.executors.runtimes.process_tree import ProcessTree
from decamp.executors.shim.teardown import end
from decamp.executors.state.member_dir import NodeConfig, read_uptime, replace

log = logging.getLogger(__name__)

_LOOK_EVERY = 0.1
_STORE_TIMEOUT = 5.0


def uptime() -> float:
    """Return the seconds since boot, which unlike the monotonic clock include suspended time."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class LeaseKeeper:
    def __init__(self, job: ProcessTree) -> None:
        self._job = job
        self._term = Term(job.record.store_lease, job.record.lease)
        self._lock = threading.Lock()
        self._look_now = threading.Event()
        self._node_config: NodeConfig | None = None

    def acquire(self, command: Prepare) -> None:
        """Take the lease before any file is touched. End the member if another copy may live."""
        if lease := command.lease:
            began = uptime()
            if other_leases := leases.acquire(self._open_store(), lease, command.ended_leases):
                end(
                    self._job,
                    Phase.BROKEN,
                    command.serial,
                    failure=OTHER_COPY,
                    other_leases=tuple(other_leases),
                )
            self._term.acquired(began)
            self._publish()
            threading.Thread(target=self._keep, args=[lease], daemon=True).start()

    def inherit(self) -> bool:
        """Go on with the lease of an activated member's last shim. Return whether it holds."""
        self._term.activated = True
        if lease := self._job.record.store_lease:
            self._term.ends = read_uptime(self._job.folder.lease_ends)
            self._look_now.set()
            threading.Thread(target=self._keep, args=[lease], daemon=True).start()
        return self.holds()

    def await_first(self) -> None:
        """Wait for a valid lease, since an activation may arrive after the engine gave up on it."""
        while not self.holds():
            time.sleep(_LOOK_EVERY / 5)

    def enforce(self) -> None:
        self._term.activated = True
        if self._job.record.store_lease or self._job.record.lease:
            threading.Thread(target=self._watch, daemon=True).start()

    def honour_renewal(self, *, thaw: bool = True) -> None:
        """Thaw the job if its lease is renewed. Call it between saves, or it spoils the image."""
        if self._job.lapsed and self.holds() and self._job.end_lapse():
            log.warning("the lease is renewed")
            if thaw:
                self._job.thaw()

    def note_success(self) -> None:
        """Record the job's success in the store, or on a silent node it would be run again."""
        if lease := self._job.record.store_lease:
            writer = threading.Thread(target=self._write_success, args=[lease], daemon=True)
            writer.start()
            writer.join(_STORE_TIMEOUT)

    def _write_success(self, lease: Lease) -> None:
        job = self._job
        # The engine may never hear of the shutdown that made the job exit.
        reclaimed = job.folder.offline_save.exists() or job.folder.gang_save.exists()
        if job.catches_sigterm and (reclaimed or anyio.run(is_shutting_down)):
            return
        try:
            success = Success(catches_sigterm=job.catches_sigterm, ended=time.time())
            leases.write_success(self._open_store(), lease, success)
        except Exception as error:  # Its exit is reported all the same.
            log.warning("the store does not take word of the job's success: %s", error)

    def _watch(self) -> None:
        while True:
            if not (self.holds() or self._job.lapsed):
                log.warning("the lease has run out, so the job is frozen")
                self._job.lapse()
            time.sleep(_LOOK_EVERY * (1 if self._term.wants_engine(uptime()) else 10))

    def holds(self) -> bool:
        renewed = read_uptime(self._job.folder.renewed)
        with self._lock:
            now = uptime()
            if renewed:
                self._term.engine_renewed(renewed, now)
            holds = self._term.holds(now)
            if not holds and self._term.engine_renewal_holds(now):
                self._look_now.set()
            return holds

    def _keep(self, lease: Lease) -> None:
        pause = lease.interval
        while True:
            self._look_now.wait(pause)
            try:
                self._renew(lease)
                self._look_now.clear()
                pause = lease.interval
            except Exception as error:  # If this thread died, the lease would expire.
                if pause:
                    log.warning("the store does not renew the lease: %s", error)
                pause = 0.0
                time.sleep(RETRY)

    def _renew(self, lease: Lease) -> None:
        self.holds()  # This reads the engine's latest renewal.
        began, store, term = uptime(), self._open_store(), self._term
        status = (leases.renew if term.shows_life(began) else leases.status)(store, lease)
        if status == "revoked" or term.is_abandoned(began, status):
            end(self._job, Phase.BROKEN, failure=REVOKED)
        if status == "missing" and term.engine_renewal_holds(uptime()):
            leases.acquire(store, lease, ())  # A bucket's lifecycle rule may have deleted it.
        with self._lock:
            term.not_revoked(began, status)
        self._publish()

    def _publish(self) -> None:
        with contextlib.suppress(OSError):  # The agent then asks the engine, which does no harm.
            replace(self._job.folder.lease_ends, repr(self._term.ends).encode())

    def _open_store(self) -> Store:
        """Open the store that holds the lease, with the executor's newest credentials for it."""
        node_config = self._node_config or self._job.folder.read_node_config()
        with contextlib.suppress(OSError, ValueError):
            if (newest := self._job.folder.read_node_config()).host.store == node_config.host.store:
                node_config = newest
        self._node_config = node_config
        return open_store(node_config.store, node_config.access, expect=node_config.host.store)
