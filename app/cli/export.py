"""`decamp export`: the fleet's record, as a file."""

import contextlib
import shutil
import sys
import tempfile
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import BinaryIO

import click

from decamp import exports
from decamp.cli import output, session
from decamp.cli.command import command
from decamp.cli.options import common
from decamp.errors import DecampError


@command()
@click.argument("file", type=click.Path(dir_okay=False, allow_dash=True, path_type=Path))
@session.asynchronous
async def export(file: Path) -> None:
    """Write every decision on record to a file, for `explain --journal`.

    It works while the engine is down. The file holds no job's environment. A FILE of - is stdout.

    \b
    Examples:
      decamp export night.jsonl
      decamp export - | gzip > night.jsonl.gz
    """
    header = exports.Header(fleet=common().fleet, at=datetime.now(UTC))
    async with session.connect() as client:
        with _writing(file) as opened:
            count = await exports.write(opened, header, client.past_decisions())
    output.remark(f"Exported {count} decision{'s' * (count != 1)}.")


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[BinaryIO]:
    """Open an output file. An existing regular file is replaced only by a complete one."""
    if str(path) == "-":
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
    elif path.exists() and not path.is_file():
        with path.open("wb") as file:
            yield file
    else:
        target = path.resolve()
        try:
            drafts = tempfile.TemporaryDirectory(prefix=".decamp-", dir=target.parent)
        except OSError as error:
            raise DecampError(f"cannot write {path}: {error.strerror}; name another") from None
        with drafts as folder:
            with (draft := Path(folder, "draft")).open("wb") as file:
                yield file
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(target, draft)
            draft.replace(target)
