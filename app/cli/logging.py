"""The log of a command that keeps running: a line for each record, as text or as JSON."""

import json
import logging
import time
from datetime import UTC, datetime

import click

from decamp.cli import output
from decamp.cli.options import F, option

_LEVELS = click.Choice(("debug", "info", "warning", "error"), case_sensitive=False)
_FIELDS = ("job", "uid", "node", "event", "cause", "rule", "code")
"""The fields that a log record may be given as `extra`."""
_FIELDS_IN_TEXT = ("cause", "rule", "code")
"""Text logs show only these fields, since the message already names the job or the node."""


def _fields(record: logging.LogRecord, names: tuple[str, ...]) -> dict[str, str]:
    return {name: str(value) for name in names if (value := getattr(record, name, None))}


class _Text(logging.Formatter):
    converter = staticmethod(time.gmtime)

    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = (f"{name}={text}" for name, text in _fields(record, _FIELDS_IN_TEXT).items())
        words = (self.formatTime(record, "%Y-%m-%dT%H:%M:%SZ"), record.levelname, record.message)
        return output.clean(" ".join((*words, *fields)))


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        at = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {
            "time": at.replace("+00:00", "Z"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": output.clean(record.getMessage()),
            **_fields(record, _FIELDS),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)


_FORMATS = {"text": _Text, "json": _Json}


def log_options(function: F) -> F:
    level = option("--log-level", type=_LEVELS, default="info", help="How much to log on stderr.")
    form = option(
        "--log-format",
        type=click.Choice(tuple(_FORMATS)),
        default="text",
        help="Lines for people, or a JSON object a line.",
    )
    return level(form(function))


def start_logging(level: str, form: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_FORMATS[form]())
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.captureWarnings(True)
    logging.getLogger("decamp").setLevel(level.upper())
