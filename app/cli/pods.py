"""`decamp pods`: the parts that the Helm chart runs."""

from decamp.cli.command import group
from decamp.cli.pods_agent import agent
from decamp.cli.pods_controller import controller
from decamp.cli.pods_init import init
from decamp.cli.pods_uninstall import uninstall


@group()
def pods() -> None:
    """Run the parts that rescue Kubernetes pods. The Helm chart starts them.

    \b
    Example:
      decamp pods uninstall --namespace decamp --webhook decamp
    """


pods.add_command(agent)
pods.add_command(init)
pods.add_command(controller)
pods.add_command(uninstall)
