"""A store in an S3, Google Cloud Storage or Azure bucket.

Each object is written in one request, so an upload that is abandoned leaves only whole packs,
which pruning can see, and never the hidden parts of a multipart upload.
"""

import contextlib
import re
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from functools import partial

from obstore.exceptions import (
    AlreadyExistsError,
    BaseError,
    PermissionDeniedError,
    UnauthenticatedError,
)
from obstore.store import from_url

from decamp.events.manifest import check_key, is_key
from decamp.executors.images import buffers, store_id
from decamp.executors.images.errors import Throttled, missing, unavailable
from decamp.executors.images.layout import JOBS
from decamp.executors.images.threads import CORES

_RETRIES = 10_000
"""The client retries 429 and 5xx itself, after random waits that grow, until its time is up."""

_QUERY = re.compile(r"(?<=\w)\?\S+")
_COMPLAINT = re.compile(r'message: "([^"?]{1,100})"')
_THROTTLED = re.compile(r"status code: (429|503)\b")
_PAST_THE_END = re.compile(r"status code: 416\b")


class BucketStore:
    # One connection carries some 100 MB/s, so even a small machine needs many.
    threads = min(64, max(16, 2 * CORES))
    in_memory = False
    remote = True
    buffered = True

    def __init__(self, url: str, timeout: float, create: bool, expect: str | None) -> None:
        self._url = url
        with self._explained("open it"):
            self._client = from_url(
                url,
                retry_config={
                    # Ends just before the store's timeout, so that the cause is reported.
                    "retry_timeout": timedelta(seconds=min(0.8 * timeout, 240)),
                    "max_retries": _RETRIES,
                    "backoff": {
                        "init_backoff": timedelta(seconds=0.1),
                        "max_backoff": timedelta(seconds=1),
                        "base": 2,
                    },
                },
                client_options={
                    "timeout": timedelta(seconds=timeout / 2),  # Leaves time for a second try.
                    "allow_http": True,  # It is used only if the operator names such an endpoint.
                },
            )
            if create:
                self._mark()
            self.id = self._identify(expect)

    def check(self) -> None:
        key = f"check.{secrets.token_hex(8)}.draft"
        with self._explained("write to it"):
            self._identify(self.id)
            self._client.put(key, b"check", use_multipart=False)
            self._client.delete(key)

    def put(self, key: str, data: bytes) -> None:
        with self._entered(f"write {key}"):
            self._client.put(check_key(key), data, use_multipart=False)

    def begin(self, key: str, room: int) -> "_Draft":
        return _Draft(partial(self._add, check_key(key)), room)

    def sync(self, folder: str) -> None:
        """Do nothing, since what a bucket has acknowledged is already durable."""

    def get(self, key: str) -> bytes:
        with self._entered(f"read {key}"), contextlib.suppress(FileNotFoundError):
            return bytes(self._client.get(check_key(key)).bytes())
        raise missing(self.locate(key))

    def peek(self, key: str) -> bytes | None:
        with self._explained(f"read {key}"), contextlib.suppress(FileNotFoundError):
            return bytes(self._client.get(check_key(key)).bytes())
        return None

    def get_into(self, key: str, buffer: memoryview, offset: int) -> int:
        with self._explained(f"read {key}"):
            try:
                wanted = (offset, offset + len(buffer))
                answer = self._client.get(check_key(key), options={"range": wanted})
            except FileNotFoundError:
                # `get` checks that the store is there.
                return _fill(buffer, [self.get(key)[offset:]])
            except BaseError as error:
                if _PAST_THE_END.search(str(error)):
                    return 0
                raise
            return _fill(buffer, answer.stream(len(buffer)))

    def list(self, folder: str) -> Iterator[tuple[str, int]]:
        with self._entered(f"list {folder}"):
            for part in self._client.list(check_key(folder)):
                yield from ((each["path"], each["size"]) for each in part if is_key(each["path"]))

    def delete(self, keys: Sequence[str]) -> None:
        with self._entered(f"delete {keys[0]}"):
            try:
                self._client.delete([check_key(key) for key in keys])
            except FileNotFoundError:  # Google and Azure stop at a key that is gone already.
                for key in keys:
                    with contextlib.suppress(FileNotFoundError):
                        self._client.delete(key)

    def locate(self, key: str) -> str:
        return f"{self._url}/{key}"

    def _add(self, key: str, data: memoryview) -> None:
        with self._explained(f"write {key}"):
            self._client.put(key, data, use_multipart=False)

    @contextlib.contextmanager
    def _entered(self, action: str) -> Iterator[None]:
        with self._explained(action):
            self._identify(self.id)
            yield
            # What was written, or found missing, counts only if the store is still in its place.
            self._identify(self.id)

    @contextlib.contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        try:
            yield
        except (BaseError, OSError, ValueError) as error:
            why = f"cannot {action}: {_cause(error)}"
            if _THROTTLED.search(str(error)):
                fix = "the store is overloaded or down; set --store-bandwidth to ask less of it"
                raise unavailable(self._url, f"{why}; {fix}", Throttled) from error
            if isinstance(error, PermissionDeniedError | UnauthenticatedError):
                fix = "give the executor credentials that may list, read, write and delete there"
            else:
                fix = "check that the bucket exists, and the executor's endpoint and credentials"
            raise unavailable(self._url, f"{why}; {fix}") from error

    def _mark(self) -> None:
        """Write the store's marker, unless there is one or the bucket already holds jobs."""
        if self._marker() is not None:
            return
        with contextlib.suppress(FileNotFoundError):
            if next(iter(self._client.list(JOBS, chunk_size=1)), None):
                return
        with contextlib.suppress(AlreadyExistsError):  # Of executors that start together, one wins.
            self._client.put(store_id.NAME, store_id.create(), mode="create", use_multipart=False)

    def _marker(self) -> bytes | None:
        with contextlib.suppress(FileNotFoundError):
            return bytes(self._client.get(store_id.NAME).bytes())
        return None

    def _identify(self, expect: str | None) -> str:
        fix = "correct the executor's endpoint, or check --store"
        return store_id.identify(self._marker(), self._url, expect, fix)


class _Draft:
    def __init__(self, send: Callable[[memoryview], None], room: int) -> None:
        self._send = send
        self._buffer, self._size = buffers.new_buffer(room), 0

    def append(self, data: memoryview) -> None:
        buffers.copy(data, self._buffer[self._size :])
        self._size += len(data)

    def close(self) -> None:
        self._send(self._buffer[: self._size])
        self.abandon()

    def abandon(self) -> None:
        self._buffer = memoryview(b"")


def _cause(error: Exception) -> str:
    """Summarise an error and its OS cause in one line, without URL queries, which hold tokens."""
    summary, _, detail = str(error).partition("Debug source:")
    line = _QUERY.sub("", " ".join(summary.split()))[:500]
    return ": ".join([line, *_COMPLAINT.findall(detail)[-1:]])


def _fill(buffer: memoryview, parts: Iterable[bytes]) -> int:
    done = 0
    for part in parts:
        fitting = memoryview(part)[: len(buffer) - done]
        buffer[done : done + len(fitting)] = fitting
        done += len(fitting)
        if done == len(buffer):
            break
    return done
