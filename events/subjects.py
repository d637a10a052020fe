"""The NATS subjects and streams of one fleet."""

import hashlib
import re
from dataclasses import dataclass

_FLEET = re.compile(r"[A-Za-z0-9_-]{1,64}")
_UNSAFE = re.compile(rb"[^A-Za-z0-9_-]")
_LONGEST_TOKEN = 255
_PLAIN = re.compile(rf"[A-Za-z0-9_-]{{1,{_LONGEST_TOKEN}}}")
_ONE_TOKEN = re.compile(r"[^\x00-\x20.*>]+")


def token(text: str) -> str:
    """Escape any text as one subject token. Dots, wildcards and the like become `%XX`."""
    if _PLAIN.fullmatch(text):
        return text
    raw = text.encode(errors="surrogatepass")
    escaped = _UNSAFE.sub(lambda found: b"%%%02X" % found[0][0], raw).decode()
    if not 0 < len(escaped) <= _LONGEST_TOKEN:
        return "~" + hashlib.sha256(escaped.encode()).hexdigest()
    return escaped


@dataclass(frozen=True)
class Subjects:
    fleet: str

    def __post_init__(self) -> None:
        if not _FLEET.fullmatch(self.fleet):
            raise ValueError(
                f"{self.fleet!r} cannot name a fleet; use up to 64 letters, digits, '-' and '_'"
            )

    def of(self, topic: str, *names: str) -> str:
        return ".".join(("decamp", self.fleet, topic, *map(token, names)))

    def outcome(self, ticket: str) -> str:
        """Return an outcome's subject. A `<sender>.` prefix on the ticket lets that sender read."""
        sender, _, own = ticket.rpartition(".")
        if not _ONE_TOKEN.fullmatch(sender):
            return self.of("outcome", ticket)
        return f"{self.of('outcome')}.{sender}.{token(own)}"

    def under(self, topic: str) -> str:
        return f"{self.of(topic)}.>"

    def stream(self, role: str) -> str:
        return f"decamp_{role}_{self.fleet}"

    def split(self, subject: str) -> tuple[str, str]:
        """A subject's topic, and what follows it."""
        _, _, topic, *rest = subject.split(".", 3)
        return topic, "".join(rest)
