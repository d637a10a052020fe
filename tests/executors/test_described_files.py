"""Images of version 2. Each description here is what the release that wrote them computed."""

import os
import random

import pytest

from decamp.events.manifest import MappedFile, escape
from decamp.executors.methods.criu import described_files
from decamp.executors.protocol.failures import Failed
from support.bench import ME
from support.images import manifest_of

SMALL, LARGE, WRITTEN_AT = 1000, 5 * 2**20, 10**18
HASH = {SMALL: "60f1a14cf62129d5e78be4598406e7f7", LARGE: "026fad61984a632626877ebe660b140d"}


def write(path, size, seed=0):
    path.write_bytes(random.Random(seed).randbytes(size))
    os.utime(path, ns=(0, WRITTEN_AT))


def holding(path, flags, fingerprint):
    held = {"path": escape(bytes(path)), "flags": flags, "fingerprint": fingerprint}
    return manifest_of([], layout={"open_files": [held]})


@pytest.mark.parametrize("size", HASH)
@pytest.mark.parametrize("use", ["mapped", "read", "written"])
def test_a_file_must_be_as_the_image_describes_it(use, size, tmp_path):
    write(path := tmp_path / "a file", size)
    described = f"{size} {HASH[size]} "
    manifest = {
        "mapped": manifest_of(
            [], files=[MappedFile(path=str(path), size=size, fingerprint=HASH[size])]
        ),
        "read": holding(path, os.O_RDONLY, described),
        "written": holding(path, os.O_RDWR, f"{described}{WRITTEN_AT * (size == LARGE) or ''}"),
    }[use]
    assert described_files.check(manifest, ME) == ""
    for change in (lambda: write(path, size, seed=1), path.unlink):
        change()
        with pytest.raises(Failed, match=r"have changed: .*a file"):
            described_files.check(manifest, ME)


def test_a_file_that_is_only_appended_to_may_have_grown(tmp_path):
    write(path := tmp_path / "log", SMALL)
    manifest = holding(path, os.O_APPEND, str(SMALL))
    assert described_files.check(manifest, ME) == ""
    write(path, SMALL + 1)
    assert described_files.check(manifest, ME).endswith(f"have changed: {path}")
