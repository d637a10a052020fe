"""Tells the test of each step. A program goes on until the test makes /tmp/stop."""

import itertools
import os
import secrets
import socket
import time
from pathlib import Path

_RUN = secrets.token_hex(4)
_HOST, _PORT = os.environ["WITNESS"].split(":")


def steps():
    for step in itertools.count():
        if Path("/tmp/stop").exists():
            return
        yield step
        time.sleep(0.05)


def tell(step, said="-"):
    print(line := f"{_RUN} {socket.gethostname()} {step} {said}", flush=True)
    with socket.socket(type=socket.SOCK_DGRAM) as out:
        out.sendto(line.encode(), (_HOST, int(_PORT)))
