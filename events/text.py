"""Reading users' text, and showing it safely. It imports little, since every command needs it."""

import json
import re
import unicodedata

_JOINERS = re.compile("[\u200c\u200d\U000e0020-\U000e007f]")


def decode(content: bytes, errors: str = "strict") -> str:
    """Read UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    return content.decode(json.detect_encoding(content), errors)


def is_printable(text: str) -> bool:
    """Unlike `str.isprintable`, it allows emoji that are joined, or newer than this Python."""
    return text.isprintable() or all(
        each.isprintable() or _JOINERS.match(each) or unicodedata.category(each) == "Cn"
        for each in text
    )


def spell_out(text: str) -> str:
    """Replace each unprintable character with its escape sequence."""
    if text.isprintable():
        return text
    return "".join(each if is_printable(each) else ascii(each)[1:-1] for each in text)
