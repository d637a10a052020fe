"""The messages by which a job's log is read, one piece at a time.

1. The reader sends a `LogQuery` on `log.<reader>`.
2. The engine checks the reader's rights, sends a `ReadLog` to a node, and answers a `LogRoute`.
3. The node sends a `LogPiece` on `output.<reader>.<ticket>`, which only that reader may receive.

So the log's bytes pass through neither the engine nor a stream.
"""

import zlib
from typing import Annotated, Literal, Self

from pydantic import Field

from decamp.events.model import Image, Owner
from decamp.events.values import Model, Name, Uid

FEATURE = "logs"
"""In `NodeInfo.features`: the executor answers a `ReadLog`."""
PIECE = 1024**2
"""The most bytes of a log that one query returns."""
ALL_JOBS = "all"
"""What the NATS server adds to `log.<reader>` for an operator who is bound to no user."""

Offset = Annotated[int, Field(ge=0, lt=2**62)]


class LogQuery(Model):
    v: Literal[1] = 1
    ticket: Uid
    job: Uid
    rank: int = Field(default=0, ge=0)
    offset: Offset = 0
    source: int = Field(default=0, ge=0)
    """0 is the node where the member runs or last ran. Higher numbers are other nodes to try."""
    user: Owner
    """The user that the reader claims to be. It is used only if the server identifies none."""


class LogRoute(Model):
    """The engine's answer. If nothing is set, the job has not run and has no log."""

    v: Literal[1] = 1
    node: str | None = None
    """The node that will send the piece."""
    members: int = 1
    """The number of members that the job has."""
    error: str = ""
    """Why no node will send the piece."""
    refusal: Literal["forbidden", "no_log"] | None = None
    """Set if the error is final, and no other source may be tried."""
    more: bool = False
    """The next source is worth trying if this one fails."""
    stale_checkpoint: int | None = None
    """The checkpoint that the node may read from, if the job has run since it was made."""


class ReadLog(Model):
    """The engine's command to send a piece. It is never repeated, since the reader asks again."""

    v: Literal[1] = 1
    type: Literal["read_log"] = "read_log"
    node: Name
    reader: Annotated[str, Field(pattern=r"^[A-Za-z0-9_%~-]{1,255}$")]
    """The reader's name, escaped as a subject token."""
    ticket: Uid
    job: Uid
    path: str
    owner: Owner
    other_user: Owner | None = None
    """A user besides the owner, who must be allowed to read the file too."""
    offset: Offset
    ran_here: bool
    """The member ran on this node. If not, only the image or a network file can be its log."""
    image: Image | None = None


class LogPiece(Model):
    v: Literal[1] = 1
    data: bytes = Field(default=b"", exclude=True, repr=False)
    size: int = 0
    """The size of the whole log, in bytes."""
    found_in: Literal["disk", "network", "image"] = "disk"
    file_id: str = ""
    """The same for members of a gang that append to one file."""
    error: str = ""
    refusal: Literal["forbidden", "no_log"] | None = None
    """As in `LogRoute`."""

    def pack(self) -> bytes:
        """Serialise and compress the piece. zlib's checksum also detects a lost message part."""
        return zlib.compress(self.model_dump_json().encode() + b"\n" + self.data, 1)

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        """Decode the output of `pack`. Raise `zlib.error` or ValueError if it is damaged."""
        inflater = zlib.decompressobj()
        fields, _, data = inflater.decompress(packed, 2 * PIECE).partition(b"\n")
        if not inflater.eof:
            raise ValueError("it is cut short, or too long")
        return cls.model_validate_json(fields).model_copy(update={"data": data})
