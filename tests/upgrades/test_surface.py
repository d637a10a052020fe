"""The names that other programs, and other releases of decamp, rely on."""

from pathlib import Path

import pytest

from support import surface
from support.manual import ROOT
from support.transcripts import compare

HERE = Path(__file__).parent
TODAY = surface.lines(ROOT / "docs")


@pytest.mark.parametrize(
    "file", sorted(HERE.glob("fixtures/releases/*.txt")), ids=lambda file: file.stem
)
def test_no_name_of_a_release_is_gone(file):
    assert set(file.read_text().splitlines()) - set(TODAY) == set()


def test_the_names_are_as_recorded():
    compare(HERE / "surface.txt", "".join(f"{line}\n" for line in TODAY))
