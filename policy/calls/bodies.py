"""The bodies of a call: a CloudEvent, or a message for Slack."""

import html
import json
import re

from decamp.events.calls import Call
from decamp.events.text import spell_out
from decamp.events.values import as_datetime

_SLACK_LIMIT = 3000
"""Slack refuses a longer text."""


def cloud_event(call: Call, source: str) -> tuple[str, bytes]:
    """The content type and the body of a CloudEvent 1.0 in structured mode."""
    event = {
        "specversion": "1.0",
        "id": call.id,
        "source": source,
        "type": f"decamp.{call.kind}",
        "subject": call.data.job,
        "time": as_datetime(call.at).isoformat(timespec="milliseconds").replace("+00:00", "Z"),
        "datacontenttype": "application/json",
        "data": call.data.model_dump(mode="json"),
    }
    return "application/cloudevents+json; charset=utf-8", json.dumps(event).encode()


def slack_message(call: Call, source: str) -> tuple[str, bytes]:
    """The content type and the body for an incoming webhook. Users' text is only `plain_text`."""
    data = call.data
    labels = [f"{name}={value}" for name, value in data.labels.items()]
    details = ", ".join([source, call.kind, f"rule {data.rule}", f"call {call.id}", *labels])
    message = {
        # Slack looks for markup, links and mentions here, so it holds only the operator's words.
        "text": _escaped(f"decamp: {data.rule}"),
        "blocks": [
            {"type": "section", "text": _plain(f"{data.job}: {data.message}")},
            {"type": "context", "elements": [_plain(details)]},
        ],
    }
    return "application/json; charset=utf-8", json.dumps(message).encode()


def _plain(text: str) -> dict[str, object]:
    return {"type": "plain_text", "text": _escaped(text), "emoji": False}


def _escaped(text: str) -> str:
    text = html.escape(spell_out(text), quote=False)
    if len(text) <= _SLACK_LIMIT:
        return text
    return re.sub(r"&\w*$", "", text[: _SLACK_LIMIT - 1]) + "…"
