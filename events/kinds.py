"""The kinds of notice, and the traits that decide how each is treated."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Traits:
    """What holds for every notice of one kind, whatever the rules say. `custom.*` has none."""

    needs_node: bool = False
    """The notice must name a node."""
    about_machine: bool = False
    """The node takes no new jobs until it is withdrawn. Other kinds affect only current jobs."""
    scheduled: bool = False
    """If its deadline is far off, it closes the node only when a rule would begin to act."""
    shuts_down: bool = False
    """The machine is shut down at the deadline, so an exit near that time is no success."""
    rescue: bool = False
    """A move that it causes is forced, so no budget or check holds that move back."""
    imminent: bool = False
    """The save is urgent even if the notice has no deadline, or a distant one."""
    essential: bool = False
    """Work may be lost without it, so the engine never quarantines this kind as a whole."""


KINDS = {
    "spot.reclaim": Traits(about_machine=True, shuts_down=True, rescue=True, imminent=True),
    "spot.rebalance": Traits(about_machine=True),
    "job.preempt": Traits(rescue=True, imminent=True),
    "job.failed": Traits(rescue=True),
    "node.maintenance": Traits(about_machine=True, scheduled=True, shuts_down=True, essential=True),
    "node.drain": Traits(about_machine=True, scheduled=True, essential=True),
    "driver.upgrade": Traits(about_machine=True, scheduled=True),
    "gpu.fault": Traits(rescue=True),
    "node.silent": Traits(needs_node=True, rescue=True),
    "node.lost": Traits(needs_node=True, essential=True),
    "node.ready": Traits(needs_node=True),
    "notice.cancel": Traits(),
}
ENGINE_KINDS = ("job.blocking", "job.waiting", "job.ended", "rescue.failed")
"""What the engine sees for itself. Rules act on these too, but no notice can report one."""
_NONE = Traits()


def traits(kind: str) -> Traits:
    """Return the traits of a kind of notice. Other causes, such as `manual`, have no traits."""
    return KINDS.get(kind, _NONE)
