"""Which files hold the rules, and whether they have changed."""

import hashlib
import os
from pathlib import Path

from decamp.rules.problems import DocumentError, Problem
from decamp.rules.source import read_start, unreadable


def rule_files(path: Path) -> list[Path]:
    """A file itself, or a folder's YAML files in name order. Raises DocumentError."""
    try:
        if not path.is_dir():
            return [path]
        # Dot-files are editors' locks and a ConfigMap's `..data`. A dangling link stays in, to be
        # reported: leaving it out would drop its rules in silence.
        files = sorted(
            entry
            for entry in path.iterdir()
            if entry.suffix.lower() in (".yaml", ".yml")
            and not entry.name.startswith(".")
            and not entry.is_dir()
        )
    except OSError as error:
        raise DocumentError([unreadable(path, error)]) from None
    if not files:
        raise DocumentError([Problem(str(path), 1, 1, "the folder has no .yaml or .yml file")])
    return files


def fingerprint(*paths: Path) -> str:
    """Hash the content that `load_rules` would read, to detect changes. It never raises."""
    digest = hashlib.sha256()
    for path in paths:
        try:
            for file in rule_files(path):
                digest.update(os.fsencode(file) + b"\0" + hashlib.sha256(_content(file)).digest())
        except DocumentError as error:
            digest.update(os.fsencode(str(error)))
    return digest.hexdigest()


def _content(file: Path) -> bytes:
    try:
        # Reading a pipe would block, or take its text from the loader.
        return b"file " + read_start(file) if file.is_file() else b"no file"
    except OSError as error:
        return f"error {error.errno}".encode()
