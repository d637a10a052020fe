"""A pod that has been given to a job."""

from dataclasses import dataclass
from typing import Literal

from decamp.events.pods import Steering
from decamp.events.values import Instant


@dataclass(slots=True)
class BoundPod:
    uid: str
    name: str

    # What the controller's last snapshot said of it.
    node: str | None = None
    state: Literal["gated", "live", "disrupted", "deleted", "unmanaged"] = "live"
    reason: str = ""
    ended: bool = False
    attempt: int = 0
    fresh: bool = False
    listed: bool = True
    """It was in that snapshot."""
    began: Instant | None = None
    """When its container started."""

    # What its node has said.
    started: bool = False
    """Its launcher has started the command by itself."""
    preempted: bool = False
    """Its agent has seen it taken away."""
    plain_stop: bool = False
    """Its agent has seen it stopped, and not taken away."""

    # The run that was begun in it.
    epoch: int = 0
    run_attempt: int | None = None
    computed: bool = False
    """That run got as far as to compute."""
    exited: bool = False
    """Its launcher exits with that run's code, so Kubernetes decides what follows."""
    start_failed_at: Instant | None = None
    """When a start from the beginning last failed. The launcher may still make one by itself."""

    # What was decided for it.
    not_before: Instant = 0.0
    steering: Steering | None = None
    """Set once, when it may go to the scheduler, since a pod's affinity cannot be widened."""
    waiting_since: Instant = 0.0
    """When it was let go to the scheduler, and later when it got its node."""
    replace: str = ""
    """Why its owner is to make another."""

    @property
    def over(self) -> bool:
        return self.ended or not self.listed

    @property
    def disrupted(self) -> bool:
        """Whether it was taken away. If nobody saw how it went, that guess loses no work."""
        if self.state in ("gated", "live"):
            return self._went_unseen and not self.deleted
        return self.state == "disrupted" or (self.state == "deleted" and self.preempted)

    @property
    def deleted(self) -> bool:
        seen = self.state == "deleted" or (self._went_unseen and self.plain_stop)
        return seen and not self.preempted

    @property
    def _went_unseen(self) -> bool:
        """Whether it has gone with no last word, as it does while the controller is down."""
        return self.state in ("gated", "live") and not (self.listed or self.ended)

    @property
    def wanted(self) -> bool:
        """Whether Kubernetes means it to go on, with a launcher."""
        return self.state in ("gated", "live") and not self.over

    @property
    def awaits_replacement(self) -> bool:
        return bool(self.replace) and not (self.over or self.state in ("disrupted", "deleted"))

    @property
    def restarted(self) -> bool:
        return self.run_attempt is not None and self.attempt > self.run_attempt

    @property
    def ended_by_itself(self) -> bool:
        """Whether the container of its run has ended, although nobody had deleted the pod."""
        return self.restarted or (self.ended and self.state == "live")

    @property
    def usable(self) -> bool:
        """Whether a run may begin in it. A container has only one."""
        return self.wanted and not self.replace and (self.run_attempt is None or self.restarted)
