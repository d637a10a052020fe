"""Imports a framework once, and forks a process for each piece of code that it is sent."""

import atexit
import importlib
import json
import os
import signal
import sys

names = vars(importlib.import_module(sys.argv[1]))
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
while line := sys.stdin.readline():
    if not (pid := os.fork()):
        break
    print(pid, flush=True)
else:
    sys.exit()

order = json.loads(line)
signal.signal(signal.SIGCHLD, signal.SIG_DFL)
output = os.open(order["output"], os.O_WRONLY | os.O_CREAT | os.O_APPEND)
os.dup2(output, 1)
os.dup2(output, 2)
sys.stdout.reconfigure(line_buffering=True, write_through=False)  # Ranks share the output.
os.chdir(order["cwd"])
os.environ.update(order["env"])
atexit.register(os._exit, 0)  # To unload PyTorch takes a second.
exec(order["code"], names)
print("THE END")
