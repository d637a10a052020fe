"""The real NVML, where there is a GPU. No fault is provoked."""

import anyio
import pytest

from decamp.events.sources.nvml import NvmlWatcher, Registration
from decamp.executors.linux import inventory


def test_every_gpu_is_registered_for_xid_events_and_nvml_works_afterwards():
    cards = [gpu.uuid for gpu in inventory.read_gpus()[1]]
    if not cards:
        pytest.skip("this needs an NVIDIA GPU")
    registration = Registration()
    try:
        assert list(registration.handles) == cards
        assert registration.wait() == []
        # The executor opens and shuts NVML for itself while the watcher is registered.
        assert [gpu.uuid for gpu in inventory.read_gpus()[1]] == cards
        assert registration.wait() == []
    finally:
        registration.close()
    assert f"of {len(cards)} GPU" in anyio.run(NvmlWatcher("here").check)
