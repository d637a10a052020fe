import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from decamp.events.manifest import (
    Chunk,
    DamagedManifest,
    Manifest,
    MappedFile,
    Stream,
    UnknownVersion,
    escape,
    hash_of,
)
from support.images import manifest_of

CHUNK = Chunk(key="jobs/j1/1/chunk", hash=hash_of(b"abc"), size=3, codec="raw")


def test_a_manifest_reads_back_the_same_even_with_host_paths_that_are_not_utf8():
    manifest = manifest_of(
        [Stream(name="a", kind="folder"), Stream(name="a/b", chunks=[CHUNK, CHUNK])],
        files=[MappedFile(path="/lib/\udcff.so", size=1, fingerprint="f")],
        layout={"mounts": ["/mnt/\udcfe", "/é"], "pid": 7},
    )
    assert Manifest.decode(manifest.encode()) == manifest
    assert manifest.image("digest").size == 6


def test_a_version_that_was_never_released_is_refused_by_name():
    with pytest.raises(UnknownVersion, match="version 1 manifest"):
        Manifest.decode(b'{"v":1}')


def test_a_newer_version_is_refused_by_name_and_not_called_damaged():
    with pytest.raises(UnknownVersion, match=r"version 4 manifest.*versions 2 to 3"):
        Manifest.decode(b'{"v": 4, "anything": "else"}')


def test_every_flipped_bit_and_every_cut_is_noticed():
    data = manifest_of([Stream(name="a", chunks=[CHUNK])]).encode()
    for at in range(len(data)):
        with pytest.raises(DamagedManifest):
            Manifest.decode(data[:at])
        for bit in range(8):
            with pytest.raises((DamagedManifest, UnknownVersion)):
                Manifest.decode(data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :])


@pytest.mark.parametrize(
    "name", ["", ".", "..", "/etc", "a/../..", "a//b", "a/", "%2E%2E/a", "%2Fetc", "a%00"]
)
def test_no_name_leads_out_of_the_folder(name):
    with pytest.raises(ValidationError, match="not a path inside"):
        Stream(name=name)


@pytest.mark.parametrize(
    "streams",
    [
        [Stream(name="a", kind="link", target="/etc"), Stream(name="a/passwd")],
        [Stream(name="a", kind="link", target="/etc"), Stream(name="a%2Fpasswd")],
        [Stream(name="a", kind="link", target="/etc"), Stream(name="%61", kind="folder")],
        [Stream(name="a/b"), Stream(name="a", kind="folder")],
    ],
)
def test_no_name_leads_through_a_link_or_an_unlisted_folder(streams):
    with pytest.raises(ValidationError, match=r"listed twice|not in a folder"):
        manifest_of(streams)


@pytest.mark.parametrize("key", ["", "/a", "../a", "a/../../b", "a/", "a\n"])
def test_no_chunk_lies_outside_the_store(key):
    with pytest.raises(ValidationError, match="not a key"):
        Chunk(**CHUNK.model_dump() | {"key": key})


@given(st.binary(min_size=1).filter(lambda name: not set(name) & set(b"/\0") and name.strip(b".")))
def test_any_file_name_survives(name):
    manifest = manifest_of([Stream(name=escape(name))])
    assert Manifest.decode(manifest.encode()).streams[0].path == name
