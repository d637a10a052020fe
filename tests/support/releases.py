"""What earlier releases left behind, from `tests/upgrades/fixtures`."""

import json
import lzma
import zlib

from support.manual import ROOT

FIXTURES = ROOT / "tests/upgrades/fixtures"

with lzma.open(FIXTURES / "phases-3.json.xz") as _file:
    JOURNALS = json.load(_file)
    """Of format 3, each with what the release itself made of it."""


def batch(number, rows=()):
    """A batch of the journal in the format of this number."""
    head = json.dumps({"format": number, "snapshot": False, "story": []})[:-1]
    lines = ",".join(f"\n{json.dumps(row)}" for row in rows)
    return zlib.compress(f'{head},"records":[{lines}\n]}}'.encode())
