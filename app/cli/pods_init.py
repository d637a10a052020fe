"""`decamp pods init`."""

from pathlib import Path

import click

from decamp.cli import output, session
from decamp.cli.command import command
from decamp.cli.options import common, option
from decamp.cli.pods_controller import cluster_options, from_extra


@command()
@cluster_options
@option(
    "--nats-replicas",
    type=click.Choice(["1", "3"]),
    default="1",
    show_default=True,
    help="How many NATS servers the chart runs.",
)
@session.asynchronous
async def init(namespace: str, kubeconfig: Path | None, nats_replicas: str) -> None:
    """Make the chart's credentials, and keep those that exist.

    It writes Secrets in decamp's namespace, and gives the webhook's CA to the API server. The
    chart runs it before and after each install and upgrade.

    \b
    Example:
      decamp pods init --namespace decamp --nats-replicas 3
    """
    with from_extra():
        from decamp.kubernetes import api
        from decamp.kubernetes.install import prepare_cluster

    async with api.connect(kubeconfig, namespace) as cluster:
        await prepare_cluster(cluster, common().fleet, int(nats_replicas), output.say)
