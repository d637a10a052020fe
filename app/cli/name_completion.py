"""Shell completion of job and node names."""

import contextlib
import re
from typing import Literal

import click

from decamp.cli.options import Common

_TIMEOUT = 2.0
# bash puts a word on the command line unquoted, and anyone may have named a job.
_HARMLESS = re.compile(r"\w[\w@%+./-]*")


def names(of: Literal["jobs", "nodes"], ctx: click.Context) -> list[str]:
    """List the fleet's job or node names. Return an empty list on any error or a slow answer."""
    import anyio

    from decamp import client
    from decamp.settings import find_address

    async def ask() -> list[str]:
        address = find_address(**ctx.ensure_object(Common).unread)
        with anyio.fail_after(_TIMEOUT):
            async with client.connect(address) as connection:
                return [each.name for each in getattr(await connection.status(), of)]

    with contextlib.suppress(Exception):
        return sorted(filter(_HARMLESS.fullmatch, set(anyio.run(ask))))
    return []
