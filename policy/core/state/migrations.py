"""Brings the records of an earlier release's journal to today's format, as parsed JSON."""

from typing import Any

Row = dict[str, Any]


def from_format_3(table: str, row: Any) -> Any:
    if table != "jobs":
        return row
    if run := row["run"]:
        del run["pool"]
    for each in filter(None, (run, *row["found"].values())):
        each["offline_checkpoint"] = each.pop("last_resort")
    return row
