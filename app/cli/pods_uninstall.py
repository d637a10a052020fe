"""`decamp pods uninstall`."""

from pathlib import Path

from decamp.cli import output, session
from decamp.cli.command import command
from decamp.cli.options import option
from decamp.cli.pods_controller import cluster_options, from_extra
from decamp.cli.values import NAME


@command()
@cluster_options
@option("--webhook", type=NAME, required=True, help="The MutatingWebhookConfiguration to delete.")
@session.asynchronous
async def uninstall(namespace: str, kubeconfig: Path | None, webhook: str) -> None:
    """Let every pod go on without decamp. Helm runs this before it deletes the chart.

    Running pods run on, unprotected. Pods that wait for a checkpoint start from the beginning.

    \b
    Example:
      decamp pods uninstall --namespace decamp --webhook decamp
    """
    with from_extra():
        from decamp.kubernetes import api
        from decamp.kubernetes.uninstall import release_cluster

    async with api.connect(kubeconfig, namespace) as cluster:
        await release_cluster(cluster, webhook, session.find_address(), output.say)
