"""Loads an executor's key file, and encrypts, signs and hashes with its keys.

A chunk is authenticated together with its place in the store, and a manifest is signed. Between
them every chunk is bound to its place in every image that uses it, which a shared chunk could not
be by itself. Hashes are keyed, so that nobody can test a guess at a chunk's content.
"""

import hmac
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Self

from blake3 import blake3

from decamp.executors.images.errors import ImageError

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers import Cipher
    from cryptography.hazmat.primitives.ciphers.modes import GCM

_NONCE = 12
_TAG = 16
OVERHEAD = _NONCE + _TAG

_SECRET = re.compile(r"[0-9a-fA-F]{64}")
_LONGEST_FILE = 1024**2


class Key:
    """The keys derived for one job from one line of a key file. No two jobs share any."""

    def __init__(self, secret: bytes, job: str) -> None:
        self.id = _id_of(secret)
        self._hashing, self._signing, self._cipher = (
            _derive(secret + job.encode(), use) for use in ("hash", "signature", "cipher")
        )

    def hash(self, data: memoryview) -> str:
        return blake3(data, key=self._hashing).hexdigest()

    def sign(self, data: bytes) -> str:
        return blake3(data, key=self._signing).hexdigest()

    def has_signed(self, data: bytes, signature: bytes) -> bool:
        return hmac.compare_digest(self.sign(data).encode(), signature)

    def encrypt(self, data: memoryview, place: str, buffer: memoryview) -> memoryview:
        """Encrypt `data` for `place` into `buffer`, as the nonce, the ciphertext and the tag."""
        nonce, end = os.urandom(_NONCE), _NONCE + len(data)
        cipher = self._gcm(nonce).encryptor()
        cipher.authenticate_additional_data(place.encode())
        cipher.update_into(data, buffer[_NONCE:])
        cipher.finalize()
        buffer[:_NONCE], buffer[end : end + _TAG] = nonce, cipher.tag
        return buffer[: end + _TAG]

    def decrypt(self, data: memoryview, place: str, buffer: memoryview) -> memoryview | None:
        """Decrypt into `buffer`. Return None unless this key encrypted `data` for this `place`."""
        from cryptography.exceptions import InvalidTag

        if len(data) <= OVERHEAD:
            return None
        cipher = self._gcm(bytes(data[:_NONCE])).decryptor()
        cipher.authenticate_additional_data(place.encode())
        size = cipher.update_into(data[_NONCE:-_TAG], buffer)
        try:
            cipher.finalize_with_tag(bytes(data[-_TAG:]))
        except InvalidTag:
            return None
        return buffer[:size]

    def _gcm(self, nonce: bytes) -> "Cipher[GCM]":
        # Imported late: each job has a shim, and this costs it megabytes.
        from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

        return Cipher(algorithms.AES(self._cipher), modes.GCM(nonce))


class Keyring:
    def __init__(self, path: Path | None, secrets: list[bytes]) -> None:
        self._path = path
        self._secrets = {_id_of(secret): secret for secret in secrets}

    @classmethod
    def load(cls, path: Path | None) -> Self:
        if path is None:
            return cls(None, [])
        try:
            with path.open(errors="replace") as file:
                lines = file.read(_LONGEST_FILE).splitlines()
        except OSError as error:
            raise _unusable(path, error.strerror or "it cannot be read") from None
        secrets = []
        for number, line in enumerate(lines, start=1):
            if text := line.partition("#")[0].strip():
                if not _SECRET.fullmatch(text):
                    raise _unusable(path, f"line {number} is not 64 hexadecimal digits")
                secrets.append(bytes.fromhex(text))
        if not secrets:
            raise _unusable(path, "it holds no key")
        return cls(path, secrets)

    @property
    def ids(self) -> list[str]:
        return list(self._secrets)

    def writer(self, job: str) -> Key | None:
        """Return the key for a new image, or None on a node that does not encrypt."""
        return next((Key(secret, job) for secret in self._secrets.values()), None)

    def find(self, key_id: str, job: str) -> Key:
        if secret := self._secrets.get(key_id):
            return Key(secret, job)
        if self._path:
            cause = f"{self._path} holds only {', '.join(self._secrets)}; add that key to it"
        else:
            cause = "this executor has no keys; give it that key with --key-file"
        raise ImageError("key_missing", f"the image is encrypted with key {key_id}, and {cause}")


def _derive(material: bytes, use: str) -> bytes:
    return blake3(material, derive_key_context=f"decamp image key v1: {use}").digest()


def _id_of(secret: bytes) -> str:
    return _derive(secret, "id").hex()[:16]


def _unusable(path: Path, why: str) -> ImageError:
    return ImageError(
        "key_file",
        f"cannot use the key file {path}: {why}; "
        "it needs one key a line, as `openssl rand -hex 32` prints them",
    )
