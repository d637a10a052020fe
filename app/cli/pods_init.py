"""`decamp pods init`."""

import click

from decamp.cli import output
from decamp.cli.command import command
from decamp.cli.options import common, option
from decamp.errors import DecampError


@command()
@option(
    "--nats-replicas",
    type=click.Choice(["1", "3"]),
    default="1",
    show_default=True,
    help="How many NATS servers the chart runs.",
)
def init(nats_replicas: str) -> None:
    """Make the chart's credentials, and keep those that exist.

    It writes Secrets in its pod's namespace, and gives the webhook's CA to the API server. The
    chart runs it before and after each install and upgrade.

    \b
    Example:
      decamp pods init --nats-replicas 3
    """
    try:
        from decamp.access.chart_installer import install
    except ImportError as error:
        raise DecampError(f"this needs {error.name}; run: pip install 'decamp[pods]'") from None
    for line in install(common().fleet, int(nats_replicas)):
        output.say(line)
