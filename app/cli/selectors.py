"""The arguments and options by which a command chooses jobs."""

import click

from decamp.api.selection import Selection
from decamp.cli.options import F, option
from decamp.cli.values import JOB, LABEL
from decamp.events.model import JobState

Pairs = tuple[tuple[str, str], ...]


def selector_options(function: F) -> F:
    # DECAMP_LABEL, set for `run` or an executor, must not choose the jobs to cancel.
    for decorate in (
        option(
            "--state",
            "states",
            type=click.Choice([state.value for state in JobState]),
            metavar="STATE",
            multiple=True,
            typed_only=True,
            help="Only jobs in this state, such as pending. Repeat it to allow several.",
        ),
        option(
            "--label",
            "labels",
            type=LABEL,
            multiple=True,
            typed_only=True,
            help="Only jobs with this label. Repeat it to require several.",
        ),
        click.argument("jobs", metavar="[JOB]...", type=JOB, nargs=-1),
    ):
        function = decorate(function)
    return function


def selected(
    jobs: tuple[str, ...], labels: Pairs, states: tuple[str, ...], *, required: bool = True
) -> Selection:
    if len(set(labels)) > len(dict(labels)):
        raise click.UsageError("--label gives one key two values, which no job has; give one")
    try:
        selection = Selection.of(jobs or None, dict(labels) or None, states or None)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    if required and selection.is_everything:
        raise click.UsageError("say which jobs, by name or with --label or --state")
    return selection
