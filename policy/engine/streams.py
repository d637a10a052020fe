"""Defines and creates the fleet's JetStream streams. Only the engine creates them."""

import logging

import nats.errors
import nats.js.errors
from nats.js.api import DiscardPolicy, RetentionPolicy, StreamConfig

from decamp.events.bus import MAX_MESSAGE, Bus, BusError, Unanswered
from decamp.events.retry import hedged

log = logging.getLogger(__name__)

BACKLOG_PER_SENDER = 10_000
ENTRIES_PER_SUBJECT = 2_000
LOG_AGE = 30 * 86400.0
LOG_BYTES = 4 * 2**30
REPLICAS = 3
_NO_ROOM = 10047
_NOT_ENABLED = (10039, 10076)
_TOO_FEW_SERVERS = 10005
_NOT_CLUSTERED = 10074


async def create(bus: Bus) -> None:
    """Create the missing streams. An existing one keeps the settings that an operator gave it."""
    subjects = bus.subjects
    wanted = [
        StreamConfig(
            name=subjects.stream("inbox"),
            subjects=[subjects.under(topic) for topic in ("notice", "request", "report")],
            retention=RetentionPolicy.WORK_QUEUE,
            # A sender that floods the inbox is refused. It pushes nobody else's message out.
            max_msgs_per_subject=BACKLOG_PER_SENDER,
            max_msg_size=MAX_MESSAGE,
            discard=DiscardPolicy.NEW,
            discard_new_per_subject=True,
        ),
        StreamConfig(name=subjects.stream("journal"), subjects=[subjects.of("journal")]),
        StreamConfig(
            name=subjects.stream("story"),
            subjects=[subjects.under("decision"), subjects.under("outcome")],
            max_msgs_per_subject=ENTRIES_PER_SUBJECT,
            max_age=LOG_AGE,
            max_bytes=LOG_BYTES,
            duplicate_window=600,
            allow_direct=True,  # Lets a notice sender be granted access to outcomes only.
        ),
    ]
    for config in wanted:
        try:
            await _look_over(bus, config)
        except nats.js.errors.NotFoundError:
            await _add(bus, config.evolve(num_replicas=REPLICAS))
        except nats.js.errors.ServiceUnavailableError as error:
            if error.err_code in _NOT_ENABLED or not bus.has_jetstream:
                raise BusError(
                    f"NATS at {bus.address} has no JetStream; start it with -js"
                ) from None
            raise


async def is_gone(bus: Bus, role: str) -> bool:
    """Whether NATS confirms that the stream does not exist. No answer counts as False."""
    try:
        await hedged(lambda: bus.jetstream.stream_info(bus.subjects.stream(role)))
    except (nats.errors.Error, TimeoutError) as error:
        return isinstance(error, nats.js.errors.NotFoundError)
    return False


async def _look_over(bus: Bus, wanted: StreamConfig) -> None:
    info = await hedged(lambda: bus.jetstream.stream_info(wanted.name or ""))
    found = info.config
    if wanted.allow_direct and not found.allow_direct:
        await bus.jetstream.update_stream(found.evolve(allow_direct=True))
    if info.cluster and info.cluster.name and (found.num_replicas or 1) < REPLICAS:
        log.warning(
            "stream %s stops with the loss of one server; raise its replicas to %d",
            found.name,
            REPLICAS,
        )


async def _add(bus: Bus, config: StreamConfig) -> None:
    try:
        made = (await bus.jetstream.add_stream(config)).config.as_dict()
    except nats.js.errors.APIError as error:
        if error.err_code == _NOT_CLUSTERED:
            return await _add(bus, config.evolve(num_replicas=1))
        # The server reserves `max_bytes` up front, and may have a small disk.
        no_room = error.err_code == _NO_ROOM or "insufficient storage" in str(error.description)
        if no_room and config.max_bytes and config.max_bytes > 2**24:
            return await _add(bus, config.evolve(max_bytes=config.max_bytes // 4))
        if error.err_code == _TOO_FEW_SERVERS:
            raise Unanswered(
                f"stream {config.name} needs {REPLICAS} servers up: {error.description}"
            ) from None
        if not isinstance(error, nats.js.errors.BadRequestError):
            raise
        raise BusError(
            f"NATS refuses to create stream {config.name}: {error.description}"
        ) from None
    # An older server ignores the settings that it does not know.
    asked = config.as_dict()
    if ignored := [key for key in asked if asked[key] and made.get(key) != asked[key]]:
        log.warning("NATS ignored %s for stream %s; upgrade it", ", ".join(ignored), config.name)
    return None
