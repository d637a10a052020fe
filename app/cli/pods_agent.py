"""`decamp pods agent`."""

from pathlib import Path
from typing import Any

import click

from decamp.cli import session
from decamp.cli.command import command
from decamp.cli.daemons import executor_options, run_executor
from decamp.cli.logging import start_logging
from decamp.cli.options import option

_PATH = click.Path(path_type=Path)


@command()
@executor_options
@option(
    "--runtime-socket",
    type=_PATH,
    metavar="FILE",
    help="The container runtime's, on the node. By default, containerd's, k3s's or CRI-O's.",
)
@option(
    "--kubelet-dir",
    type=_PATH,
    metavar="DIR",
    default="/var/lib/kubelet",
    show_default=True,
    help="The kubelet's folder, on the node.",
)
@session.asynchronous
async def agent(
    runtime_socket: Path | None, kubelet_dir: Path, log_level: str, log_format: str, **given: Any
) -> None:
    """Run a Kubernetes node's executor, which saves and restores its pods.

    It needs a privileged pod with hostPID and hostNetwork, and a hostPath for --state-dir.

    \b
    Example:
      decamp pods agent --node "$NODE_NAME" --store s3://checkpoints --state-dir /var/lib/decamp
    """
    start_logging(log_level, log_format)
    await run_executor(given)
