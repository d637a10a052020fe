"""Which of the node's cards a job can see."""

from decamp.events.commands import Prepare
from decamp.executors.folder import Site


def restrict(order: Prepare, site: Site) -> None:
    """Once the job's root is built, at a start and at a restore."""


def is_restricted(order: Prepare, site: Site) -> bool:
    """Whether the run that this order began sees only its own cards."""
    return False
