"""Carries out a restore's plan with the owner's rights, without losing anything that was written.

It is never undone: whichever node takes the job next wants the same files, and every step leaves a
state that the next plan understands.
"""

import contextlib
import errno
import os
import shutil
import stat
from collections.abc import Collection, Hashable, Iterator, Mapping
from pathlib import Path

from decamp.events.manifest import Manifest
from decamp.executors.files import contents
from decamp.executors.files.declared import Declared
from decamp.executors.files.index import Entry, look
from decamp.executors.files.mounts import ancestors, parent, within
from decamp.executors.files.plan import Plan, Target
from decamp.executors.images.store import Store
from decamp.executors.linux import as_user, attributes


class Restore:
    def __init__(
        self, target: Target, declared: Declared, made_by_job: Collection[str], label: str
    ) -> None:
        """`label` names the folders for what is set aside. `made_by_job` has the job's paths."""
        self._target, self._owner = target, target.owner
        self._declared, self._made_by_job, self._label = declared, made_by_job, label
        self._bases: dict[str, str] = {}
        self._staging: set[str] = set()

    def carry_out(self, plan: Plan, store: Store, manifest: Manifest) -> None:
        folders = sorted((e for e in plan.make if e.kind == "folder"), key=lambda each: each.path)
        others = [each for each in plan.make if each.kind != "folder"]
        with as_user.of(self._owner):
            for folder in folders:
                self._make_folder(folder, tentative=True)
            staged = {self._staging_for(each, number): each for number, each in enumerate(others)}
        try:
            files = {path: each for path, each in staged.items() if each.kind == "file"}
            contents.download(store, manifest, files, self._owner)
            with as_user.of(self._owner), self._writable(plan):
                self._link_twins(files)
                self._clear(plan)
                for folder in folders:
                    self._make_folder(folder)
                for path, entry in staged.items():
                    self._put(path, entry)
                for path, entry in plan.rename:
                    Path(path).rename(entry.path)
                for entry in plan.truncate:
                    self._truncate(entry)
            with as_user.of(self._owner):
                for folder in reversed(folders):
                    self._set_owner_and_mode(folder.path, folder)
        finally:
            with as_user.of(self._owner):
                for staging in self._staging:
                    shutil.rmtree(staging, ignore_errors=True)

    def folders_set_aside(self, paths: Collection[str]) -> list[str]:
        """Return the folders that hold set-aside versions of these paths, from any attempt."""
        with as_user.of(self._owner):
            places = {self._own_folder("replaced", path) for path in paths}
            return sorted(filter(os.path.lexists, places))

    def set_aside(self, path: str) -> None:
        Path(path).rename(self._aside_for(path))

    def _clear(self, plan: Plan) -> None:
        removable = {each.path for each in plan.remove}
        for was in sorted((*plan.set_aside, *plan.remove), key=lambda it: it.path, reverse=True):
            if was.kind == "folder":
                with contextlib.suppress(OSError):  # It holds somebody else's files too.
                    Path(was.path).rmdir()
            elif look(was.path).stamp != was.stamp:
                raise OSError(errno.EBUSY, "it is still being written to", was.path)
            elif was.path in removable:
                Path(was.path).unlink()
            else:
                self.set_aside(was.path)

    def _link_twins(self, staged: Mapping[str, Entry]) -> None:
        """Recreate the hard links among staged files, so that a write shows under every name."""
        firsts: dict[Hashable, str] = {}
        for path, file in staged.items():
            identity = self._target.mounts.at(file.path), file.inode, file.stamp, file.fingerprint
            if file.inode and (first := firsts.setdefault(identity, path)) != path:
                with contextlib.suppress(OSError):  # Not every file system has links.
                    os.link(first, link := f"{path}.link")
                    Path(link).replace(path)

    def _truncate(self, entry: Entry) -> None:
        tail = self._aside_for(f"{entry.path}.from-byte-{entry.size}")
        with Path(entry.path).open("r+b") as file, tail.open("xb") as kept:
            file.seek(entry.size)
            shutil.copyfileobj(file, kept)
            kept.flush()
            file.truncate(entry.size)
        os.utime(entry.path, ns=(entry.mtime_ns, entry.mtime_ns))

    @contextlib.contextmanager
    def _writable(self, plan: Plan) -> Iterator[None]:
        """Make the job's read-only folders, such as a copied data set, writable for the block."""
        parents = {parent(each.path) for each in (*plan.set_aside, *plan.remove, *plan.make)}
        own = (
            look(each)
            for each in parents
            if each in self._made_by_job or each in self._declared.entries
        )
        own = (each for each in own if self._owner.uid in (0, each.uid))
        locked = [each for each in own if each.kind == "folder" and not each.mode & stat.S_IWUSR]
        for folder in locked:
            Path(folder.path).chmod(folder.mode | stat.S_IWUSR)
        try:
            yield
        finally:
            for folder in locked:
                if look(folder.path).inode == folder.inode:
                    Path(folder.path).chmod(folder.mode)

    def _make_folder(self, folder: Entry, *, tentative: bool = False) -> None:
        """Create a folder. If `tentative`, tolerate a file that is still in its way."""
        with contextlib.suppress(*[FileExistsError, NotADirectoryError] * tentative):
            Path(folder.path).mkdir(0o700, parents=True, exist_ok=True)

    def _put(self, staged: str, entry: Entry) -> None:
        if entry.kind == "link":
            Path(staged).symlink_to(entry.fingerprint)
        elif entry.kind == "fifo":
            os.mkfifo(staged, 0o600)
        self._set_owner_and_mode(staged, entry)
        os.utime(staged, ns=(entry.mtime_ns, entry.mtime_ns), follow_symlinks=False)
        if not os.path.lexists(entry.path):
            os.rename(staged, entry.path)  # noqa: PTH104
        elif look(entry.path).stamp != entry.stamp:  # Or else another member has put it there.
            raise OSError(errno.EBUSY, "something else has been put there meanwhile", entry.path)

    def _set_owner_and_mode(self, path: str, entry: Entry) -> None:
        """Set an entry's owner, attributes and mode. A root job's files may be another user's."""
        if entry.gid != self._owner.gid or entry.uid != self._owner.uid:
            with contextlib.suppress(PermissionError):
                os.lchown(path, -1 if self._owner.uid else entry.uid, entry.gid)
        if entry.kind != "link":
            # With an ACL, the group's bits are the most that anybody named there may do.
            whole = attributes.write(path, entry.attributes or {})
            os.chmod(path, entry.mode if whole else entry.mode & ~stat.S_IRWXG)  # noqa: PTH101

    def _staging_for(self, entry: Entry, number: int) -> str:
        folder = self._own_folder("incoming", entry.path)
        if folder not in self._staging:
            shutil.rmtree(folder, ignore_errors=True)  # A killed shim may have left one.
            Path(folder).mkdir(0o700)
            self._staging.add(folder)
        return f"{folder}/{number}"

    def _aside_for(self, path: str) -> Path:
        base = Path(self._base(path))
        (top := Path(self._own_folder("replaced", path))).mkdir(0o700, exist_ok=True)
        place = first = top / Path(path).relative_to(base)
        place.parent.mkdir(parents=True, exist_ok=True)
        number = 1
        while os.path.lexists(place):
            place = first.with_name(f"{first.name}.{(number := number + 1)}")
        return place

    def _own_folder(self, purpose: str, path: str) -> str:
        if directory := self._declared.directory_of(path):
            return f"{self._declared.side_folder_of[directory]}/{purpose}-{self._label}"
        return f"{self._base(path).rstrip('/')}/.decamp-{purpose}-{self._label}"

    def _base(self, path: str) -> str:
        """Choose a staging folder above the path, on its mount, and outside the job's output."""
        if directory := self._declared.directory_of(path):
            return directory
        if (folder := next(ancestors(path), "/")) not in self._bases:
            mounts, cwd = self._target.mounts, self._target.scope.cwd
            above = (each for each in ancestors(path) if each not in self._made_by_job)
            choices = [cwd] * (cwd != "/" and within(path, cwd)) + [next(above, folder)]
            usable = (
                each
                for each in choices
                if mounts.at(each) is mounts.at(path)
                and os.access(each, os.W_OK, effective_ids=True)
            )
            self._bases[folder] = next(usable, folder)
        return self._bases[folder]
