"""Bucket locations and credentials, usable without the optional obstore package."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from decamp.executors.images.errors import ImageError

if TYPE_CHECKING:
    from decamp.executors.images.bucket import BucketStore

_PREFIXES = {"s3": ("AWS_",), "gs": ("GOOGLE_",), "az": ("AZURE_",)}
_LOCATION = re.compile(r"(\w+)://([\w.-]+)((?:/\w[\w.=-]*)*)/?", re.ASCII)
_CREDENTIAL_FILES = (
    "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AZURE_FEDERATED_TOKEN_FILE",
    "GOOGLE_APPLICATION_CREDENTIALS",
    "GOOGLE_SERVICE_ACCOUNT",
    "GOOGLE_SERVICE_ACCOUNT_PATH",
)


def is_bucket(location: str) -> bool:
    return bool(_prefixes(location))


def variables(location: str) -> dict[str, str]:
    """Return the environment variables that obstore reads for this store."""
    prefixes = _prefixes(location)
    return {name: value for name, value in os.environ.items() if name.startswith(prefixes)}


def credential_files(location: str) -> list[Path]:
    given = variables(location)
    return [Path(given[name]) for name in _CREDENTIAL_FILES if given.get(name)]


def connect(
    location: str,
    timeout: float,
    wanted: dict[str, str] | None,
    *,
    create: bool,
    expect: str | None,
) -> "BucketStore":
    if not (url := _LOCATION.fullmatch(location)):
        # The location is not echoed, since the likeliest mistake is a secret in it.
        raise ImageError(
            "store_location",
            "--store must be like s3://bucket/images, of letters, digits and . _ - = alone; "
            "give the endpoint and the credentials in the executor's environment",
        )
    try:
        from decamp.executors.images.bucket import BucketStore
    except ImportError as error:
        raise ImageError(
            "store_location",
            f"{url[1]}:// stores need obstore ({error}); run: pip install 'decamp[objects]'",
        ) from None
    if wanted not in (None, found := variables(location)):
        # A shim outlives its executor, and with it the credentials that it inherited.
        for name in found:
            del os.environ[name]
        os.environ.update(wanted or {})
    return BucketStore(f"{url[1].lower()}://{url[2]}{url[3]}", timeout, create, expect)


def _prefixes(location: str) -> tuple[str, ...]:
    scheme, is_url, _ = location.partition("://")
    return _PREFIXES.get(scheme.lower(), ()) if is_url else ()
