"""As much of protocol buffers as it takes to read and amend CRIU's files."""

import itertools
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

_MAGIC = 8
_SIZE = struct.Struct("<I")
_VARINT, _BYTES = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}


def read_all(path: Path) -> Iterator[bytes]:
    data, at = path.read_bytes(), _MAGIC
    while at < len(data):
        start = at + _SIZE.size
        at = start + _SIZE.unpack_from(data, at)[0]
        yield data[start:at]


def write_all(path: Path, messages: Iterable[bytes]) -> None:
    framed = b"".join(_SIZE.pack(len(each)) + each for each in messages)
    path.write_bytes(path.read_bytes()[:_MAGIC] + framed)


def read(path: Path) -> bytes:
    """A file of one message."""
    return path.read_bytes()[_MAGIC + _SIZE.size :]


def write(path: Path, message: bytes) -> None:
    write_all(path, [message])


def numbers(message: bytes) -> dict[int, int]:
    return {number: value for number, value, _ in fields(message) if isinstance(value, int)}


def part(message: bytes, number: int) -> bytes:
    """An inner message. It is empty if it is absent."""
    found = (value for each, value, _ in fields(message) if each == number)
    return next((value for value in found if isinstance(value, bytes)), b"")


def fields(message: bytes) -> Iterator[tuple[int, int | bytes, bytes]]:
    """Each one's number, its value, and the bytes that held it."""
    at = 0
    while at < len(message):
        start = at
        tag, at = _read_varint(message, at)
        number, kind = divmod(tag, 8)
        if kind == _VARINT:
            value, at = _read_varint(message, at)
            yield number, value, message[start:at]
        else:
            size, at = _read_varint(message, at) if kind == _BYTES else (_FIXED_WIDTHS[kind], at)
            at += size
            yield number, message[at - size : at], message[start:at]


def field(number: int, value: int | bytes) -> bytes:
    """Added to a message, it overrides an earlier integer of that number."""
    if isinstance(value, int):
        return _varint(number * 8 + _VARINT) + _varint(value)
    return _varint(number * 8 + _BYTES) + _varint(len(value)) + value


def without(message: bytes, unwanted: int) -> bytes:
    return b"".join(whole for number, _, whole in fields(message) if number != unwanted)


def replace(message: bytes, number: int, value: int | bytes) -> bytes:
    return without(message, number) + field(number, value)


def _read_varint(message: bytes, at: int) -> tuple[int, int]:
    value = 0
    for place in itertools.count():
        value |= (message[at + place] & 0x7F) << 7 * place
        if message[at + place] < 0x80:
            break
    return value, at + place + 1


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
