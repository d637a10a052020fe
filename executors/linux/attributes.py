"""A file's ACLs and its owner's extended attributes.

A path is not followed if it is a link, and needs the owner's rights. A descriptor will do too.
"""

import base64
import contextlib
import os
from collections.abc import Mapping

_ACLS = ("system.posix_acl_access", "system.posix_acl_default")


def is_the_owners(name: str) -> bool:
    """Whether a file's owner may set this attribute, unlike one that grants capabilities."""
    return name in _ACLS or name.startswith("user.")


def read(path: str | int) -> dict[str, str] | None:
    """Return a file's ACLs and user attributes by name, in base 64, or None if it has none."""
    found = {}
    with contextlib.suppress(OSError):
        for name in os.listxattr(path, follow_symlinks=isinstance(path, int)):
            if is_the_owners(name):
                value = os.getxattr(path, name, follow_symlinks=isinstance(path, int))
                found[name] = base64.b64encode(value).decode()
    return found or None


def write(path: str | int, attributes: Mapping[str, str]) -> bool:
    """Set attributes, ACLs last as they may forbid writes. Return False if the access ACL fails."""
    complete = True
    for name in sorted(attributes, key=_ACLS.__contains__):
        try:
            os.setxattr(
                path,
                name,
                base64.b64decode(attributes[name]),
                follow_symlinks=isinstance(path, int),
            )
        except OSError:
            complete &= name != _ACLS[0]
    return complete
