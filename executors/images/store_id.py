"""The marker file that identifies a store."""

import json
import secrets

from decamp.executors.images.errors import ImageError, unavailable

NAME = "decamp-store.json"
VERSION = 1
LONGEST = 4096


def create() -> bytes:
    return json.dumps({"v": VERSION, "id": secrets.token_hex(16)}).encode() + b"\n"


def identify(data: bytes | None, where: object, expect: str | None, fix: str) -> str:
    """Return the id in a marker (None if absent), or raise with `fix` if it is not as expected."""
    if data is None:
        why = f"its {NAME} is not there; put that file back, {fix}"
        raise unavailable(where, why)
    try:
        marker = json.loads(data)
        if (version := marker["v"]) > VERSION:
            raise ImageError(
                "image_format",
                f"the store at {where} has version {version}, and this decamp reads "
                f"up to version {VERSION}; upgrade decamp on this node",
            )
        found = str(marker["id"])
    except (ValueError, LookupError, TypeError):
        raise unavailable(where, f"its {NAME} is damaged; put it back from a backup") from None
    if expect not in (None, found):
        raise unavailable(where, f"store {found} is there instead of {expect}; {fix}")
    return found
