"""Jobs that save themselves: with the helper, and with the documented handshake alone."""

import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from decamp.handshake import Handshake
from support.fleet import Fleet, wait_for
from support.programs import need_criu

MANUAL = Path(__file__).parents[2] / "docs/application.md"

# Three ranks in step, under a launcher that does not handle the signal. One is slow to look.
RANKS = """
import multiprocessing, os, time
from decamp.handshake import Handshake

votes, together = multiprocessing.Array("b", 3), multiprocessing.Barrier(3)

def train(rank):
    def everyone(mine):
        votes[rank] = mine
        together.wait()
        agreed = all(votes)
        together.wait()
        return agreed

    handshake = Handshake(everyone)
    step = int((handshake.restored / str(rank)).read_text()) if handshake.restored else 0
    os.write(1, f"{rank} starts\\n".encode())
    while True:
        together.wait()
        step += 1
        os.write(1, f"{rank} {step}\\n".encode())
        time.sleep(0.03 * (rank == 2))
        handshake.offer(lambda folder: (folder / str(rank)).write_text(str(step)))

for rank in range(3):
    multiprocessing.get_context("fork").Process(target=train, args=(rank,)).start()
"""


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("handshake")) as fleet:
        yield fleet.start("a", "b")


def progress(log):
    before = log.read_text().count("\n")
    wait_for(lambda: log.read_text().count("\n") > before + 9, log.read_text)


def methods(fleet, job):
    listed = fleet.decamp("checkpoints", "list", job, "--json").json()["checkpoints"]
    return [each["method"] for each in sorted(listed, key=lambda each: each["number"])]


def test_ranks_save_at_one_step_and_carry_on_from_it(fleet):
    log = fleet.folder / "ranks.log"
    job = ("--name=ranks", "--method=application", f"--log={log}")
    fleet.decamp("run", *job, "--", sys.executable, "-c", RANKS)
    for verb in ("checkpoint", "move", "move"):
        progress(log)
        fleet.decamp(verb, "ranks")
    progress(log)
    fleet.decamp("cancel", "ranks")
    for rank in range(3):
        said = re.findall(rf"^{rank} (.*)", log.read_text(), re.MULTILINE)
        steps = [int(each) for each in said if each != "starts"]
        assert (said.count("starts"), steps) == (3, list(range(1, len(steps) + 1)))


def test_a_job_is_moved_transparently_but_saves_itself_for_a_driver_upgrade(fleet):
    need_criu()
    log = fleet.folder / "both.log"
    script = "echo starts\n" + re.search(r"```sh\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1]
    script = script.replace("1000", "1000000").replace("sleep 0.1;", "sleep 0.01;")
    job = ("--name=both", "--node=a", "--signal=USR1", f"--log={log}")
    fleet.decamp("run", *job, "--", "sh", "-c", script)
    progress(log)
    fleet.decamp("move", "both", "--to=b")
    progress(log)
    fleet.decamp("notify", "driver.upgrade", "--node=b", "--wait")
    progress(log)
    assert (fleet.job("both")["node"], methods(fleet, "both")) == (
        "a",
        ["criu", "criu", "application"],
    )
    fleet.decamp("cancel", "both")
    lines = log.read_text().split()
    steps = [int(each) for each in lines if each != "starts"]
    assert (lines.count("starts"), steps) == (2, list(range(1, len(steps) + 1)))


@pytest.fixture
def asked(tmp_path, monkeypatch):
    """This process as a job that has been asked to save."""
    (tmp_path / "state").mkdir()
    (tmp_path / "asked").touch()
    for name, value in {"SAVE_DIR": "state", "ASKED": "asked", "SAVED": "saved"}.items():
        monkeypatch.setenv(f"DECAMP_{name}", str(tmp_path / value))
    monkeypatch.setenv("DECAMP_SIGNAL", "URG")
    yield tmp_path
    signal.signal(signal.SIGURG, signal.SIG_DFL)


def answer(folder, handshake, save):
    """Offer, and let the job go on once it has created its marker."""
    with ThreadPoolExecutor() as threads:
        offered = threads.submit(handshake.offer, save)
        try:
            wait_for((folder / "saved").exists, "the marker")
            assert not offered.done()
        finally:
            for name in ("asked", "saved"):
                (folder / name).unlink(missing_ok=True)
    return offered.result()


def test_a_rank_that_died_in_mid_save_does_not_hold_up_those_that_replace_it(asked):
    dying = "import os, decamp.handshake as h; h.Handshake().offer(lambda _: os._exit(7))"
    assert subprocess.run([sys.executable, "-Pc", dying]).returncode == 7
    assert answer(asked, Handshake(lambda _: True), lambda _: None)


def test_no_collective_call_follows_the_save_since_a_peer_may_be_frozen(asked):
    calls = []
    handshake = Handshake(lambda _: not calls.append("vote"))
    assert answer(asked, handshake, lambda _: calls.append("save"))
    assert calls == ["vote", "vote", "save"]


def test_a_save_that_raises_can_be_tried_again(asked):
    handshake = Handshake(lambda _: True)
    with pytest.raises(ZeroDivisionError):
        handshake.offer(lambda _: 1 / 0)
    assert not (asked / "saved").exists()
    assert answer(asked, handshake, lambda _: None)


def test_a_save_that_was_called_off_does_not_answer_the_next_request(asked):
    def ask_anew(_):
        (asked / "next").touch()
        (asked / "next").replace(asked / "asked")

    assert Handshake(lambda _: True).offer(ask_anew)
    assert not (asked / "saved").exists()


@pytest.mark.parametrize("size", ["WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"])
def test_ranks_with_no_way_to_agree_are_refused(asked, monkeypatch, size):
    monkeypatch.setenv(size, "2")
    with pytest.raises(RuntimeError, match="several ranks"):
        Handshake().offer(lambda _: pytest.fail("it saved alone"))


def test_outside_decamp_the_helper_does_nothing():
    handshake = Handshake()
    assert (handshake.restored, handshake.offer(pytest.fail)) == (None, False)
