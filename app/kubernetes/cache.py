"""The pods that have opted in, by group, as one watch has shown them.

One watch keeps the API server's order, so an old pod is seen to end before its replacement appears.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from decamp.events.api import Decision
from decamp.events.kubernetes import names
from decamp.events.kubernetes.disruption import KubernetesObject
from decamp.events.pods import PodGroup, PodStatus
from decamp.kubernetes import groups, owners, pods


@dataclass
class Group:
    """What is known of a group. All of it can be learnt again."""

    identity: PodGroup | None
    """None for one pod that has no suitable owner."""
    pods: dict[str, KubernetesObject] = field(default_factory=dict)
    departed: dict[str, KubernetesObject] = field(default_factory=dict)
    """Pods that are gone, or have left the group, and that the engine has yet to be told of."""
    statuses: tuple[PodStatus, ...] = ()
    """The engine's last answer."""
    synced: object = None
    """What the engine was last told."""
    listed: set[str] = field(default_factory=set)
    """The pods that the engine may take to be running."""
    decisions: list[Decision] = field(default_factory=list)
    """Those that are not yet Events."""
    told: set[tuple[str, str]] = field(default_factory=set)
    """The pods and the reasons for which there is an Event."""
    unanswered_since: float | None = None
    idle_pause: float = 0.0
    """How long the owner was last left unasked while a job had no pod."""


class PodCache:
    def __init__(self, on_change: Callable[[str], None]) -> None:
        self.groups: dict[str, Group] = {}
        self.namespaces: set[str] = set()
        """Those that have opted in."""
        self._on_change = on_change
        self._keys: dict[str, str] = {}
        self._by_index: dict[tuple[str, str], set[str]] = {}

    def wants(self, pod: KubernetesObject) -> bool:
        if pods.has_launcher(pod) or pods.is_gated(pod):
            return True
        choice = pods.label(pod, names.RESCUE)
        inherited = pod["metadata"]["namespace"] in self.namespaces and choice != "false"
        return choice == "true" or inherited

    def replace(self, listed: list[KubernetesObject]) -> None:
        for uid in self._keys.keys() - set(map(pods.uid, listed)):
            # Nothing says how it ended, so the engine is left to judge from its absence.
            key = self._keys.pop(uid)
            del self.groups[key].pods[uid]
            self._on_change(key)
        for pod in listed:
            self.update(pod, True)

    def update(self, pod: KubernetesObject, exists: bool) -> None:
        uid = pods.uid(pod)
        old, key, identity = self._keys.pop(uid, None), None, None
        if exists and self.wants(pod):
            identity = groups.group_of(pod)
            key = identity.id if identity else uid
        if old and old != key:
            del self.groups[old].pods[uid]
            self.groups[old].departed[uid] = pod
            self._on_change(old)
        if key:
            self._keys[uid] = key
            group = self.add(key, identity)
            group.departed.pop(uid, None)
            known, group.pods[uid] = group.pods.get(uid), pod
            if known != pod:
                group.idle_pause = 0.0
                self._on_change(key)

    def add(self, key: str, identity: PodGroup | None) -> Group:
        if key not in self.groups:
            self.groups[key] = Group(identity)
            if identity and identity.index:
                self._by_index.setdefault((identity.owner_uid, identity.index), set()).add(key)
        return self.groups[key]

    def forget(self, key: str) -> None:
        if (identity := self.groups.pop(key).identity) and identity.index:
            self._by_index[identity.owner_uid, identity.index].discard(key)
            if not self._by_index[identity.owner_uid, identity.index]:
                del self._by_index[identity.owner_uid, identity.index]

    def is_superseded(self, identity: PodGroup, owner: KubernetesObject | None) -> bool:
        """Whether the owner has a pod of another revision with this group's index."""
        others = self._by_index.get((identity.owner_uid, identity.index), set()) - {identity.id}
        theirs = (pod for key in others for pod in self.groups[key].pods.values())
        return any(pods.is_active(pod) and owners.owns(owner, pod) for pod in theirs)
