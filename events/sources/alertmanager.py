"""Alertmanager's webhook. Only alerts that carry an Xid or a `decamp_kind` label mean anything."""

import hashlib
from collections.abc import Iterator
from typing import Any

from pydantic import Field

from decamp.events.notices import Notice
from decamp.events.sources.decoding import (
    Context,
    MaybeTime,
    Payload,
    Undecodable,
    each_of,
    parse_json,
    parse_time,
    prose,
    stamp,
    withdrawal,
)
from decamp.events.values import MAX_LABELS
from decamp.events.xids import blame

# `instance` is not among them: it is the address that was scraped, often a pod's.
# DCGM's host name comes last, since it is a pod's too unless its exporter is given `NODE_NAME`.
_NODE_LABELS = ("decamp_node", "node", "nodename", "kubernetes_node", "Hostname", "hostname")


class _Group(Payload):
    alerts: list[Any]


class _Alert(Payload):
    status: str = "firing"
    labels: dict[str, str]
    annotations: dict[str, str] = Field(default_factory=dict)
    start: MaybeTime = Field(None, alias="startsAt")
    fingerprint: str = ""

    def label(self, *names: str) -> str | None:
        return next(filter(None, map(self.labels.get, names)), None)


def decode(payload: bytes, context: Context) -> Iterator[Notice]:
    return each_of(_Group.model_validate(parse_json(payload)).alerts, _decode_alert)


def _decode_alert(item: object) -> Iterator[Notice]:
    alert = _Alert.model_validate(item)
    xid = _xid(alert)
    if not (kind := alert.label("decamp_kind") or (xid and "gpu.fault")):
        return
    name = alert.label("alertname") or "an alert"
    node, job = alert.label(*_NODE_LABELS), alert.label("decamp_job")
    if not (node or job):
        raise Undecodable(f"{name[:60]!r} names no node; give it a 'node' or 'decamp_node' label")
    labels = sorted(alert.labels.items())
    fingerprint = alert.fingerprint or hashlib.sha256(ascii(labels).encode()).hexdigest()[:16]
    fit = [(key, prose(value)) for key, value in labels if key.isidentifier() and len(key) < 100]
    notice = Notice(
        kind=kind,
        node=node,
        job=job,
        deadline=parse_time(alert.annotations.get("decamp_deadline")),
        id=f"alert/{fingerprint}{stamp(alert.start)}",
        reason=prose(name, alert.annotations.get("summary", "")),
        xid=xid,
        gpu=alert.label("UUID", "uuid", "gpu"),
        labels=dict(fit[: MAX_LABELS - 1]) | ({"blame": blame(xid)} if xid else {}),
    )
    yield withdrawal(notice) if alert.status == "resolved" else notice


def _xid(alert: _Alert) -> int | None:
    """DCGM's exporter labels its Xid gauge with `err_code`, which is 0 while all is well."""
    code = alert.label("xid") or (alert.label("UUID", "gpu") and alert.label("err_code")) or ""
    return (int(code) or None) if code.isdecimal() and len(code) < 10 else None
