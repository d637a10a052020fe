"""What a store offers, and how one is opened."""

import contextlib
import re
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Protocol, TypeVar
from urllib.parse import unquote

from pydantic import Field

from decamp.events.values import Model, format_duration
from decamp.executors.images import bucket_config, threads
from decamp.executors.images.directory import DirectoryStore
from decamp.executors.images.encryption import Keyring
from decamp.executors.images.errors import ImageError, Throttled, unavailable
from decamp.executors.images.prefetch_cache import PrefetchCache

T = TypeVar("T")

TIMEOUT = 30.0

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://([^/]*)(.*)", re.DOTALL)
_DELETES_AT_ONCE = 256
_DISCARD_TIMEOUT = 2.0


class Access(Model):
    """A node's settings for its store."""

    key_file: Path | None = None
    timeout: float = TIMEOUT
    """A store that answers nothing for this long is unavailable."""
    variables: dict[str, str] | None = Field(default=None, repr=False)
    """An object store's settings and credentials, in place of those the process began with."""
    cache: Path | None = Field(default=None, alias="shelf")
    """A private folder on this node, for chunks that are fetched ahead of their restore."""


class Draft(Protocol):
    """A new key's value, which one thread at a time writes in parts."""

    def append(self, data: memoryview) -> None: ...

    def close(self) -> None:
        """Give the key its whole value. Only a listing confirms that it is in the store."""

    def abandon(self) -> None:
        """Free what it holds, unless it was closed. This may hang."""


class Backend(Protocol):
    """The operations of `Store`, as one kind of store does them. They may hang."""

    id: str
    threads: int
    in_memory: bool
    """Whether the store is in memory, and so cannot hang and needs no thread for each chunk."""
    remote: bool
    """Whether the store is across a network, so that chunks are worth prefetching."""
    buffered: bool
    """Whether a draft stays in memory until it is closed."""

    def check(self) -> None: ...
    def put(self, key: str, data: bytes) -> None: ...
    def begin(self, key: str, room: int) -> Draft: ...
    def sync(self, folder: str) -> None: ...
    def get(self, key: str) -> bytes: ...
    def peek(self, key: str) -> bytes | None: ...
    def get_into(self, key: str, buffer: memoryview, offset: int) -> int: ...
    def list(self, folder: str) -> Iterator[tuple[str, int]]: ...
    def delete(self, keys: Sequence[str]) -> None: ...
    def locate(self, key: str) -> str: ...


class Store:
    """A key-value store of bytes, for any number of threads and nodes. No method hangs.

    Each raises only `ImageError`. After one, the operation may still be running with its buffer.
    """

    def __init__(self, where: str, connect: Callable[[], Backend], access: Access) -> None:
        self._where = where
        self.timeout = access.timeout
        self._answered = time.monotonic()
        self._silent = False
        self.keyring = Keyring.load(access.key_file)
        self._backend = self._ask(connect)
        self.id = self._backend.id
        """The store's id, which is the same by whatever path the store is reached."""
        self.threads = self._backend.threads
        """How many chunks to move at once."""
        self.buffered, self.remote = self._backend.buffered, self._backend.remote
        self.cache = PrefetchCache(access.cache) if access.cache and self._backend.remote else None

    def check(self) -> None:
        """Prove with a real write that a save could begin."""
        self._ask(self._backend.check)

    def put(self, key: str, data: bytes) -> None:
        """Write a value atomically. It is durable after a `sync` of its folder."""
        self._ask(partial(self._backend.put, key, data))

    def begin(self, key: str, room: int) -> Draft:
        """Begin to write a new key of at most `room` bytes, faster than `put`."""
        return _Guarded(self._backend.begin(key, room), self._move, self.buffered)

    def sync(self, folder: str) -> None:
        """Make the puts and deletes so far of the keys directly in `folder` survive a power cut."""
        self._ask(partial(self._backend.sync, folder))

    def get(self, key: str) -> bytes:
        """Read a value. `image_missing` means that the store is there and the key is not."""
        return self._ask(partial(self._backend.get, key))

    def peek(self, key: str) -> bytes | None:
        """Poll for a value with one request. None does not prove that the store is there."""
        return self._ask(partial(self._backend.peek, key))

    def get_into(self, key: str, buffer: memoryview, offset: int = 0) -> memoryview:
        """Read as much as fits into `buffer`, faster than `get`. The caller must verify it."""
        return buffer[: self._move(partial(self._backend.get_into, key, buffer, offset))]

    def delete(self, *keys: str) -> None:
        """Delete these keys, ignoring any that are missing."""
        for start in range(0, len(keys), _DELETES_AT_ONCE):
            self._ask(partial(self._backend.delete, keys[start : start + _DELETES_AT_ONCE]))

    def discard(self, keys: Sequence[str], first: Callable[[], None] = lambda: None) -> None:
        """Try to delete, without keeping the caller long. What stays is left to pruning."""

        def discard() -> None:
            first()
            self.delete(*keys)

        with contextlib.suppress(ImageError, TimeoutError):
            threads.run_detached(discard).result(_DISCARD_TIMEOUT)

    def sizes(self, folder: str, most: int | None = None) -> dict[str, int]:
        """The size of every key below `folder`, at any depth. Unfinished writes are among them.

        A listing that reaches `most` keys ends there, and proves nothing.
        """

        def collect() -> dict[str, int]:
            found = {}
            for key, size in islice(self._backend.list(folder), most):
                found[key] = size
                self._answered = time.monotonic()  # A long listing is no silence.
            return found

        return self._ask(collect)

    def list(self, folder: str) -> list[str]:
        """The keys that `sizes` gives, sorted."""
        return sorted(self.sizes(folder))

    def locate(self, key: str) -> str:
        """Return a key's full path or URL, for messages."""
        return self._backend.locate(key)

    def _move(self, operation: Callable[[], T]) -> T:
        """Run one of many parallel operations. If throttled, it goes on while others succeed."""
        while not self._backend.in_memory:
            asked = time.monotonic()
            try:
                return self._ask(operation)
            except Throttled:
                if self._answered < asked:
                    raise
        return operation()

    def _ask(self, operation: Callable[[], T]) -> T:
        """Run an operation, and time out only once the store has answered no thread for a while."""
        if not self._silent:
            asked = time.monotonic()
            future = threads.run_detached(operation)
            future.add_done_callback(self._heard)
            while (left := max(asked, self._answered) + self.timeout - time.monotonic()) > 0:
                with contextlib.suppress(TimeoutError):
                    return future.result(left)
            self._silent = True
        raise unavailable(
            self._where,
            f"it has not answered for {format_duration(self.timeout)}; "
            "check its server and the network, or raise --store-timeout",
        )

    def _heard(self, outcome: Future[T]) -> None:
        if not outcome.exception():
            self._answered = time.monotonic()


@dataclass(frozen=True)
class _Guarded:
    """A backend's draft, whose writes cannot hang."""

    draft: Draft
    move: Callable[[Callable[[], None]], None]
    buffered: bool

    def append(self, data: memoryview) -> None:
        if self.buffered:  # A copy in memory must not count as an answer from the store.
            self.draft.append(data)
        else:
            self.move(partial(self.draft.append, data))

    def close(self) -> None:
        self.move(self.draft.close)

    def abandon(self) -> None:
        self.draft.abandon()


def open_store(
    location: str, access: Access | None = None, *, create: bool = False, expect: str | None = None
) -> Store:
    """Open the store at a path or a URL, for one piece of work: once it has hung, it stays failed.

    Given the id to `expect`, it accepts no other store, and so creates none.
    """
    access, create = access or Access(), create and expect is None
    if bucket_config.is_bucket(location):
        connect = partial(bucket_config.connect, location, access.timeout, access.variables)
        return Store(location, partial(connect, create=create, expect=expect), access)
    path = _path_of(location).absolute()
    return Store(str(path), partial(DirectoryStore, path, create=create, expect=expect), access)


def locate(location: str) -> str:
    """Return the canonical form of a store's path or URL."""
    plain = (
        location.rstrip("/") if bucket_config.is_bucket(location) else _path_of(location).absolute()
    )
    return f"{plain}/"


def _path_of(location: str) -> Path:
    url = _URL.fullmatch(location)
    if url and url[1].lower() != "file":
        problem = f"{url[1]}:// stores are not supported"
    elif url and (url[2] not in ("", "localhost") or not url[3]):
        problem = f"{location} is not a file URL with an absolute path"
    else:
        path = unquote(url[3], errors="surrogateescape") if url else location
        if path and "\0" not in path:
            return Path(path)
        problem = f"{location!r} is not a path"
    raise ImageError(
        "store_location",
        f"{problem}; give --store a folder, as /mnt/images or file:///mnt/images, "
        "or a bucket, as s3://bucket/images, gs://bucket/images or az://container/images",
    )
