"""Makes a Python that has the frameworks of this one, and no decamp."""

import site
import sysconfig
import venv
from pathlib import Path

OLDEST = Path(__file__).parents[2] / "build/oldest-frameworks"
"""Where .ci/run puts the oldest releases that the adapters are tested with."""


def python_without_decamp(folder: Path, oldest: bool = False) -> Path:
    """decamp's editable install takes effect through a .pth file, which is not read here."""
    venv.create(folder, symlinks=True)
    packages = sysconfig.get_path("purelib", "venv", {"base": folder})
    paths = [str(OLDEST)] * oldest + site.getsitepackages()
    Path(packages, "frameworks.pth").write_text("\n".join(paths))
    # A seventh of the time that the frameworks take to import goes on looking for garbage.
    Path(packages, "collector.pth").write_text("import gc; gc.set_threshold(100_000)")
    return folder / "bin/python"
