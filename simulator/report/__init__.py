"""Formats a comparison as a table, as JSON, or as one HTML page."""

from decamp.simulator.report import sharing
from decamp.simulator.report.data import as_json
from decamp.simulator.report.page import as_html
from decamp.simulator.report.words import describe_fleet, findings, loss_table, summary_table

__all__ = [
    "as_html",
    "as_json",
    "describe_fleet",
    "findings",
    "loss_table",
    "sharing",
    "summary_table",
]
