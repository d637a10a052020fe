"""The soak must object to every break in a job's log that a power loss does not explain."""

import hashlib
from types import SimpleNamespace

import pytest

from soak.promises import Loss, check_log
from support.chain import Chain

BEFORE = list(range(6))
LOSS = Loss("chain", line=6, saved_at=2.5)


@pytest.fixture
def chain_of(tmp_path):
    def write(steps):
        """One line is written each second."""
        links, chain = ["seed"], Chain(SimpleNamespace(folder=tmp_path))
        for _ in range(max(steps)):
            links.append(hashlib.sha256(links[-1].encode()).hexdigest()[:16])
        chain.log.write_text("".join(f"{it} {links[it]} {at}\n" for at, it in enumerate(steps)))
        return chain

    return write


@pytest.mark.parametrize("after", [[], [6, 7], [3, 4]])
def test_a_job_may_go_back_to_its_newest_checkpoint_after_a_power_loss(chain_of, after):
    check_log(chain_of(BEFORE + after), [LOSS])


@pytest.mark.parametrize(
    ("after", "losses", "complaint"),
    [
        ([3, 4], [], "had not lost power"),
        ([3, 4], [Loss("another", 6, 2.5)], "had not lost power"),
        ([6, 3, 4], [LOSS], "had not lost power"),
        ([3, 6, 4, 7], [LOSS], "had not lost power"),
        ([1, 2], [LOSS], "it had a checkpoint of step 2"),
        ([3, 6], [LOSS, Loss("chain", 7, 2.5)], "an abandoned copy"),
    ],
)
def test_any_other_break_is_a_broken_promise(chain_of, after, losses, complaint):
    with pytest.raises(AssertionError, match=complaint):
        check_log(chain_of(BEFORE + after), losses)


def test_a_power_loss_does_not_excuse_a_start_from_nothing(chain_of):
    chain = chain_of(BEFORE)
    chain.log.write_text(chain.log.read_text() + "0 another-seed 6\n")
    with pytest.raises(AssertionError, match="does not follow"):
        check_log(chain, [Loss("chain", 6, 0.0)])
