"""Runs at the start of each Python process of a job, so it does little, and suits any Python 3.

The executor copies this file to a folder on PYTHONPATH, beside the package `_decamp`.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_HERE = os.path.dirname(__file__)  # noqa: PTH120  # pathlib is slow to import.
_ADAPTERS = {
    "transformers.trainer": "hugging_face",
    "lightning.pytorch.trainer.trainer": "lightning",
    "pytorch_lightning.trainer.trainer": "lightning",
}


class _AfterImport:
    """Patches a framework's trainer once the job has imported it."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name not in _ADAPTERS:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec:
                _patch_after_loading(name, spec.loader)
                return spec
        return None


def _patch_after_loading(name: str, loader: "Any") -> None:
    def exec_module(module: "Any") -> None:
        load(module)
        if module.__name__ == name:  # A zip file has one loader for all its modules.
            try:
                __import__("_decamp.adapters." + _ADAPTERS[name], fromlist=["patch"]).patch(module)
            except Exception as error:
                print("decamp: no adapter for", name, "because of", repr(error), file=sys.stderr)

    if hasattr(loader, "exec_module") and hasattr(loader, "__dict__"):
        load, loader.exec_module = loader.exec_module, exec_module


class _IfNotInstalled:
    """Serves `decamp.adapters` and `decamp.handshake`. It is the last finder to be asked."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name != "decamp":
            return None
        from importlib.util import spec_from_file_location

        return spec_from_file_location(name, _HERE + "/_decamp/__init__.py")


def _run_shadowed() -> None:
    """Run the sitecustomize that Python would have found without this one."""
    from importlib.machinery import PathFinder

    later = sys.path[sys.path.index(_HERE) + 1 :] if _HERE in sys.path else []
    spec = PathFinder.find_spec(__name__, [each for each in later if each != _HERE])
    if spec and spec.loader:
        from importlib.util import module_from_spec

        module = sys.modules[__name__] = module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    if "DECAMP_ASKED" in os.environ and sys.version_info[:2] >= (3, 9):
        sys.meta_path.insert(0, _AfterImport())
        sys.meta_path.append(_IfNotInstalled())
    _run_shadowed()
