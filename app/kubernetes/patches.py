"""The JSON patch between two objects. It names only what differs, so unknown fields survive."""

from collections.abc import Iterator
from typing import Any


def json_patch(old: Any, new: Any, path: str = "") -> Iterator[dict[str, Any]]:
    if old == new:
        return
    if isinstance(old, dict) and isinstance(new, dict):
        for key in {**old, **new}:
            below = f"{path}/{key.replace('~', '~0').replace('/', '~1')}"
            if key not in new:
                yield {"op": "remove", "path": below}
            elif key not in old:
                yield {"op": "add", "path": below, "value": new[key]}
            else:
                yield from json_patch(old[key], new[key], below)
    elif isinstance(old, list) and isinstance(new, list) and len(old) <= len(new):
        more = len(new) - len(old)
        if new[more:] == old:
            added = range(more)
        else:
            added = range(len(old), len(new))
            for at, item in enumerate(old):
                yield from json_patch(item, new[at], f"{path}/{at}")
        yield from ({"op": "add", "path": f"{path}/{at}", "value": new[at]} for at in added)
    else:
        yield {"op": "replace", "path": path, "value": new}
