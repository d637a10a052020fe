"""Labels the nodes that pods are steered away from."""

import logging
import math
import time
from collections.abc import Iterable

from decamp.events.kubernetes import names
from decamp.kubernetes.api import Cluster, ClusterError, Missing
from decamp.kubernetes.steering import node_label

log = logging.getLogger(__name__)

_AGAIN_AFTER = 60.0
"""A new node may take an old one's name."""


class NodeLabels:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._labelled: dict[str, float] = {}

    async def ensure(self, nodes: Iterable[str]) -> None:
        """A failure holds up no pod, since the engine replaces one that lands on the wrong node."""
        stale = time.monotonic() - _AGAIN_AFTER
        for node in nodes:
            if self._labelled.get(node, -math.inf) > stale:
                continue
            body = {"metadata": {"labels": {names.NODE: node_label(node)}}}
            try:
                await self._cluster.merge("Node", node, None, body)
            except Missing:
                pass
            except ClusterError as error:
                log.warning("cannot keep pods off node %s: %s", node, error)
            self._labelled = {name: at for name, at in self._labelled.items() if at > stale}
            self._labelled[node] = time.monotonic()
