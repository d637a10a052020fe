"""Every name that other programs rely on, one to a line: commands, flags, fields and metrics."""

import re

import click
from pydantic import TypeAdapter

from decamp import rules
from decamp.cli import cli
from decamp.events import api, commands, notices, reports
from decamp.events.manifest import Manifest
from decamp.jobfile import JobFile
from decamp.policy.core.state import records


def fields(title, adapter):
    """Each JSON field by its path, with its fixed values. No name of a class appears."""
    schema = adapter.json_schema(mode="validation")

    def walk(node, path):
        if "$ref" in node:
            node = schema["$defs"][node["$ref"].rpartition("/")[2]]
        properties = node.get("properties", {})
        if tag := properties.get("type", properties.get("name", {})).get("const"):
            path += f"({tag})"
        for value in node.get("enum", [node["const"]] if "const" in node else []):
            yield f"{path} = {value}"
        for name, each in properties.items():
            yield f"{path}.{name}"
            if not tag or each.get("const") != tag:
                yield from walk(each, f"{path}.{name}")
        inner = [node.get("items"), node.get("additionalProperties")]
        for each in (*node.get("anyOf", ()), *node.get("oneOf", ()), *inner):
            if isinstance(each, dict):
                yield from walk(each, path)

    return set(walk(schema, title))


def _flags(command, path):
    context = click.Context(command)
    yield path
    own = (it for each in command.params for it in (*each.opts, *each.secondary_opts))
    common = re.compile("--(nats.*|fleet|config)")
    for flag in own:
        if flag.startswith("-") and (path == "decamp" or not common.fullmatch(flag)):
            yield f"{path} {flag}"
    for name in command.list_commands(context) if isinstance(command, click.Group) else ():
        yield from _flags(command.get_command(context, name), f"{path} {name}")


def _documented(manual):
    """The metrics and the decisions' events, from the tables that the code generates."""
    metrics = re.findall(r"^\| `(decamp_\w+)`", (manual / "metrics.md").read_text(), re.M)
    table = (manual / "messages.md").read_text().partition("| `event` | Meaning |")[2]
    events = re.findall(r"^\| `(\w+)` \|", table.partition("\n\n")[0], re.M)
    return {*(f"metric {it}" for it in metrics), *(f"event {it}" for it in events)}


def lines(manual):
    adapters = {
        "command": commands.COMMANDS,
        "report": reports.REPORTS,
        "heartbeat": TypeAdapter(reports.Heartbeat),
        "request": api.REQUESTS,
        "notice": TypeAdapter(notices.Notice),
        "outcome": TypeAdapter(api.Outcome),
        "decision": TypeAdapter(api.Decision),
        "query": TypeAdapter(api.Query),
        "answer": TypeAdapter(api.Answer),
        "manifest": TypeAdapter(Manifest),
        "job-file": TypeAdapter(JobFile),
        "rule-file": TypeAdapter(rules.schema.RuleFile),
    }
    adapters |= {f"journal-{records.FORMAT} {name}": it for name, it in records.TABLES.items()}
    found = {line for title, adapter in adapters.items() for line in fields(title, adapter)}
    return sorted(found | set(_flags(cli, "decamp")) | _documented(manual))
