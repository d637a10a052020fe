"""Keeps a bucket's token files in the state folder, where shims of an earlier agent find them.

The kubelet renews a projected token only for as long as its pod exists.
"""

import os
from pathlib import Path

from decamp.executors.images import bucket_config
from decamp.executors.state.member_dir import replace


class StoreTokens:
    def __init__(self, store: str, state: Path) -> None:
        files = set(map(str, bucket_config.credential_files(store)))
        variables = bucket_config.variables(store).items()
        self._sources = {name: Path(value) for name, value in variables if value in files}
        self._folder = state / "tokens"

    def redirect(self) -> None:
        self.refresh()
        os.environ.update({name: str(self._folder / name) for name in self._sources})

    def refresh(self) -> None:
        for name, source in self._sources.items():
            self._folder.mkdir(mode=0o700, exist_ok=True)
            replace(self._folder / name, source.read_bytes())
