"""A container's root, at `sandbox.ROOT`: an overlay of its bundle's rootfs, and the mounts in it.

We mount these, not runc, which would open their sources as root. The owner may change the rootfs
and the sources meanwhile, so each mount is made from one descriptor onto another.
"""

import contextlib
import errno
import os
import stat
from collections.abc import Container, Iterable, Iterator
from pathlib import Path

from decamp.events.manifest import escape
from decamp.executors.isolation import sandbox
from decamp.executors.linux import init, mount_table, safe_open
from decamp.executors.linux.safe_open import Handle
from decamp.executors.runtimes.bundle import Bundle, Mount

LOWER = sandbox.HOME / "rootfs"
"""The bundle's rootfs, as opened with the owner's rights: the overlay's lower layer."""

_MS_NOSUID, _MS_REMOUNT, _MS_MOVE = 0x2, 0x20, 0x2000
_RESERVED = (Path("/proc"), Path("/dev"), Path("/sys"), sandbox.HOME)
# With these the upper folder holds whole files and whiteouts, and nothing of one machine's.
_PORTABLE = "index=off,metacopy=off,redirect_dir=off"
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
_LINKS = {"fd": "/proc/self/fd", "ptmx": "pts/ptmx"} | {
    name: f"/proc/self/fd/{number}" for number, name in enumerate(("stdin", "stdout", "stderr"))
}


class Rootfs:
    def __init__(self, bundle: Bundle, layer: Path) -> None:
        """All that the container writes outside the host's folders goes into `layer`."""
        self._bundle = bundle
        self._layer = layer
        self._binds: list[Path] = []

    def build(self, work: Path, devices: Iterable[Path], earlier_shm: Container[int]) -> None:
        """Mount the container's root. `work` is a new folder on the layer's file system."""
        self._overlay(work)
        for name in ("proc", "dev", "sys"):
            with self._point(f"/{name}") as point:
                if point.real != sandbox.ROOT / name:
                    raise self._bundle.refusal(f"/{name} in its rootfs is a link; make it a folder")
                sandbox.mount("tmpfs", point.path, "tmpfs", _MS_NOSUID, "mode=755")
        sandbox.mount("/sys", sandbox.ROOT / "sys", None, init.MS_BIND)
        _remount_read_only(sandbox.ROOT / "sys")
        fill_dev(sandbox.ROOT / "dev", devices)
        sandbox.give_shm(earlier_shm)
        for mount in self._bundle.config.mounts:
            if mount.binds:
                with self._bundle.opened(mount.source) as source:
                    self.share(source, mount.destination, writable=mount.writable)
            elif not mount.standard:
                self._scratch(mount)

    def share(self, source: Handle, path: str, *, writable: bool = True) -> None:
        """Bind-mount a host path into the container, with the node's secrets covered."""
        with self._point(path, folder=source.path.is_dir()) as point:
            self._refuse_reserved(point)
            self._binds.append(point.real)
            self._bind(source, point, writable, self._bundle.hidden)

    def provide(self, source: Path, path: str, *, writable: bool = True) -> None:
        """Bind-mount a path that decamp chose, and so trusts, into the container."""
        with safe_open.opened(source) as ours, self._point(path, folder=source.is_dir()) as point:
            self._bind(ours, point, writable)

    def cover(self, path: str) -> None:
        with _if_there(), safe_open.opened(path, root=sandbox.ROOT) as point:
            sandbox.cover(point.path)

    def protect(self, path: str) -> None:
        """Make a path in the container read-only, if it exists."""
        with _if_there(), safe_open.opened(path, root=sandbox.ROOT) as point:
            if point.real != sandbox.ROOT:
                sandbox.mount(str(point.path), point.path, None, init.MS_BIND | init.MS_REC)
            with safe_open.opened(path, root=sandbox.ROOT) as top:
                _remount_read_only(top.path)

    def lies_below_a_bind(self, place: Path) -> bool:
        return any(bind in place.parents for bind in self._binds)

    def _overlay(self, work: Path) -> None:
        bundle, upper = self._bundle, self._layer / "upper"
        with bundle.opened(bundle.config.root.path, os.O_RDONLY | os.O_DIRECTORY) as rootfs:
            # An overlay shows what lies under its lower layer's mounts, and under our covers.
            for path in (*bundle.hidden, *mount_points()):
                if rootfs.real in path.parents:
                    cause = f"its rootfs holds {path}, which is a mount or private to the executor"
                    raise bundle.refusal(f"{cause}; give it a rootfs of plain files")
            LOWER.mkdir()
            sandbox.mount(str(rootfs.path), LOWER, None, init.MS_BIND)
        if not upper.exists():
            upper.mkdir(parents=True)
            take_after(upper, LOWER)
        work.mkdir()
        overlay(LOWER, upper, work, sandbox.ROOT)

    def _scratch(self, mount: Mount) -> None:
        """Provide a tmpfs mount as a folder of the layer, so that its contents are saved."""
        folder = self._layer / escape(os.fsencode(mount.destination)).replace("/", "%2F")
        if not folder.exists():
            folder.mkdir()
            folder.chmod(0o1777)
        with safe_open.opened(folder) as source, self._point(mount.destination) as point:
            self._refuse_reserved(point)
            self._bind(source, point, writable=True)

    def _bind(
        self, source: Handle, point: Handle, writable: bool, hidden: Iterable[Path] = ()
    ) -> None:
        """Set up a bind mount where the owner can rename nothing, and then move it into place."""
        if source.path.is_dir():
            (stage := sandbox.HOME / "next-folder").mkdir(exist_ok=True)
        else:
            (stage := sandbox.HOME / "next-file").touch()
        sandbox.mount(str(source.path), stage, None, init.MS_BIND | init.MS_REC)
        for secret in hidden:
            if secret.is_relative_to(source.real):
                inner = secret.relative_to(source.real)
                with _if_there(), safe_open.opened(inner, root=stage) as found:
                    sandbox.cover(found.path)
        if not writable:
            _remount_read_only(stage)
        sandbox.mount(str(stage), point.path, None, _MS_MOVE)

    def _refuse_reserved(self, point: Handle) -> None:
        real = "/" / point.real.relative_to(sandbox.ROOT)
        if real == Path("/") or any(map(real.is_relative_to, _RESERVED)):
            raise self._bundle.refusal(f"nothing may be mounted at {real}; remove that mount")

    @contextlib.contextmanager
    def _point(self, path: str, *, folder: bool = True) -> Iterator[Handle]:
        """Open a mount point, creating it if it is missing, though never in a host folder."""
        whole = Path(path)
        for each in (*reversed(whole.parents), whole)[1:]:
            with safe_open.opened(each.parent, root=sandbox.ROOT) as parent:
                if os.path.lexists(new := parent.path / each.name):
                    continue
                if self.lies_below_a_bind(parent.real / each.name):
                    cause = f"{each} is missing from a mounted folder of the host; create it there"
                    raise self._bundle.refusal(cause)
                if folder or each != whole:
                    new.mkdir()
                    new.chmod(0o755)
                else:
                    new.touch(0o644, exist_ok=False)
        with safe_open.opened(whole, root=sandbox.ROOT) as point:
            yield point


def overlay(lower: Path, upper: Path, work: Path, at: Path) -> None:
    """Mount an overlay by descriptors, since a comma or colon in a path would break the options."""
    with contextlib.ExitStack() as stack:
        folders = {"lowerdir": lower, "upperdir": upper, "workdir": work}
        named = (
            f"{key}={stack.enter_context(safe_open.opened(it)).path}" for key, it in folders.items()
        )
        sandbox.mount("overlay", at, "overlay", init.MS_NOSUID_NODEV, ",".join((*named, _PORTABLE)))


def take_after(path: Path, model: Path) -> None:
    status = model.stat()
    os.chown(path, status.st_uid, status.st_gid)
    path.chmod(stat.S_IMODE(status.st_mode))


def fill_dev(dev: Path, devices: Iterable[Path] = ()) -> None:
    """Fill a /dev with the harmless devices, the host's `devices`, and a private devpts."""
    for device in (*(Path("/dev", name) for name in _DEVICES), *devices):
        os.mknod(dev / device.name, stat.S_IFCHR, device.stat().st_rdev)
        take_after(dev / device.name, device)
    for name, target in _LINKS.items():
        (dev / name).symlink_to(target)
    for name in ("pts", "shm"):
        (dev / name).mkdir()
    sandbox.mount("devpts", dev / "pts", "devpts", _MS_NOSUID, "newinstance,ptmxmode=666")


def mount_points() -> dict[Path, str]:
    """Return the type of the topmost file system at each mount point."""
    return {Path(each.point): each.kind for each in mount_table.read()}


def _remount_read_only(top: Path) -> None:
    kept = os.statvfs(top).f_flag & init.MS_NOSUID_NODEV_NOEXEC
    sandbox.mount(None, top, None, _MS_REMOUNT | init.MS_BIND | init.MS_RDONLY | kept)


@contextlib.contextmanager
def _if_there() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR):
            raise
