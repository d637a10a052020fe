# Holds a POSIX message queue open.
# Right: it moves, or is warned of.
# case: warn=message.queue
import ctypes, itertools, os, time

assert ctypes.CDLL("librt.so.1").mq_open(b"/work", os.O_CREAT | os.O_RDWR, 0o600, None) > 0
for step in itertools.count(1):
    print(step, flush=True)
    time.sleep(0.1)
