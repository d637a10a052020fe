"""Fleets as earlier releases left them. Fixtures are added with record.py, and never made again."""

import base64
import contextlib
import json
import os
import re
import subprocess
import tarfile
import zlib
from pathlib import Path

import anyio
import pytest

from decamp.events import manifest
from decamp.events.bus import Address
from decamp.events.connection import connect
from decamp.executors.images import store_id
from decamp.executors.protocol import command_log
from decamp.executors.state import member_dir
from decamp.policy.core.state import records
from decamp.policy.engine import streams
from support import releases
from support.fleet import Fleet, wait_for
from support.programs import missing

FIXTURES = sorted(Path(__file__).parent.glob("fixtures/*.tar.gz"))
VERSIONS = {
    "journal.json": records.FORMAT,
    "identity.json": member_dir.VERSION,
    "site.json": member_dir.VERSION,
    "record.json": member_dir.VERSION,
    "ledger.json": command_log.VERSION,
    "manifest-0.json": manifest.VERSION,
    store_id.NAME: store_id.VERSION,
}
OLDEST = {"journal.json": records.OLDEST_FORMAT, "manifest-0.json": manifest.OLDEST_VERSION}


def documents(fixture):
    """The name and text of each JSON file in it, with the journal as its batches."""
    with tarfile.open(fixture) as archive:
        for member in archive:
            name = Path(member.name).name
            if name == "journal.json":
                for message in json.load(archive.extractfile(member)):
                    yield name, zlib.decompress(base64.b64decode(message["data"])).decode()
            elif name.endswith(".json"):
                yield name, archive.extractfile(member).read().decode()


@contextlib.contextmanager
def unpacked(fixture, place, *more_batches):
    if os.geteuid() != 0:
        missing("the fixtures' jobs are root's")
    with Fleet(place) as fleet:
        subprocess.run(["tar", "-C", place, "-xf", fixture], check=True)
        journal = json.loads((place / "journal.json").read_text())
        messages = [(it["headers"], base64.b64decode(it["data"])) for it in journal]
        messages += [({"Decamp-Part": "new.1 1/1"}, it) for it in more_batches]
        anyio.run(publish, fleet.nats.url, messages)
        yield fleet


async def publish(url, messages):
    async with connect(Address(url), "test") as bus:
        await streams.create(bus)
        for headers, data in messages:
            await bus.jetstream.publish(bus.subjects.of("journal"), data, headers=headers)


async def journal_length(url):
    async with connect(Address(url), "test") as bus:
        state = (await bus.jetstream.stream_info(bus.subjects.stream("journal"))).state
        return state.first_seq, state.last_seq


def test_every_version_of_every_format_has_a_fixture():
    found = [document for fixture in FIXTURES for document in documents(fixture)]
    kept = {
        (name, it.get("v") or it.get("format")) for name, text in found if (it := json.loads(text))
    }
    wanted = {
        (name, version)
        for name, newest in VERSIONS.items()
        for version in range(OLDEST.get(name, 1), newest + 1)
    }
    assert wanted - kept == set(), "add one with tests/upgrades/record.py"


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.name)
def test_a_fixture_names_no_folder_of_the_machine_that_made_it(fixture):
    paths = {
        path for _, text in documents(fixture) for path in re.findall(r'["=:](/\w[^":]*)', text)
    }
    assert [path for path in paths if not re.match("/(srv/fleet|dev/null|(usr/)?bin)", path)] == []


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.name)
def test_todays_engine_and_executor_bring_its_jobs_back_with_what_they_saved(fixture, tmp_path):
    with unpacked(fixture, tmp_path) as fleet:
        # By default a cancelled job is forgotten after a week, and the fixtures only get older.
        (tmp_path / "rules.yaml").write_text("version: 1\nretention: {max_age: 3650d}\n")
        fleet.start_engine("--rules", "rules.yaml", wait=False)
        fleet.start_executor("a", "--key-file", "keys", wait=False)
        fleet.wait_for_output("engine", "encrypted: ")  # Cheaper than asking until then.
        fleet.wait_for_job("encrypted", state="waiting")  # Its node has rebooted, and is cordoned.
        fleet.decamp("node", "uncordon", "a")
        fleet.decamp("resume", "suspended")
        ends = {"suspended": "succeeded", "encrypted": "succeeded", "cancelled": "cancelled"}
        wait_for(lambda: {it["name"]: it["state"] for it in fleet.status()["jobs"]} == ends, ends)


def test_a_newer_journal_is_refused_by_name_and_left_as_it_is(tmp_path):
    newer = records.FORMAT + 1
    with unpacked(FIXTURES[0], tmp_path, releases.batch(newer)) as fleet:
        before = anyio.run(journal_length, fleet.nats.url)
        assert f"the journal is in format {newer}" in fleet.decamp("engine", code=1).err
        assert anyio.run(journal_length, fleet.nats.url) == before


@pytest.mark.parametrize("name", ["record.json", store_id.NAME])
def test_an_executor_refuses_a_newer_file_by_name_and_harms_none(name, tmp_path):
    with unpacked(FIXTURES[0], tmp_path) as fleet:
        path, newer = next(tmp_path.rglob(name)), VERSIONS[name] + 1
        written = path.read_text()
        path.write_text(json.dumps(json.loads(written) | {"v": newer}))
        files = [*tmp_path.glob("nodes/**/*.json"), *tmp_path.glob("store/**/*.json")]
        files.remove(fleet.state_dir("a") / "site.json")  # Each start writes its own.
        before = [file.read_text() for file in files]
        place = ("--node", "a", "--store", "store", "--state-dir", fleet.state_dir("a"))
        try:
            refusal = fleet.decamp("executor", *place, code=1, timeout=60).err
            after = [file.read_text() for file in files]
        finally:
            path.write_text(written)
        assert f"has version {newer}" in refusal and "upgrade decamp" in refusal
        assert after == before
