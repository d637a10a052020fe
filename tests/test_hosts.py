"""The tests' nodes must differ, or they would hide what a real move loses."""

import subprocess

import pytest

from support.hosts import Hosts, can_differ
from support.programs import missing

_TRAITS = """
hostname; cat /proc/sys/kernel/random/boot_id; echo $(( $(cut -d. -f1 /proc/uptime) / 3600 ))
readlink /proc/self/ns/ipc; stat -c %d /tmp /var/tmp /dev/shm /dev/pts ~/.cache ~/.triton
"""


@pytest.fixture
def hosts(tmp_path):
    if not can_differ():
        missing("hosts that differ need root")
    yield (hosts := Hosts(tmp_path))
    hosts.close()


def test_hosts_share_only_the_folder_of_the_test(hosts, tmp_path):
    a, b = hosts["a"], hosts["b"]
    traits = [host.run("sh", "-ec", _TRAITS).split() for host in (a, b)]
    assert all(ours != theirs for ours, theirs in zip(*traits, strict=True))
    a.run("sh", "-c", "echo own > /tmp/file; echo shared > file")
    assert a.path("/tmp/file").read_text() == "own\n"
    assert not b.path("/tmp/file").exists()
    assert b.run("cat", "file") == (tmp_path / "file").read_text() == "shared\n"
    assert a.run("getent", "hosts", b.name).split() == [b.address, b.name]


def test_a_crash_kills_every_process_of_one_host(hosts):
    apart = ("unshare", "--uts", "--ipc", "sh", "-c", "echo; exec sleep 600")
    script = ("sh", "-c", '"$@" & wait; touch /tmp/tidied', "sh", *apart)
    with hosts["a"].spawn(*script, stdout=subprocess.PIPE) as lost:
        spared = hosts["b"].spawn("sleep", 600)
        lost.stdout.readline()
        hosts["a"].crash()
        assert lost.stdout.read() == b""
    assert not hosts["a"].path("/tmp/tidied").exists()
    assert spared.poll() is None
    spared.kill()
    spared.wait()


def test_a_reboot_keeps_a_hosts_name_and_nothing_that_it_had_in_memory(hosts):
    before = hosts["a"].run("sh", "-ec", f"touch /tmp/file; {_TRAITS}").split()
    hosts.reboot("a")
    name, boot_id, hours_up, *_ = hosts["a"].run("sh", "-ec", _TRAITS).split()
    assert name == before[0] and boot_id != before[1]
    assert hours_up == "0" or not hosts["a"].extra_uptime
    assert not hosts["a"].path("/tmp/file").exists()
