"""Small real images, for tests of the store and of what works on it."""

import contextlib

import pytest

from decamp.events.manifest import Manifest
from decamp.events.model import Host, Origin
from decamp.executors.images import ImageError, transfer


def manifest_of(streams=(), **fields):
    usual = {"job": "j1", "checkpoint": 1, "method": "criu", "final": False, "created": 1.5}
    return Manifest(**usual | fields, origin=Origin(host=Host(store="s")), streams=streams)


def save(store, folder, job="j1", checkpoint=1, rank=0, final=False, **options):
    streams = transfer.upload(store, job, checkpoint, rank, folder, **options)
    manifest = manifest_of(streams, job=job, checkpoint=checkpoint, rank=rank, final=final)
    return transfer.commit(store, manifest)


class Memory:
    """A source and a sink."""

    def __init__(self, data, name="memory"):
        self.name, self.size, self.data = name, len(data), bytearray(data)
        self.zeros = set()

    def read(self, offset, into):
        into[:] = self.data[offset : offset + len(into)]

    def write(self, offset, data):
        self.data[offset : offset + len(data)] = data

    def zero(self, offset, size):
        self.zeros.add((offset, size))


def recall(store, image, name="memory"):
    """The bytes of one of an image's streams."""
    manifest = transfer.read_manifest(store, image)
    sink = Memory(bytes(next(each.size for each in manifest.streams if each.name == name)))
    transfer.fill(store, manifest, {name: sink})
    return sink.data


def add(store, key, data):
    draft = store.begin(key, len(data))
    draft.append(memoryview(bytearray(data)))
    draft.close()


def swap_in(path, chunk, other_path, other):
    """Put another chunk's stored bytes in a chunk's place."""
    stored = other_path.read_bytes()[other.offset :][: other.stored]
    with path.open("r+b") as file:
        file.seek(chunk.offset)
        file.write(stored)


def flip_a_bit(path, at=-1):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


@contextlib.contextmanager
def fails_with(code, blame, match=None):
    with pytest.raises(ImageError, match=match) as caught:
        yield
    assert (caught.value.failure.code, caught.value.failure.kind) == (code, blame)
