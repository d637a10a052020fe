"""The names that decamp uses on Kubernetes objects and inside pods."""

from pathlib import PurePosixPath
from typing import Literal

RESCUE = "decamp/rescue"
"""The label that opts a pod or a namespace in with `true`, or a pod out with `false`."""
CONTAINER = "decamp/container"
"""The annotation that names the container to save. The webhook fills it in if it is missing."""
ADAPTERS = "decamp/adapters"
"""The annotation that, with `false`, keeps the adapters for frameworks out of a pod's job."""
FRESH = "decamp/fresh"
"""The annotation with which a user lets a waiting pod start from the beginning."""
MANAGED = "decamp/managed"
"""The label that the webhook gives to each pod that has the launcher."""
GATE = "decamp/placement"
"""The scheduling gate that holds a pod until it is known which nodes may take it."""
CONDITION = "decamp/Protected"
STARTUP_LIMIT = "decamp/startup-limit"
"""The annotation with the seconds that a pod's own startup probe allowed its job."""
STARTED_IN = "decamp/started-in"
"""The annotation with the restart count of the last container that has passed that probe."""
STEERED = "decamp/steered"
"""The annotation on a pod whose node affinity the controller has narrowed."""
PINNED = "decamp/pinned"
"""The annotation with the digest that the controller added to the name of a pod's image."""
NODE = "decamp/node"
"""The label by which pods avoid a node. Karpenter ignores a pod that does so by a node's name."""
EVICTIONS = "evictions"
"""The label of a `node.drain` that Kubernetes carries out itself, by evicting the node's pods."""

START = "decamp/start"
"""The annotation, a `Start`, by which the controller tells the launcher how long to wait."""
Start = Literal["soon", "restore", "unprotected"]
"""With `soon` or none, the launcher waits a few seconds for a shim, and then starts the command
itself. With `restore` it waits for as long as it takes. With `unprotected` it starts the command at
once, and a shim that has the job leaves it running and exits.
"""

VOLUME = "decamp"
"""An emptyDir, which the init container fills."""
HOME = PurePosixPath("/.decamp")
"""Where the saved container mounts that volume."""
LAUNCHER = HOME / "launcher"
IMAGE_FOLDER = HOME / "image"
"""A writable part of that volume, where the launcher keeps its image's entry point."""
INFO_VOLUME = "decamp-info"
"""A downward API volume, whose file `start` holds the `START` annotation."""
INFO = PurePosixPath("/.decamp-info")

NODE_LABELS = (
    "kubernetes.io/arch",
    "node.kubernetes.io/instance-type",
    "nvidia.com/gpu.product",
    "cloud.google.com/gke-accelerator",
    "karpenter.sh/capacity-type",
    "eks.amazonaws.com/capacityType",
    "cloud.google.com/gke-provisioning",
    "kubernetes.azure.com/scalesetpriority",
)
"""Labels that autoscalers know before a node exists. A pod is steered by these where it can be."""
