"""Connects to NATS, stays connected, and says what is wrong when it cannot."""

import asyncio
import contextlib
import itertools
import logging
import re
from collections.abc import AsyncIterator
from urllib.parse import urlsplit

import anyio
import nats.errors
from nats.aio.client import Client

from decamp.events.bus import Address, Bus, BusError

log = logging.getLogger(__name__)
# asyncio logs this whenever a connection closes that nats-py had upgraded to TLS.
logging.getLogger("asyncio").addFilter(lambda record: "eof_received()" not in str(record.msg))

_VIOLATION = re.compile(r'permissions violation for (publish|subscription) to "(.*?)"', re.I)
_WRONG_CREDENTIALS = re.compile("authorization|certificate", re.I)


def _is_server(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return (
            bool(parts.hostname) and parts.port != 0 and url.count("@") == parts.netloc.count("@")
        )
    except ValueError:
        return False


def _remedy(cause: str) -> str:
    if "CERTIFICATE_VERIFY_FAILED" in cause:
        return "give its CA with --nats-ca, and use a host name that its certificate holds"
    if "certificate" in cause.lower():
        return "give a client certificate that it trusts, with --nats-cert and --nats-key"
    return "check --nats and its credentials, or start a local fleet with `decamp up`"


@contextlib.asynccontextmanager
async def connect(address: Address, name: str, *, patient: bool = False) -> AsyncIterator[Bus]:
    """Connect, and reconnect for as long as it takes.

    A `patient` caller, which is a daemon, also waits for the first connection and logs outages.
    """
    client = Client()
    try:
        bus = Bus(client, address)
        credentials = address.credentials.options()
    except ValueError as error:
        raise BusError(str(error)) from None
    if not all(map(_is_server, address.servers)):
        # It is not echoed: in an address that does not parse, any part may be the password.
        raise BusError(
            "--nats is not an address such as nats://127.0.0.1:4222, "
            "or nats://USER:PASSWORD@HOST:PORT with none of / ? # , in the password"
        )
    first_attempt = anyio.CancelScope()
    connected = False
    trouble: list[str] = []
    failures = itertools.count(1)

    async def on_error(error: Exception) -> None:
        cause = str(error).removeprefix("nats: ") or "timed out"
        if violation := _VIOLATION.search(cause):
            for callback in bus.on_refusal:
                callback(violation[1].lower(), violation[2])
        if patient and trouble[-1:] != [cause]:
            log.warning("NATS at %s: %s", address, cause)
        trouble[:] = [cause]
        hopeless = not patient or bool(_WRONG_CREDENTIALS.search(cause))
        if not connected and hopeless and next(failures) >= len(address.servers):
            first_attempt.cancel()

    async def on_reconnect() -> None:
        trouble.clear()
        for callback in bus.on_reconnect:
            callback()

    try:
        with first_attempt:
            await client.connect(
                address.servers,
                name=name,
                max_reconnect_attempts=-1,
                reconnect_time_wait=0.25,  # type: ignore[arg-type]  # It is only slept on.
                ping_interval=3,
                error_cb=on_error,
                reconnected_cb=on_reconnect,
                **credentials,
            )
            connected = True
    except (nats.errors.Error, OSError) as error:
        trouble[:] = [str(error).removeprefix("nats: ")]
    if not connected:
        cause = "".join(trouble)
        raise BusError(f"cannot connect to NATS at {address}: {cause}; {_remedy(cause)}")
    if patient and not bus.authenticated:
        log.warning(
            "NATS at %s asks for no credentials: whoever reaches it can run jobs on this fleet",
            address,
        )
    try:
        yield bus
    finally:
        with anyio.move_on_after(2, shield=True):
            # nats-py may await a future that it cancelled. That must not cancel this task.
            await asyncio.gather(client.close(), return_exceptions=True)
