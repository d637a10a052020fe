"""The fields of CRIU's protocol buffers that decamp uses, under the names in CRIU's own schema.

A message that is parsed and written again keeps the fields that are not declared here.
"""

import contextlib
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, message_factory

Message = Any

REGISTERS = (
    *("r15", "r14", "r13", "r12", "bp", "bx", "r11", "r10", "r9", "r8", "ax", "cx", "dx", "si"),
    *("di", "orig_ax", "ip", "cs", "flags", "sp", "ss", "fs_base", "gs_base"),
    *("ds", "es", "fs", "gs"),
)
"""The registers in the order of the kernel's `user_regs_struct`, which is also CRIU's."""

# Each field is `number name type`. A type that ends in `*` is repeated.
_SCHEMA = {
    "file": "1 type int, 2 id int, 3 reg reg_file, 4 isk inet_sk, 16 usk unix_sk",
    "reg_file": "1 id int, 2 flags int, 3 pos int, 5 fown fown, 6 name bytes, 8 size int",
    "fown": "1 uid int, 2 euid int, 3 signum int, 4 pid_type int, 5 pid int",
    "fdinfo": "1 id int, 3 type int, 4 fd int",
    "pstree": "1 pid int, 3 pgid int, 4 sid int",
    "id": "2 files_id int",
    "inet_sk": "1 id int, 3 family int, 7 src_port int, 8 dst_port int, 11 src_addr int*",
    "unix_sk": "2 ino int, 3 type int, 6 uflags int, 8 peer int, 11 name bytes, 12 shutdown int, "
    "13 file_perms file_perms, 14 name_dir bytes, 15 deleted int",
    "file_perms": "1 mode int, 2 uid int, 3 gid int",
    "remap": "1 orig_id int, 2 remap_id int, 3 remap_type int",
    "mm": "14 vmas vma*",
    "vma": "1 start int, 2 end int, 9 madv int",
    "core": "2 thread_info thread_info, 3 tc task_core, 5 thread_core thread_core",
    "thread_info": "2 gpregs gpregs",
    "gpregs": ", ".join(f"{n} {name} int" for n, name in enumerate((*REGISTERS, "mode"), 1)),
    "task_core": "7 timers timers, 8 rlimits rlimits",
    "timers": "4 posix posix_timer*",
    "posix_timer": "1 it_id int, 11 notify_thread_id int",
    "rlimits": "1 rlimits rlimit*",
    "rlimit": "1 cur int, 2 max int",
    "thread_core": "7 sas sas, 10 creds creds, 15 rseq_entry rseq",
    "sas": "2 ss_size int",
    "creds": "9 cap_inh int*, 10 cap_prm int*, 11 cap_eff int*, 12 cap_bnd int*, 19 cap_amb int*",
    "rseq": "1 rseq_abi_pointer int, 2 rseq_abi_size int",
    "request": "1 type int, 2 opts options, 3 notify_success int",
    "options": "1 images_dir_fd int, 12 notify_scripts int, 68 images_dir bytes",
    "response": "1 type int, 5 notify notify",
    "notify": "1 script bytes, 2 pid int",
}
_SCALARS = {"int": "TYPE_UINT64", "bytes": "TYPE_BYTES"}
_MAGIC = 8
_SIZE = struct.Struct("<I")


def _classes() -> dict[str, type[Message]]:
    schema = descriptor_pb2.FileDescriptorProto(name="criu.proto")
    for message, fields in _SCHEMA.items():
        declared = schema.message_type.add(name=message).field
        for number, name, kind in map(str.split, fields.split(",")):
            label, kind = "LABEL_REPEATED" if "*" in kind else "LABEL_OPTIONAL", kind.rstrip("*")
            typed = {"type": _SCALARS[kind]} if kind in _SCALARS else {"type_name": f".{kind}"}
            declared.add(name=name, number=int(number), label=label, **typed)
    return dict(message_factory.GetMessages([schema]))


MESSAGES = _classes()


def read_all(path: Path) -> list[Message]:
    """Parse an image file, whose name begins with the type of its entries."""
    kind = MESSAGES[path.stem.partition("-")[0].removesuffix("s")]
    data, at, entries = path.read_bytes(), _MAGIC, []
    while at < len(data):
        start = at + _SIZE.size
        at = start + _SIZE.unpack_from(data, at)[0]
        entries.append(kind.FromString(data[start:at]))
    return entries


def core(images: Path, thread: int) -> Message:
    return read_all(images / f"core-{thread}.img")[0]


def files(entries: list[Message], kind: str) -> list[Message]:
    """Pick one kind of record, such as `usk`, from the entries of `files.img`."""
    return [getattr(entry, kind) for entry in entries if entry.HasField(kind)]


@contextlib.contextmanager
def amending(path: Path) -> Iterator[list[Message]]:
    """Yield an image file's entries, and write them back if they have changed."""
    before = _encode(entries := read_all(path))
    yield entries
    if (after := _encode(entries)) != before:
        path.write_bytes(path.read_bytes()[:_MAGIC] + after)


def _encode(entries: list[Message]) -> bytes:
    messages = (each.SerializeToString() for each in entries)
    return b"".join(_SIZE.pack(len(each)) + each for each in messages)
