"""Makes a privileged pod fit to be its node's executor, and keeps it so."""

import logging
import os
import sys
from pathlib import Path
from typing import Any

import anyio
from anyio import to_thread

from decamp.events.bus import Bus
from decamp.executors.agent.pods import gpu_driver, image_copy, node_object
from decamp.executors.agent.pods.api import Api
from decamp.executors.agent.pods.cri import Runtime
from decamp.executors.agent.pods.discovery import Discovery
from decamp.executors.agent.pods.kubernetes import Kubernetes
from decamp.executors.agent.pods.node_files import NODE_ROOT
from decamp.executors.agent.pods.store_tokens import StoreTokens
from decamp.executors.protocol.failures import ExecutorError

log = logging.getLogger(__name__)

_LOOK_EVERY = 15.0
_LOOKS_BETWEEN_SWEEPS = 40


def move_into_copy(state: Path) -> None:
    """Unless this process runs from the copy of its image, start it again there."""
    if image_copy.is_entered(state):
        return
    image_copy.enter(state)
    gpu_driver.LIBRARIES.mkdir(parents=True, exist_ok=True)  # The loader looks for it only once.
    libraries = filter(None, (os.environ.get("LD_LIBRARY_PATH"), str(gpu_driver.LIBRARIES)))
    os.execve(sys.executable, sys.orig_argv, os.environ | {"LD_LIBRARY_PATH": ":".join(libraries)})


class NodeSetup:
    def __init__(
        self, node: str, store: str, state: Path, runtime_socket: Path | None, kubelet_dir: Path
    ) -> None:
        self._state = state
        self._api = Api(node)
        self._discovery = Discovery(
            self._api, Runtime(NODE_ROOT, runtime_socket), NODE_ROOT, kubelet_dir
        )
        self._tokens = StoreTokens(store, state)

    async def settings(self) -> dict[str, Any]:
        """Set the node up, and return the executor's settings that follow from it."""
        try:
            await to_thread.run_sync(gpu_driver.copy, NODE_ROOT)
            await to_thread.run_sync(self._tokens.redirect)
        except OSError as error:
            raise ExecutorError(f"cannot copy into {self._state}: {error}") from None
        return await node_object.read_settings(self._api, self._state)

    def scheduler(self, bus: Bus) -> Kubernetes:
        return Kubernetes(bus, self._api, self._discovery, self._housekeep)

    async def _housekeep(self) -> None:
        while True:
            for look in range(_LOOKS_BETWEEN_SWEEPS):
                await anyio.sleep(_LOOK_EVERY)
                try:
                    await to_thread.run_sync(self._tokens.refresh)
                    if await to_thread.run_sync(gpu_driver.copy, NODE_ROOT):
                        raise ExecutorError(
                            "the node's NVIDIA driver has changed, so the agent starts again "
                            "to load it; its pods go on running"
                        )
                    if not look:
                        await to_thread.run_sync(image_copy.remove_unused, self._state)
                except OSError as error:
                    log.error("cannot keep the state folder in order: %s", error)
