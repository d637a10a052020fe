# Holds a named temporary file in its node's own /tmp.
import itertools, os, tempfile, time

held = tempfile.NamedTemporaryFile(dir="/tmp", buffering=0)
held.write(b"kept")
for step in itertools.count(1):
    assert os.pread(held.fileno(), 8, 0) == b"kept"
    print(step, flush=True)
    time.sleep(0.1)
