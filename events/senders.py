"""Identifies who sent a stored message, from the subject that the NATS server enforces.

The server's permissions tie each user to one `<topic>.<name>`. The configuration that
`decamp access` writes also has the server add what the name stands for, so that the engine needs
no list of users: `notice.<name>.node`, and `request.<name>.<uid>.<gid>[.<group>...]`.
"""

from dataclasses import dataclass

from decamp.events.model import Owner


@dataclass(frozen=True, slots=True)
class Sender:
    name: str = ""
    """The sender's name, escaped as in the subject."""
    is_node: bool = False
    owner: Owner | None = None
    """The one Unix user that it may act as. Without one, a request is an administrator's."""

    @property
    def stamp(self) -> tuple[str, ...]:
        """The tokens that follow the name."""
        if owner := self.owner:
            return tuple(map(str, (owner.uid, owner.gid, *owner.groups)))
        return ("node",) if self.is_node else ()

    @classmethod
    def read(cls, topic: str, tokens: str) -> "Sender":
        """Parse a subject's sender. A bad owner raises ValueError, as no owner means an admin."""
        name, *stamp = tokens.split(".")
        if topic != "request" or not stamp:
            is_node = stamp == ["node"]
            return cls(name if is_node else tokens, is_node)
        try:
            uid, gid, *groups = map(int, stamp)
            return cls(name, owner=Owner(uid=uid, gid=gid, groups=tuple(groups)))
        except ValueError:
            raise ValueError("its subject must end in NAME, or NAME.UID.GID.GROUP...") from None
