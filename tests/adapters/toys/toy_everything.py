"""Has imported what the examples will."""

import lightning  # noqa: F401
from toy_trainer import *  # noqa: F403
