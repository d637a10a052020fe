"""Pods, as the controller and the engine speak of them.

Kubernetes makes and places pods. A job outlives them: each pod is given to at most one job of its
group, and a job runs in one pod at a time.
"""

from typing import Literal

from pydantic import Field

from decamp.events.interning import Interned
from decamp.events.values import Model, Name, Uid

PODS = "pods"
"""In `NodeInfo.features`: the executor runs pods' jobs, and no others."""


class PodGroup(Interned):
    """The pods that may stand in for one another, and so claim one another's checkpoints."""

    id: Uid
    """A digest of the namespace, the owner's UID, the index, the service account, the security
    contexts, the image and the command."""
    namespace: Name
    owner_kind: Name
    owner: Name
    owner_uid: Name
    index: str = ""
    """A Job's completion index or a StatefulSet's ordinal. Empty where all replicas are alike."""
    container: Name


class Pod(Model):
    uid: Name
    name: Name
    node: Name | None = None
    state: Literal["gated", "live", "disrupted", "deleted", "unmanaged"]
    """`gated` waits for decamp, and `live` has been let go to the scheduler. The next two are
    ending: `disrupted` was taken away, and `deleted` is no longer wanted. `unmanaged` has no
    launcher, because the webhook was down, or has been told to run unprotected."""
    ended: bool = False
    """Its containers will not run again, or it no longer exists."""
    attempt: int = Field(default=0, ge=0)
    """How often its container has been restarted."""
    fresh: bool = False
    """A user has asked that it start from the beginning rather than wait."""
    age: float = Field(default=0.0, ge=0)
    """The seconds for which its container has run."""
    reason: str = ""
    """Why it is disrupted."""


class WaitingPod(Model):
    """A container whose launcher is ready for a `Prepare`, as its node sees it."""

    uid: Name
    attempt: int = 0
    gpus: tuple[str, ...] = ()
    """The UUIDs of the GPUs that the kubelet gave it."""
    started: bool = False
    """The launcher has started the command by itself. A run can take that over, but not restore."""


class Steering(Model):
    """The nodes on which a pod's job can go on."""

    labels: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    """For some of `NODE_LABELS`, and of the labels that its rule reads, the values that will do."""
    avoid: tuple[Name, ...] = ()
    """Nodes that have such labels, and still will not do."""


class PodStatus(Model):
    """What the engine wants of one pod, or of a job that has none."""

    group: PodGroup
    pod: Name | None = None
    """The pod's UID. None if the job waits for a pod."""
    job: Name
    uid: Uid
    """The job's."""
    action: Literal["hold", "schedule", "replace", "remove"] = "schedule"
    """`hold` keeps the pod gated. `replace` deletes it, so that its owner makes another. `remove`
    does so without waiting for its node, on which the job is known to run no more."""
    steering: Steering = Steering()
    restores: bool = False
    """The job does not run now, and has work that a start from the beginning would lose."""
    running: bool = False
    """The job has started in this pod's present container, and is not known to have ended."""
    protected: bool = False
    """The job runs in this pod, and can be saved."""
    code: str = ""
    """Stable, for programs."""
    message: str = ""
