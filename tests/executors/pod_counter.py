"""Counts in a pod, while it holds what the next pod must give it again. `/scratch/exit` ends it."""

import contextlib
import itertools
import multiprocessing
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

heap = bytearray(os.urandom(1024)) * 32 * 1024
address = Path("/etc/hosts").read_text().split()[0]
listener = socket.create_server((address, 8000))
local = socket.socket(socket.AF_UNIX)
Path("/scratch/real").mkdir()
Path("/scratch/link").symlink_to("/scratch/real")
local.bind("/scratch/link/socket")
local.listen()
terminal = os.openpty()
semaphore = multiprocessing.Semaphore()
held = [os.open(path, os.O_RDONLY) for path in (f"{sys.argv[1]}/token", "/etc/hosts")]
files = [open(f"{at}/steps", "w", buffering=1) for at in ("/scratch", "/dev/shm", "/tmp")]  # noqa: SIM115, PTH123
subprocess.run("setsid sleep 600 &", shell=True, check=True)
for step in itertools.count():
    for file in files:
        print(step, file=file)
    token, hosts = (os.pread(each, 99, 0).decode().split()[0] for each in held)
    print(step, token, hosts, listener.getsockname()[0], heap[:1024] == heap[-1024:], flush=True)
    with contextlib.suppress(FileNotFoundError, ValueError):
        sys.exit(int(Path("/scratch/exit").read_text()))
    time.sleep(0.02)
