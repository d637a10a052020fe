"""A damaged image is never started: the job falls back on the checkpoint before, and says so."""

import os

import pytest

from decamp.client import stamp
from decamp.events.api import JobRequest
from decamp.events.manifest import Manifest
from decamp.executors.images import layout
from support.chain import Chain
from support.console import open_console
from support.fleet import Fleet
from support.images import flip_a_bit
from support.programs import need_criu


def flipped_bit(manifest, pack, chunk):
    flip_a_bit(pack, chunk.offset + chunk.stored // 2)


def cut_off_chunk(manifest, pack, chunk):
    os.truncate(pack, chunk.offset + chunk.stored - 1)


def missing_chunk(manifest, pack, chunk):
    pack.unlink()


def altered_manifest(manifest, pack, chunk):
    """Sealed anew, so that only the digest in the journal can tell."""
    read = Manifest.decode(manifest.read_bytes())
    manifest.write_bytes(read.model_copy(update={"created": read.created + 1}).encode())


class Scene:
    def __init__(self, fleet, console):
        self.fleet, self.console = fleet, console
        self.chain = Chain(fleet).run()
        self.uid = console.job("chain").uid

    def save(self, verb):
        """Return the checkpoint's serial, and a step that the job had yet to reach in it."""
        self.chain.progresses()
        request = JobRequest(**stamp(60), verb=verb, job="chain")
        self.console.call(self.console.client.send, request)
        assert self.console.outcome(request.ticket).ok
        if verb == "checkpoint":
            self.chain.progresses()
        manifests = self.fleet.store.glob(layout.manifest(self.uid, "*", 0))
        return max(int(path.parent.name) for path in manifests), self.chain.lines()[-1][0]

    def spoil(self, damage, serial, sparing):
        """Damage a checkpoint in a part that an earlier one does not share."""
        paths = [
            self.fleet.store / layout.manifest(self.uid, each, 0) for each in (serial, sparing)
        ]
        chunks, spared = (list(Manifest.decode(path.read_bytes()).chunks) for path in paths)
        shared = {None, *(chunk.key for chunk in spared)}
        own = max((each for each in chunks if each.key not in shared), key=lambda each: each.size)
        damage(paths[0], self.fleet.store / own.key, own)


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    need_criu()
    with Fleet(tmp_path_factory.mktemp("damage")) as fleet, open_console(fleet.nats.url) as console:
        yield Scene(fleet.start("a", "b"), console)


@pytest.mark.parametrize("way_back", ["resume", "recovery"])
@pytest.mark.parametrize("damage", [flipped_bit, cut_off_chunk, missing_chunk, altered_manifest])
def test_a_job_falls_back_on_the_checkpoint_before_a_damaged_one(scene, damage, way_back):
    console, chain = scene.console, scene.chain
    good, between = scene.save("checkpoint")
    bad, _ = scene.save("suspend" if way_back == "resume" else "checkpoint")
    scene.spoil(damage, bad, sparing=good)
    listed = scene.fleet.decamp("checkpoints", "list", "--json").json()["checkpoints"]
    numbers = {each["serial"]: each["number"] for each in listed}
    good, bad = numbers[good], numbers[bad]
    assert bad == good + 1
    told, rewinds, written = len(console.story("chain")), chain.rewinds(), len(chain.lines())

    if way_back == "resume":
        said = scene.fleet.decamp("resume", "chain", code=1).text
    else:
        node = console.job("chain").node
        fault = ("gpu.fault", "--node", node, "--xid", 79)
        said = scene.fleet.decamp("notify", *fault, "--wait", code=1).text
        assert console.outcome(console.notify("node.ready", node=node)).ok

    chain.progresses()
    assert chain.rewinds() == rewinds + 1 and len(chain.copies()) == 1
    assert min(step for step, _ in chain.lines()[written:]) < between
    assert f"from checkpoint {good}" in said and f"checkpoint {bad} is damaged" in said
    story = console.story("chain")[told:]
    (fallback,) = (each for each in story if f"falling back on checkpoint {good}" in each.message)
    assert (fallback.reasons[0].about, fallback.reasons[0].code) == (f"checkpoint {bad}", "damaged")
    assert [each.event for each in story].count("running") == 1
