"""A job's files through the engine, as its owner meets them."""

import subprocess
import sys

from support.fleet import wait_for
from support.jobs import python
from support.programs import need_criu

TRAIN = """
import itertools, os, time
metrics = open("metrics.csv", "w", buffering=1)
for step in itertools.count():
    print(step, file=metrics)
    print(step, flush=True)
    with open("/tmp/results.jsonl", "a") as results:
        print(step, file=results)
    if os.path.exists("finish"):
        break
    time.sleep(0.01)
"""


def steps(path):
    return [int(line) for line in path.read_text().split()] if path.exists() else []


def test_output_is_whole_after_a_lost_node_and_a_drain_and_its_record_is_encrypted(fleet):
    need_criu()
    (key := fleet.folder / "key").touch(0o600)
    key.write_text("a" * 64)
    fleet.start_engine(wait=False)
    for node in "abc":
        fleet.start_executor(node, "--key-file", key)
    (fleet.folder / "train.py").write_text(TRAIN)
    command = ("sh", "-c", '"$0" -S train.py > train.log', sys.executable)
    fleet.decamp("run", "--name=train", "--node=a", "--", *command)
    metrics = fleet.folder / "metrics.csv"

    def trains():
        goal = len(steps(metrics)) + 20
        wait_for(lambda: len(steps(metrics)) > goal)

    trains()
    fleet.decamp("checkpoint", "train")
    trains()
    segment, *_ = wait_for(lambda: list(fleet.store.glob("jobs/*/changes/*[0-9]")))
    assert segment.read_bytes().partition(b"\n")[0], "it names no key"
    fleet.crash("a")
    fleet.decamp("notify", "node.lost", "--node=a", "--wait")
    trains()
    assert "metrics.csv" in fleet.decamp("explain", "train", "--all").out
    fleet.decamp("node", "drain", fleet.job("train")["node"], "--wait")
    last_node = fleet.job("train")["node"]
    (fleet.folder / "finish").touch()
    fleet.wait_for_job("train", state="succeeded", epoch=3)
    results = fleet.hosts[last_node].path("/tmp/results.jsonl")
    assert steps(metrics) == list(range(len(steps(metrics))))
    assert steps(fleet.folder / "train.log") == steps(results) == steps(metrics)


def test_a_job_waits_for_a_file_that_cannot_be_put_right_until_its_owner_accepts_it(fleet):
    need_criu()
    fleet.start("a", "b")
    (data := fleet.folder / "data").write_bytes(bytes(17 * 2**20))
    script = "exec 3<data; : >opened; until [ -e finish ]; do sleep 0.01; done; head -c 3 <&3"
    fleet.decamp("run", "--name=reader", "--", "sh", "-c", script)
    wait_for((fleet.folder / "opened").exists, "it to open the file")
    fleet.decamp("suspend", "reader")
    data.write_text("new")

    refusal = " ".join(fleet.decamp("resume", "reader", code=1).text.split())
    assert "/data is not as the job had it open" in refusal and "--accept-files" in refusal
    assert fleet.job("reader")["state"] in ("waiting", "restoring")
    fleet.decamp("resume", "reader", "--accept-files")
    (fleet.folder / "finish").touch()
    fleet.wait_for_job("reader", state="succeeded")
    assert fleet.decamp("logs", "reader").out.strip() == "new"
    assert "cold_start" not in [each["event"] for each in fleet.story("reader")]


def test_a_job_whose_library_has_changed_waits_until_a_person_chooses(fleet):
    need_criu()
    fleet.start("a", rules="proof: false")
    library = fleet.folder / "libbig.so"

    def build(number):
        source = f"const char table[20 << 20] = {{{number}}};"
        command = ("gcc", "-shared", "-fPIC", "-xc", "-o", f"{library}~", "-")
        subprocess.run(command, input=source.encode(), check=True)
        library.with_name("libbig.so~").replace(library)

    build(1)
    script = f"import ctypes, time; ctypes.CDLL({str(library)!r}); print('began'); time.sleep(1e6)"
    fleet.decamp("run", "--name=train", "--", *python(script))
    wait_for(lambda: "began\n" in fleet.decamp("logs", "train").out, "its start")
    fleet.decamp("suspend", "train")
    (kept,) = fleet.decamp("checkpoints", "list", "--json").json()["checkpoints"]
    build(2)

    assert "libbig.so" in fleet.decamp("resume", "train", code=1).text
    chosen = ("resume", "train", "--checkpoint", kept["number"])
    assert "libbig.so" in fleet.decamp(*chosen, code=1).text
    assert fleet.decamp("logs", "train").out.split() == ["began"]
    fleet.decamp("resume", "train", "--cold")
    wait_for(lambda: fleet.decamp("logs", "train").out.split() == ["began"] * 2, "a new start")
    fleet.decamp("checkpoints", "verify", "train")
