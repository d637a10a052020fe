"""A program that is corrupted if glibc's record of the XSAVE area's size is too small."""

import subprocess
from pathlib import Path

from support.programs import program


def build(folder, *, static=False, tls=False):
    """Return its command. `wide_main.c` has the usage."""
    library, main = folder / "libwide.so", folder / "wide"
    lazy = ["-shared", "-fPIC", "-mavx", "-mtls-dialect=gnu2", "-Wl,-z,lazy"] + ["-DTLS"] * tls
    _compile("wide.c", library, *lazy)
    _compile("wide_main.c", main, "-static" if static else "-Wl,-z,now")
    return str(main), str(library)


def _compile(source, made, *flags):
    gcc = (program("gcc"), "-O1", "-Wall", "-Wextra", "-Werror", *flags)
    subprocess.run([*gcc, "-o", made, Path(__file__).with_name(source)], check=True)
