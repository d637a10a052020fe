"""Reads a webhook's address and token. No error repeats what a file holds."""

import re
from pathlib import Path

from decamp.events import files
from decamp.events.text import decode
from decamp.rules.schema import Webhook, check_url


class UnusableFile(Exception):
    """Its text names the file and the fix."""


def address(webhook: Webhook) -> str:
    if webhook.url_file is None:
        return webhook.url or ""
    try:
        return check_url(_line("url_file", webhook.url_file))
    except ValueError as error:
        raise UnusableFile(f"what is in url_file {webhook.url_file} {error}") from None


def token(webhook: Webhook) -> str | None:
    if webhook.token_file is None:
        return None
    text = _line("token_file", webhook.token_file)
    if not re.fullmatch(r"[!-~]+", text):
        raise UnusableFile(
            f"token_file {webhook.token_file} must hold only the token, "
            "in ASCII, with no spaces and no 'Bearer'"
        )
    return text


def _line(key: str, name: str) -> str:
    path = Path(name)
    try:
        if path.exists() and not path.is_file():  # Opening a pipe would wait for a writer.
            raise UnusableFile(f"{key} {path} is not a regular file")
        content = files.read_file(path, files.SECRET)
    except OSError as error:
        raise UnusableFile(f"cannot read {key} {path}: {error.strerror}") from None
    try:
        lines = decode(content).strip().splitlines()
    except UnicodeError:
        raise UnusableFile(f"{key} {path} is not text; save it as UTF-8") from None
    if len(lines) != 1:
        raise UnusableFile(f"{key} {path} must hold one line, and has {len(lines) or 'none'}")
    return lines[0]
