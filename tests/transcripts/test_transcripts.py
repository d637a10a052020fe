"""The core behaves as recorded. After a change that is meant, `make transcripts` records it."""

from pathlib import Path

import pytest

from support import transcripts

HERE = Path(__file__).parent


@pytest.mark.parametrize("file", sorted(HERE.glob("scenarios/*.txt")), ids=lambda file: file.stem)
def test_a_scenario_plays_as_recorded(file):
    transcripts.compare(file, transcripts.replay(file.read_text()))


def test_a_hundred_seeds_play_as_recorded():
    transcripts.compare(HERE / "seeds.txt", "".join(map(transcripts.digest_of_seed, range(100))))
