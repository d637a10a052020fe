"""`decamp pods controller`."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import anyio
import click

from decamp.cli import session
from decamp.cli.command import command
from decamp.cli.logging import log_options, start_logging
from decamp.cli.options import F, option
from decamp.cli.values import DURATION, ENDPOINT, NAME
from decamp.errors import DecampError

_FILE = click.Path(path_type=Path, dir_okay=False)


def cluster_options(function: F) -> F:
    namespace = option("--namespace", type=NAME, required=True, help="decamp's own namespace.")
    kubeconfig = option(
        "--kubeconfig", type=_FILE, help="By default, the pod's account or kubectl's file."
    )
    return namespace(kubeconfig(function))


@contextlib.contextmanager
def from_extra() -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise DecampError(
            f"this command needs {error.name}; run: pip install 'decamp[kubernetes]'"
        ) from None


@command()
@cluster_options
@option("--image", type=NAME, required=True, help="The image from which pods copy the launcher.")
@option(
    "--image-pull-policy",
    type=click.Choice(("IfNotPresent", "Always", "Never")),
    default="IfNotPresent",
    help="For that image.",
)
@option("--grace", type=DURATION, default="120s", help="The least grace period that a pod gets.")
@option("--listen", type=ENDPOINT, default="0.0.0.0:8443", help="The webhook's address.")
@option("--tls-cert", type=_FILE, required=True, help="The webhook's certificate.")
@option("--tls-key", type=_FILE, required=True, help="Its key. Both are reloaded when they change.")
@log_options
@session.asynchronous
async def controller(
    namespace: str,
    kubeconfig: Path | None,
    image: str,
    image_pull_policy: str,
    grace: float,
    listen: tuple[str, int],
    tls_cert: Path,
    tls_key: Path,
    log_level: str,
    log_format: str,
) -> None:
    """Run the webhook, and the controller while this replica leads.

    \b
    Example:
      decamp pods controller --namespace decamp --image decamp --tls-cert crt --tls-key key
    """
    with from_extra():
        from decamp.kubernetes import api, lease, webhook
        from decamp.kubernetes.controller import Controller
        from decamp.kubernetes.mutation import Injection

    start_logging(log_level, log_format)
    address = session.address()
    injection = Injection(image, image_pull_policy, round(grace))
    async with (
        session.until_interrupted(),
        api.connect(kubeconfig, namespace) as cluster,
        webhook.served(cluster, injection, listen, tls_cert, tls_key),
    ):
        while True:
            async with lease.held(cluster):
                await Controller(cluster, address).run()
            await anyio.lowlevel.checkpoint()
