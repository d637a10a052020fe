"""The manifest: what an image consists of, and where in the store each piece lies."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Annotated, Literal, Self
from urllib.parse import quote_from_bytes, unquote_to_bytes

from blake3 import blake3
from pydantic import AfterValidator, Field, JsonValue, ValidationError, model_validator

from decamp.events.model import Image, Method, Origin
from decamp.events.values import Instant, Model, Uid, describe_invalid

VERSION = 3
OLDEST_VERSION = 2
MAX_CHUNK = 64 * 1024**2
MAX_PATH = 4095

_KEY = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*", re.ASCII)
_SIGNATURE = b',"signature":'


class DamagedManifest(ValueError):
    """These bytes are not a manifest as it was written."""


class UnknownVersion(ValueError):
    """Another release of decamp wrote the manifest, which may be perfectly good."""


def hash_of(data: bytes | memoryview) -> str:
    return blake3(data).hexdigest()


def escape(path: bytes) -> str:
    """A path as text that JSON and terminals can hold, whatever its bytes."""
    return quote_from_bytes(path)


def is_key(key: str) -> bool:
    return bool(_KEY.fullmatch(key))


def check_key(key: str) -> str:
    if not is_key(key):
        raise ValueError(f"{key!r} is not a key in a store")
    return key


def _inside(name: str) -> str:
    path = unquote_to_bytes(name)
    if b"\0" in path or len(path) > MAX_PATH or {b"", b".", b".."} & set(path.split(b"/")):
        raise ValueError(f"{name!r} is not a path inside the image")
    return name


class Chunk(Model):
    key: Annotated[str, AfterValidator(check_key)] | None = None
    """The key of its pack in the store. It is not tied to this image, so images can share it."""
    offset: int = Field(default=0, ge=0, lt=2**32)
    """Where it begins in its pack. In version 2, each chunk is a pack of its own."""
    hash: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")] | None = None
    """BLAKE3 of the original bytes, so it is independent of the codec. Keyed if encrypted."""
    size: int = Field(gt=0, le=MAX_CHUNK)
    """The length of the original bytes."""
    codec: Literal["raw", "zstd", "zero"]
    key_id: str | None = None
    """Names the key it is encrypted with."""
    stored: int | None = Field(default=None, gt=0)
    """Its length in the store. A chunk of zeros is not stored."""
    shared: bool = False
    """An earlier image stored it."""

    @model_validator(mode="after")
    def _lies_somewhere(self) -> Self:
        if not (self.codec == "zero") == (self.key is None) == (self.hash is None):
            raise ValueError("a chunk has a key and a hash unless it is all zeros")
        return self


class Stream(Model):
    name: Annotated[str, AfterValidator(_inside)]
    """A relative path, escaped."""
    kind: Literal["file", "folder", "link", "range"] = "file"
    """A range is bytes that were never a file, such as a process's memory."""
    mode: int = Field(default=0o600, ge=0, le=0o777)
    """Without set-id bits, which would turn a user's file into root's program on a restore."""
    mtime_ns: int = 0
    target: str = ""
    """A link's text, escaped. It may point anywhere, since nothing here follows it."""
    attributes: dict[str, str] | None = None
    """The file's ACLs and `user.` extended attributes, in base 64."""
    chunks: tuple[Chunk, ...] = ()

    @property
    def path(self) -> bytes:
        return unquote_to_bytes(self.name)

    @property
    def target_path(self) -> bytes:
        return unquote_to_bytes(self.target)

    @property
    def size(self) -> int:
        return sum(chunk.size for chunk in self.chunks)

    @model_validator(mode="after")
    def _fits_its_kind(self) -> Self:
        if self.chunks and self.kind not in ("file", "range"):
            raise ValueError(f"a {self.kind} has no chunks")
        if bool(self.target) != (self.kind == "link") or b"\0" in self.target_path:
            raise ValueError("a link needs a target, and nothing else has one")
        return self


class MappedFile(Model):
    """A host file that the processes of a version 2 image had mapped. It must not change."""

    path: str
    size: int = Field(ge=0)
    fingerprint: str


class Manifest(Model):
    v: Literal[2, 3] = 3
    job: Uid
    checkpoint: int = Field(ge=0)
    number: int | None = Field(default=None, ge=0)
    rank: int = Field(default=0, ge=0)
    method: Method
    final: bool
    created: Instant
    origin: Origin
    streams: tuple[Stream, ...]
    """Each folder comes before what it holds."""
    files: tuple[MappedFile, ...] = ()
    layout: dict[str, JsonValue] = Field(default_factory=dict)
    """The method's own record, such as mounts and process ids."""
    key_id: str | None = None
    """Names the key that signed it."""

    @property
    def chunks(self) -> Iterator[Chunk]:
        return (chunk for stream in self.streams for chunk in stream.chunks)

    @property
    def key_ids(self) -> set[str]:
        """The keys that its chunks are encrypted with."""
        return {chunk.key_id for chunk in self.chunks if chunk.key_id}

    @model_validator(mode="after")
    def _is_a_tree(self) -> Self:
        """Require each path to be in a listed folder, so that none can escape through a link."""
        kinds = {b"": "folder"}
        for stream in self.streams:
            path = stream.path
            if path in kinds:
                raise ValueError(f"{stream.name!r} is listed twice")
            if kinds.get(path.rpartition(b"/")[0]) != "folder":
                raise ValueError(f"{stream.name!r} is not in a folder listed before it")
            kinds[path] = stream.kind
        return self

    def image(self, digest: str) -> Image:
        added = sum(chunk.stored or 0 for chunk in self.chunks if not chunk.shared)
        return Image(
            job=self.job,
            checkpoint=self.checkpoint,
            number=self.number,
            rank=self.rank,
            method=self.method,
            digest=digest,
            size=sum(stream.size for stream in self.streams),
            stored=added,
            final=self.final,
            origin=self.origin,
        )

    def encode(self, sign: Callable[[bytes], str] | None = None) -> bytes:
        # Unlike pydantic's writer, this one keeps the lone surrogates of non-UTF-8 host paths.
        text = json.dumps(self.model_dump(), separators=(",", ":"), default=sorted)
        opening = text.removesuffix("}").encode()
        if sign:
            opening += b'%b"%b"' % (_SIGNATURE, sign(opening).encode())
        return _sealed(opening)

    @classmethod
    def decode(cls, data: bytes) -> Self:
        try:
            fields = json.loads(data)
        except (ValueError, RecursionError) as error:
            raise DamagedManifest(f"it is not JSON: {error}") from None
        version = fields.get("v") if isinstance(fields, dict) else None
        if isinstance(version, int) and not OLDEST_VERSION <= version <= VERSION:
            raise UnknownVersion(
                f"it is a version {version} manifest, "
                f"and this decamp reads versions {OLDEST_VERSION} to {VERSION}"
            )
        if data != _sealed(data.rpartition(b',"seal":')[0]):
            raise DamagedManifest("it does not match its seal")
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise DamagedManifest(describe_invalid(error)) from None


def signed_part(data: bytes) -> tuple[bytes, bytes]:
    """The bytes of an encoded manifest that were signed, and their signature."""
    signed, _, signature = data.rpartition(b',"seal":')[0].rpartition(_SIGNATURE)
    # Everything up to the seal counts as the signature, so no field can be added after it.
    return signed, signature.strip(b'"')


def _sealed(opening: bytes) -> bytes:
    """End the JSON with a hash of itself, to detect damage before any digest has been recorded."""
    return b'%b,"seal":"%b"}\n' % (opening, hash_of(opening).encode())
