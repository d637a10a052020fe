"""The lock that makes a wrapper its job's only one. It is in the store, which allocations share."""

import contextlib
import errno
import fcntl
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from time import monotonic

from decamp.errors import DecampError
from decamp.executors.images import ImageError, bucket_config
from decamp.executors.images.store import Store
from decamp.executors.linux.descriptors import opened

_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_FOLLOWERS = "followers.lock"


class FileLock:
    """A `flock`. The kernel releases it when its last holder exits, so it needs no lease."""

    lease = None

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.descriptors = (os.open(path, os.O_RDWR | os.O_CREAT, 0o600),)
        self._followers = path.with_name(_FOLLOWERS)

    def take(self) -> bool:
        try:
            fcntl.flock(self.descriptors[0], fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The other tasks of a killed wrapper may still be ending their members.
            with contextlib.suppress(FileNotFoundError), opened(self._followers, os.O_RDWR) as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def holds(self) -> bool:
        return True

    def release(self) -> None:
        os.close(self.descriptors[0])


class StoreLease:
    """A lock for stores without `flock`: a key that its holder keeps rewriting.

    No clocks are compared. Each side writes its key, then lists the rest, so one sees the other.
    """

    descriptors = ()
    lease = 60.0

    def __init__(self, store: Store, folder: str) -> None:
        self._store = store
        self._folder = f"{folder}/claims"
        self._key = f"{self._folder}/{secrets.token_hex(8)}"
        self._first_seen: dict[bytes, float] = {}
        self._renewed = 0.0

    def take(self) -> bool:
        if self._any_live(self._other_leases()):  # Read first, so the holder can still renew.
            return False
        began = self._write()
        other_leases = self._other_leases()
        if self._any_live(other_leases):
            self.release()
            return False
        self._store.delete(*other_leases)
        self._renewed = began
        return True

    def renew(self, store: Store) -> bool:
        """Try to renew the lease as of the start of this call. Raise if it has been taken over."""
        self._store = store
        if self._key in store.list(self._folder):
            began = self._write()
            if not self._other_leases():
                self._renewed = began
                return True
            if self.holds():
                return False
        raise DecampError("another `decamp exec` has taken the job over, so this copy is ended")

    def holds(self) -> bool:
        return self.age() < self.lease

    def age(self) -> float:
        """Return the seconds since the last renewal."""
        return monotonic() - self._renewed

    def release(self) -> None:
        self._store.discard([self._key])

    def _write(self) -> float:
        began = monotonic()
        self._store.put(self._key, secrets.token_bytes(16))
        return began

    def _other_leases(self) -> list[str]:
        return [key for key in self._store.list(self._folder) if key != self._key]

    def _any_live(self, other_leases: list[str]) -> bool:
        """Whether any lease is live. One unchanged for 1.2 periods has a frozen job or none."""
        seen = []
        for key in other_leases:
            with contextlib.suppress(KeyError):
                seen.append(self._first_seen.setdefault(fetch(self._store, key), monotonic()))
        return any(monotonic() < first + 1.2 * self.lease for first in seen)


JobLock = FileLock | StoreLease


def lock_for(store: Store, folder: str) -> JobLock:
    """Return a file lock if the store supports one, or else a lease. The caller must `take` it."""
    if not bucket_config.is_bucket(location := store.locate(f"{folder}/lock")):
        lock = FileLock(Path(location))
        try:
            lock.take()
            return lock
        except OSError as error:
            lock.release()
            if error.errno not in _NO_LOCKS:
                raise
    return StoreLease(store, folder)


@contextlib.contextmanager
def share(store: Store, folder: str, *, leased: bool) -> Iterator[tuple[int, ...]]:
    """Keep a `FileLock` from its next holder while this task runs a member for the present one.

    A lease needs no such thing, since every member is frozen before it can be taken over.
    """
    if leased:
        yield ()
        return
    with opened(store.locate(f"{folder}/{_FOLLOWERS}"), os.O_RDWR | os.O_CREAT) as descriptor:
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        yield (descriptor,)


def fetch(store: Store, key: str) -> bytes:
    """Read a key. Raise KeyError if the store is reachable and the key is missing."""
    try:
        return store.get(key)
    except ImageError as error:
        if error.failure.code == "image_missing":
            raise KeyError(key) from None
        raise
