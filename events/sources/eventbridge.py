"""AWS for the fleet: EventBridge, Health and Auto Scaling messages, bare or wrapped by SNS.

The notices that the metadata service also gives are made here, so both routes give one id.
"""

from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Annotated, Any

from pydantic import AliasChoices, BeforeValidator, Field

from decamp.events.notices import Notice
from decamp.events.sources.decoding import (
    OPEN_ENDED,
    Context,
    MaybeTime,
    Payload,
    Time,
    Undecodable,
    each_of,
    parse_json,
    prose,
    stamp,
    time_if_any,
    withdrawal,
)

_BLOCK_ENDS = ("Capacity Block Expiration Warning", "Capacity Block Reservation Expiration Warning")
_SPOT_WARNING = timedelta(minutes=2)
_BLOCK_ENDS_EARLY = timedelta(minutes=30)
_LONGEST_HOOK = timedelta(hours=48)
_QUICKEST_RESTART = timedelta(minutes=1)


class UnknownReservation(Undecodable):
    def __init__(self, reservation: str) -> None:
        super().__init__(
            f"it names only the reservation {reservation[:60]!r}; "
            "list that one's instances under 'reservations' in the context"
        )
        self.reservation = reservation


def _as_list(resources: object) -> object:
    """Wrap a bare string in a list. AWS's sample of a reservation's interruption has one."""
    return [resources] if isinstance(resources, str) else resources


class Event(Payload):
    type: str = Field(validation_alias=AliasChoices("detail-type", "detail_type"))
    time: str = ""
    resources: Annotated[list[str], BeforeValidator(_as_list)] = Field(default_factory=list)
    detail: dict[str, Any] = Field(default_factory=dict)


class Hook(Payload):
    """A lifecycle hook that holds an instance on its way out of service."""

    instance: str = Field(alias="EC2InstanceId")
    group: str = Field("", alias="AutoScalingGroupName")
    name: str = Field("", alias="LifecycleHookName")
    token: str = Field("", alias="LifecycleActionToken")
    destination: str = Field("EC2", alias="Destination")


class _Instance(Payload):
    id: str = Field(alias="instance-id")
    action: str = Field("terminate", alias="instance-action")
    state: str = ""
    ends: str = Field("", alias="instance-termination-time")


class _Block(Payload):
    reservation: str = Field(alias="capacity-reservation-id")
    end: Time = Field(alias="end-date")


class _Entity(Payload):
    value: str = Field("", alias="entityValue")
    status: str = ""


class _Health(Payload):
    arn: str = Field(alias="eventArn")
    code: str = Field("maintenance", alias="eventTypeCode")
    status: str = Field("upcoming", alias="statusCode")
    start: Time = Field(alias="startTime")
    end: MaybeTime = Field(None, alias="endTime")
    entities: list[Any] = Field(default_factory=list, alias="affectedEntities")


def decode(payload: bytes, context: Context) -> Iterator[Notice]:
    if (event := open_message(payload)) is None:
        return
    sent = time_if_any(event.time) or context.at
    if hook := hook_in(event):
        if not context.is_past(sent, _LONGEST_HOOK):
            yield _hooked(hook)
    elif event.type == "AWS Health Event":
        yield from _health(event, context)
    elif event.type in _BLOCK_ENDS:
        yield from _block(_Block.model_validate(event.detail), context)
    elif event.type == "EC2 Instance State-change Notification":
        yield from _state_change(_Instance.model_validate(event.detail), sent, context)
    elif event.type == "EC2 Instance Rebalance Recommendation":
        yield from rebalance(_Instance.model_validate(event.detail).id, sent, context)
    elif event.type.endswith("Instance Interruption Warning"):
        instance = _Instance.model_validate(event.detail)
        due = sent if instance.action == "hibernate" else sent + _SPOT_WARNING
        deadline = time_if_any(instance.ends) or due
        yield from interruption(instance.id, instance.action, deadline, context)


def open_message(payload: bytes) -> Event | None:
    """The event in any of its wrappings, or None for a test or a subscription's own message."""
    body = parse_json(payload)
    match body:
        case {"Type": "Notification", "Message": str(message)}:
            body = parse_json(message)
    match body:
        case {"detail-type": _} | {"detail_type": _}:
            return Event.model_validate(body)
        case {"LifecycleTransition": _}:  # Sent by the hook itself, with no envelope.
            return Event.model_validate(
                {"detail-type": "", "time": body.get("Time"), "detail": body}
            )
        case {"Event": str()} | {"Type": "SubscriptionConfirmation" | "UnsubscribeConfirmation"}:
            return None
    raise Undecodable("not a message of EventBridge, SNS or Auto Scaling")


def hook_in(event: Event) -> Hook | None:
    terminating = event.detail.get("LifecycleTransition") == "autoscaling:EC2_INSTANCE_TERMINATING"
    if terminating or event.type == "EC2 Instance-terminate Lifecycle Action":
        return Hook.model_validate(event.detail)
    return None


def revision_of(event: Event) -> tuple[str, datetime | None] | None:
    """For an event that AWS may revise or close, return its identity and this revision's time."""
    if event.type != "AWS Health Event":
        return None
    written = time_if_any(event.detail.get("lastUpdatedTime")) or time_if_any(event.time)
    return prose(str(event.detail.get("eventArn"))), written


def interruption(
    instance: str, action: str, deadline: datetime | None, context: Context
) -> Iterator[Notice]:
    if not (deadline and context.is_past(deadline)):
        yield Notice(
            kind="spot.reclaim",
            node=instance,
            deadline=deadline,
            id=f"{instance}/{action}{stamp(deadline)}",
            reason=prose(f"AWS will {action} the instance"),
        )


def rebalance(instance: str, raised: datetime | None, context: Context) -> Iterator[Notice]:
    if not (raised and context.is_past(raised, OPEN_ENDED)):
        yield Notice(
            kind="spot.rebalance",
            node=instance,
            id=f"{instance}/rebalance{stamp(raised)}",
            reason="AWS sees a raised risk of interruption",
        )


def scale_in(instance: str, target: str) -> Notice:
    reason = prose("Auto Scaling is taking the instance out of service", target)
    return Notice(kind="node.drain", node=instance, id=f"{instance}/{target}", reason=reason)


def _hooked(hook: Hook) -> Notice:
    if hook.destination == "EC2":
        return scale_in(hook.instance, "Terminated")
    # This instance will be back, and a drain would outlast its next boot.
    return Notice(
        kind="node.maintenance",
        node=hook.instance,
        id=f"{hook.instance}/{hook.token}",
        reason=prose("Auto Scaling is taking the instance out of service", hook.destination),
    )


def _state_change(instance: _Instance, sent: datetime, context: Context) -> Iterator[Notice]:
    # Only termination is for ever: an instance that was stopped a while ago may be running now.
    if instance.state != "terminated" and context.is_past(sent, _QUICKEST_RESTART):
        return
    gone = instance.state in ("stopped", "terminated")
    # While it shuts down its jobs may still run, so it is too soon to start them elsewhere.
    if gone or instance.state in ("stopping", "shutting-down"):
        yield Notice(
            kind="node.lost" if gone else "node.maintenance",
            node=instance.id,
            deadline=None if gone else sent,
            id=f"{instance.id}/{instance.state}{stamp(sent)}",
            reason=f"AWS says that the instance is {instance.state}",
        )


def _block(block: _Block, context: Context) -> Iterator[Notice]:
    if context.is_past(block.end):
        return
    if block.reservation not in context.reservations:
        raise UnknownReservation(block.reservation)
    for instance in context.reservations[block.reservation]:
        yield Notice(
            kind="spot.reclaim",
            node=instance,
            deadline=block.end - _BLOCK_ENDS_EARLY,
            id=f"{instance}/{block.reservation}{stamp(block.end)}",
            reason=prose(f"the Capacity Block {block.reservation} is ending"),
        )


def _health(event: Event, context: Context) -> Iterator[Notice]:
    about = event.detail.get("service"), event.detail.get("eventTypeCategory")
    if about != ("EC2", "scheduledChange"):
        return
    health = _Health.model_validate(event.detail)

    def decode_entity(item: object) -> Iterator[Notice]:
        entity = _Entity.model_validate(item)
        instance = entity.value.rpartition("/")[2]
        if not instance.startswith("i-"):
            return
        notice = Notice(
            kind="node.maintenance",
            node=instance,
            deadline=health.start,
            id=f"{instance}/{health.arn.rpartition('/')[2]}{stamp(health.start)}",
            reason=prose("AWS Health", health.code),
        )
        if health.status.lower() == "closed" or entity.status.upper() == "RESOLVED":
            yield withdrawal(notice)
        elif not context.is_over(health.start, health.end):
            yield notice

    listed = health.entities or [{"entityValue": resource} for resource in event.resources]
    yield from each_of(listed, decode_entity)
