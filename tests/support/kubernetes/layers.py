"""Image layers, which are kept in build/images, and archives of them for `ctr image import`.

A layer is described by a dict. Each key is a path in the image, and its value is a `Path` on this
machine to copy, the `bytes` of a file, a `Link` or a `Folder`.
"""

import compileall
import contextlib
import fcntl
import hashlib
import importlib.util
import io
import json
import platform
import sys
import tarfile
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from support.kubernetes.tools import CHECKOUT

CACHE = CHECKOUT / "build/images"
_TYPE = "application/vnd.oci.image"


@dataclass(frozen=True)
class Link:
    target: str


@dataclass(frozen=True)
class Folder:
    mode: int = 0o755
    owner: int = 0


@dataclass(frozen=True)
class Image:
    name: str
    layers: list[Path]
    config: dict
    linked: dict[str, Path] = field(default_factory=dict)
    """Folders too large to import. Each replaces an empty one of a layer, once that is unpacked."""


def fingerprint(entries):
    def identify(value):
        if not isinstance(value, Path):
            return value
        status = value.stat()
        return status.st_size, status.st_mtime_ns, status.st_mode

    described = [(path, identify(value)) for path, value in sorted(entries.items())]
    return hashlib.sha256(repr((sys.version, described)).encode()).hexdigest()[:24]


@contextlib.contextmanager
def only_builder():
    """Tests in other processes may want the same layers at the same time."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def layer(entries):
    """A tar file that is named by its digest. Python files come with their bytecode."""
    known = CACHE / f"{fingerprint(entries)}.layer"
    with only_builder():
        if not known.exists():
            draft = CACHE / "draft"
            _pack(entries | _bytecode(entries), draft)
            with draft.open("rb") as packed:
                digest = hashlib.file_digest(packed, "sha256").hexdigest()
            draft.rename(CACHE / digest)
            known.unlink(missing_ok=True)
            known.symlink_to(digest)
    return known.resolve()


def write_archive(image, output, present=()):
    """Write an OCI archive, without the layers whose digests the reader has already."""
    files = {"oci-layout": b'{"imageLayoutVersion": "1.0.0"}'}

    def describe(kind, digest, size):
        return {"mediaType": f"{_TYPE}.{kind}", "digest": f"sha256:{digest}", "size": size}

    def add(kind, content):
        data = json.dumps(content).encode()
        digest = hashlib.sha256(data).hexdigest()
        files[f"blobs/sha256/{digest}"] = data
        return describe(f"{kind}.v1+json", digest, len(data))

    layers = [describe("layer.v1.tar", each.name, each.stat().st_size) for each in image.layers]
    config = {
        "os": "linux",
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "config": image.config,
        "rootfs": {"type": "layers", "diff_ids": [each["digest"] for each in layers]},
    }
    manifest = {"schemaVersion": 2, "config": add("config", config), "layers": layers}
    named = add("manifest", manifest) | {"annotations": {"io.containerd.image.name": image.name}}
    files["index.json"] = json.dumps({"schemaVersion": 2, "manifests": [named]}).encode()
    files |= {
        f"blobs/sha256/{e.name}": e for e in image.layers if f"sha256:{e.name}" not in present
    }
    with tarfile.open(fileobj=output, mode="w", copybufsize=2**20) as archive:
        for path, value in files.items():
            _add(archive, path, value)


def _bytecode(entries):
    found = {}
    for path, source in entries.items():
        is_module = isinstance(source, Path) and path.endswith(".py")
        if is_module and compileall.compile_file(source, quiet=2):
            cached = Path(importlib.util.cache_from_source(source))
            found[str(PurePosixPath(path).parent / "__pycache__" / cached.name)] = cached
    return found


def _pack(entries, path):
    parents = {str(each): Folder() for name in entries for each in PurePosixPath(name).parents[:-1]}
    with tarfile.open(path, "w", format=tarfile.GNU_FORMAT, copybufsize=2**20) as archive:
        for name, value in sorted((parents | entries).items()):
            _add(archive, name.lstrip("/"), value)


def _add(archive, name, value):
    entry = tarfile.TarInfo(name)
    match value:
        case Link():
            entry.type, entry.linkname = tarfile.SYMTYPE, value.target
            archive.addfile(entry)
        case Folder():
            entry.type, entry.mode = tarfile.DIRTYPE, value.mode
            entry.uid = entry.gid = value.owner
            archive.addfile(entry)
        case bytes():
            entry.size, entry.mode = len(value), 0o755 if value.startswith(b"#!") else 0o644
            archive.addfile(entry, io.BytesIO(value))
        case _:
            status = value.stat()
            entry.size, entry.mode = status.st_size, 0o755 if status.st_mode & 0o100 else 0o644
            entry.mtime = int(status.st_mtime)  # Bytecode is valid only for this time.
            with value.open("rb") as content:
                archive.addfile(entry, content)
