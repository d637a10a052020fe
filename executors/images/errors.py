"""Errors of images and stores. The kind matters: on `IMAGE`, the engine discards a checkpoint."""

from typing import Literal

from decamp.events.reports import Failure, FailureKind

Code = Literal[
    "store_unavailable",
    "store_location",
    "image_missing",
    "image_damaged",
    "image_format",
    "key_file",
    "key_missing",
    "folder_unreadable",
    "folder_unwritable",
]
_KINDS: dict[Code, FailureKind] = {
    "store_unavailable": FailureKind.TRANSIENT,
    "image_missing": FailureKind.IMAGE,
    "image_damaged": FailureKind.IMAGE,
}
_REPLACE = "put it back from a backup, or use another checkpoint"


class ImageError(Exception):
    """A failed image or store operation. The message names the path, the cause and the fix."""

    def __init__(self, code: Code, message: str) -> None:
        # A path need not be UTF-8, but the report that carries this must be.
        message = message.encode(errors="backslashreplace").decode()
        super().__init__(code, message)
        self.failure = Failure(code=code, message=message, kind=_KINDS.get(code, FailureKind.NODE))

    def __str__(self) -> str:
        return self.failure.message


class Throttled(ImageError):
    """The store kept refusing a request because it has too many."""


def unavailable(store: object, why: str, error: type[ImageError] = ImageError) -> ImageError:
    return error("store_unavailable", f"the store at {store} is unavailable: {why}")


def missing(where: str) -> ImageError:
    return ImageError("image_missing", f"{where} is missing, though its store is there; {_REPLACE}")


def damaged(where: str, cause: str) -> ImageError:
    return ImageError("image_damaged", f"{where} is damaged: {cause}; {_REPLACE}")
