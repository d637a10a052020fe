"""`decamp pods agent`."""

from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from decamp.cli import session
from decamp.cli.command import command
from decamp.cli.daemons import executor_options, run_executor
from decamp.cli.logging import start_logging
from decamp.cli.options import option
from decamp.errors import DecampError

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
def agent(log_level: str, log_format: str, **given: Any) -> None:
    """Run a Kubernetes node's executor, which saves and restores its pods.

    It needs a privileged pod with hostPID and hostNetwork, and a hostPath for --state-dir.

    \b
    Example:
      decamp pods agent --node "$NODE_NAME" --store s3://checkpoints --state-dir /var/lib/decamp
    """
    if given["labels"]:  # A pod could be steered to a label that the scheduler does not see.
        raise click.UsageError("an agent has its Node's labels; drop --label, and label the Node")
    start_logging(log_level, log_format)
    try:
        from decamp.executors.agent.pods import startup
    except ImportError as error:
        raise DecampError(
            f"the agent needs {error.name}; run: pip install 'decamp[pods]'"
        ) from None
    from decamp.executors.protocol.failures import ExecutorError

    given["state_dir"] = given["state_dir"].resolve()
    try:
        startup.move_into_copy(given["state_dir"])
        _serve(given)
    except ExecutorError as error:
        raise DecampError(str(error)) from None


@session.asynchronous
async def _serve(given: dict[str, Any]) -> None:
    from decamp.executors.agent.pods.startup import NodeSetup

    setup = NodeSetup(
        given["node"],
        given["store"],
        given["state_dir"],
        given.pop("runtime_socket"),
        given.pop("kubelet_dir"),
    )
    found = await setup.settings()
    given["labels"] = tuple(found.pop("labels").items())
    source = click.get_current_context().get_parameter_source
    given |= {
        key: it for key, it in found.items() if source(key) in (None, ParameterSource.DEFAULT)
    }
    await run_executor(given, setup.scheduler)
